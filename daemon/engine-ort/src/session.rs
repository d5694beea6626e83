//! One model, loaded.

use std::collections::HashSet;
use std::ffi::CString;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use ort::AsPointer;
use ort::ep::{CPU, ExecutionProvider};
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use parking_lot::RwLock;
use pillion_engine::{OnnxModel, Optimization, Options, ThreadCounts};
use pillion_gpu::Stream;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, error};
use pillion_tensor::memory_error;
use pillion_tensor::signature::{Port, Signature};

use crate::status::call;
use crate::{allocator, cuda, denormals, library};

/// How long a session's own threads spin for more work. The shared pool's take tens of milliseconds.
const SPIN_MICROSECONDS: &str = "1000";
/// Once sessions have this many threads of their own, further ones share the library's pool.
const MOST_OWN_THREADS: usize = 512;

static OWN_THREADS: AtomicUsize = AtomicUsize::new(0);

/// Its contexts share the weights, and on a GPU one arena of scratch memory.
pub struct Session {
    /// Never empty.
    copies: RwLock<Vec<Arc<Opened>>>,
    /// Present on a GPU. It must outlive `copies`.
    pub stream: Option<Arc<Stream>>,
    pub signature: Signature,
    pub input_names: Vec<CString>,
    pub output_names: Vec<CString>,
    /// It would leave a place for one of these outputs unwritten.
    pub passed_through: HashSet<usize>,
    pub obstacle_to_capture: Option<String>,
    pub may_be_copied: bool,
    pub flushes_denormals: bool,
    pub options: Options,
}

/// The library fixes a session's threads when it opens it.
pub struct Opened {
    pub raw: ort::session::Session,
    pub for_batches: Option<Arc<Opened>>,
    pub threads: usize,
    own_threads: usize,
}

impl Session {
    pub fn open(model: &OnnxModel, gpu: Option<Gpu>, options: Options) -> Result<Self> {
        let stream = gpu.map(Stream::new).transpose().map_err(memory_error)?;
        let opened = Opened::new(model, stream.as_deref(), &options, options.threads)?;
        let signature = model.facts.signature.clone();
        let names = |ports: &[Port]| {
            ports.iter().map(|port| CString::new(&*port.name).unwrap_or_default()).collect()
        };
        Ok(Self {
            copies: RwLock::new(vec![opened]),
            stream,
            input_names: names(&signature.inputs),
            output_names: names(&signature.outputs),
            signature,
            passed_through: model.facts.passed_through.clone(),
            obstacle_to_capture: model.obstacle_to_capture(),
            may_be_copied: model.may_be_copied(),
            flushes_denormals: options.session.flushes_denormals(),
            options,
        })
    }

    pub fn gpu(&self) -> Option<Gpu> {
        Some(self.stream.as_ref()?.gpu())
    }

    /// Or else any.
    pub fn with_threads(&self, threads: usize) -> Arc<Opened> {
        let copies = self.copies.read();
        copies.iter().find(|it| it.threads == threads).unwrap_or(&copies[0]).clone()
    }
}

impl ThreadCounts for Session {
    fn open(&self, model: &OnnxModel, threads: usize) -> Result<()> {
        if self.with_threads(threads).threads != threads {
            let seeded = model.with_new_seeds()?;
            let opened =
                Opened::new(seeded.as_ref().unwrap_or(model), None, &self.options, threads)?;
            self.copies.write().push(opened);
        }
        Ok(())
    }

    fn close(&self, threads: usize) {
        let mut copies = self.copies.write();
        let at = copies.iter().position(|it| it.threads == threads && copies.len() > 1);
        let closed = at.map(|at| copies.remove(at));
        drop((copies, closed));
    }

    fn copies(&self) -> usize {
        self.copies.read().len() * (1 + usize::from(self.options.has_graph_for_batches))
    }
}

impl Opened {
    fn new(
        model: &OnnxModel,
        stream: Option<&Stream>,
        options: &Options,
        threads: usize,
    ) -> Result<Arc<Self>> {
        let for_batches = options.has_graph_for_batches.then(|| {
            let options = Options { has_graph_for_batches: false, ..options.clone() };
            Self::new(&model.for_batches()?, stream, &options, threads)
        });
        let for_batches = for_batches.transpose()?;
        let refused =
            |cause: ort::Error| error!(ModelError, "ONNX Runtime refused the model: {cause}");
        // The CUDA provider waits for the whole GPU as it starts.
        let _no_captures = stream.map(|_| pillion_gpu::exclude_captures());
        let flushes = options.session.flushes_denormals();
        let may_share = threads == library::threads() && threads > 1 && !flushes;
        let shares_pool =
            may_share && (stream.is_some() || OWN_THREADS.load(Relaxed) >= MOST_OWN_THREADS);
        let builder = ort::session::Session::builder(library::environment()?).map_err(refused)?;
        let own_pool = (!shares_pool).then_some(threads);
        let mut builder = configure(builder, options, own_pool, stream.is_some())
            .map_err(|cause| error!(ModelError, "ONNX Runtime refused an option: {cause}"))?;
        // Without TF32, cuDNN also keeps float16 convolutions off the tensor cores.
        let uses_tf32 = options.allows_tf32 || model.facts.has_half_convolutions;
        stream.iter().try_for_each(|stream| cuda::add_provider(&mut builder, stream, uses_tf32))?;
        let raw = allocator::with_memory(false, || {
            if model.facts.external.has_nested_tensors {
                // ONNX Runtime takes these from files only.
                let commit = || builder.commit_from_file(&model.file.path);
                return denormals::with(flushes, commit).map_err(refused);
            }
            // Left to itself it would map the files, and crash when someone saves over them.
            let _weights = lend_external_files(&mut builder, model)?;
            denormals::with(flushes, || builder.commit_from_memory(&model.file.bytes))
                .map_err(refused)
        })?;
        let own_threads = own_pool.map_or(0, |threads| threads - 1);
        OWN_THREADS.fetch_add(own_threads, Relaxed);
        Ok(Arc::new(Self { raw, for_batches, threads, own_threads }))
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        OWN_THREADS.fetch_sub(self.own_threads, Relaxed);
    }
}

fn configure(
    builder: SessionBuilder,
    options: &Options,
    own_pool: Option<usize>,
    is_on_gpu: bool,
) -> ort::Result<SessionBuilder> {
    let Options { keeps_memory, session: options, .. } = options;
    let level = match options.optimization {
        Optimization::None => GraphOptimizationLevel::Disable,
        Optimization::Basic => GraphOptimizationLevel::Level1,
        Optimization::Extended => GraphOptimizationLevel::Level2,
        Optimization::Layout => GraphOptimizationLevel::Level3,
        Optimization::All => GraphOptimizationLevel::All,
    };
    let mut builder = builder
        .with_optimization_level(level)?
        .with_deterministic_compute(options.deterministic)?
        .with_memory_pattern(*keeps_memory)?;
    CPU::default().with_arena_allocator(*keeps_memory && is_on_gpu).register(&mut builder)?;
    if !is_on_gpu {
        builder = builder.with_env_allocators()?;
    }
    if let Some(threads) = own_pool {
        builder = (builder.with_independent_thread_pool()?.with_intra_threads(threads)?)
            .with_config_entry("session.intra_op.spin_duration_us", SPIN_MICROSECONDS)?;
    }
    for (key, value) in &options.config {
        builder = builder.with_config_entry(key, value)?;
    }
    Ok(builder)
}

/// The result must live until the session is made, which copies what it needs.
fn lend_external_files(builder: &mut SessionBuilder, model: &OnnxModel) -> Result<Vec<Bytes>> {
    let contents = model.read_external_files()?;
    for (name, bytes) in model.facts.external.files.keys().zip(&contents) {
        let name = CString::new(name.as_os_str().as_encoded_bytes()).unwrap_or_default();
        let (name, start, len) = (name.as_ptr(), bytes.as_ptr().cast_mut().cast(), bytes.len());
        let options = builder.ptr_mut();
        // SAFETY: each array has one entry, the name is copied, and the bytes are only read.
        unsafe { call!(AddExternalInitializersFromMemory(options, &name, &start, &len, 1)) }?;
    }
    Ok(contents)
}
