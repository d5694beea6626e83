//! Finds and starts the ONNX Runtime library, when the first model needs it.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ort::environment::{Environment, GlobalThreadPoolOptions};
use ort::logging::LogLevel;
use parking_lot::Mutex;
use pillion_protocol::{Result, error};

static THREADS: OnceLock<usize> = OnceLock::new();
static ENVIRONMENT: OnceLock<Environment> = OnceLock::new();
static STARTING: Mutex<()> = Mutex::new(());

/// How many threads one run may use. Call it before the first model is opened.
pub fn set_threads(threads: usize) {
    THREADS.get_or_init(|| threads);
}

pub fn threads() -> usize {
    *THREADS.get_or_init(|| num_cpus::get().min(num_cpus::get_physical()))
}

/// A failure is not remembered, so installing the library needs no restart.
pub fn environment() -> Result<&'static Environment> {
    let _starting = STARTING.lock();
    if let Some(environment) = ENVIRONMENT.get() {
        return Ok(environment);
    }
    let path = find();
    let builder = ort::init_from(&path).map_err(|cause| {
        let cause = match cause {
            ort::LoadDynamicError::Dlopen { error, .. } => pillion_engine::with_causes(&error),
            other => other.to_string(),
        };
        error!(
            ModelError,
            "cannot load ONNX Runtime: {cause}; run `pip install onnxruntime` in the environment \
             that holds pillion, or for an NVIDIA GPU `pip install 'onnxruntime-gpu[cuda,cudnn]'`, \
             or set ORT_DYLIB_PATH to its library"
        )
    })?;
    // For the sessions that have no pool of their own.
    let threads = threads();
    let environment = GlobalThreadPoolOptions::default()
        .with_intra_threads(threads)
        .and_then(|pool| pool.with_inter_threads(1))
        .and_then(|pool| builder.with_telemetry(false).with_global_thread_pool(pool).build())
        .map_err(|cause| error!(ModelError, "cannot start ONNX Runtime: {cause}"))?;
    // Its errors come back from the calls; a client's bad request is not for the daemon's log.
    environment.set_log_level(LogLevel::Fatal);
    crate::allocator::register(&environment)?;
    tracing::info!(library = ?path, threads, "ONNX Runtime started");
    Ok(ENVIRONMENT.get_or_init(|| environment))
}

/// Starts it, and says which library it is.
pub fn check_library() -> Result<PathBuf> {
    environment().map(|_| find())
}

/// Starts it, and says which build it is.
pub fn version() -> Option<String> {
    environment().ok().map(|_| format!("{} {}", find().display(), ort::info()))
}

pub fn find() -> PathBuf {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let own_prefix =
        env::current_exe().ok().and_then(|exe| Some(exe.parent()?.parent()?.to_owned()));
    let mut prefixes = own_prefix.into_iter().chain(variable("VIRTUAL_ENV"));
    variable("ORT_DYLIB_PATH")
        .or_else(|| prefixes.find_map(|prefix| in_wheel(&prefix)))
        .unwrap_or_else(|| "libonnxruntime.so.1".into())
}

fn in_wheel(prefix: &Path) -> Option<PathBuf> {
    entries(&prefix.join("lib"), "python")
        .flat_map(|python| {
            entries(&python.join("site-packages/onnxruntime/capi"), "libonnxruntime.so")
        })
        .max()
}

pub fn entries(folder: &Path, start: &'static str) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries
        .filter(move |entry| entry.file_name().to_string_lossy().starts_with(start))
        .map(|entry| entry.path())
}
