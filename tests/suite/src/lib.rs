//! Starts real daemons for the tests and benchmarks, and looks at them from outside.

mod calls;
mod daemon;
mod named;
mod on_device;
pub mod process;
pub mod raw;
mod rig;
mod spy;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use calls::{floats, is_readable, request, run_event_loop};
pub use daemon::{Daemon, configure};
pub use named::NamedMemory;
pub use on_device::OnDevice;
pub use rig::{Rig, on_cuda_stand_ins, on_each_gpu, on_stand_ins, one_gpu};
pub use spy::{HeldRun, Spy};

/// How long a test waits for something that should happen at once.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Where it was built, unless `PILLION_REPOSITORY` says that it has moved, as a pack does.
pub fn repository() -> &'static Path {
    static MOVED: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| std::env::var_os("PILLION_REPOSITORY").map(PathBuf::from));
    MOVED.as_deref().or(Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2)).unwrap()
}

/// Something that cargo built in the same profile as the running test.
pub fn built(name: &str) -> PathBuf {
    let program = PathBuf::from(std::env::args_os().next().unwrap());
    let path = program
        .ancestors()
        .skip(1)
        .take(2)
        .map(|folder| folder.join(name))
        .find(|path| path.exists());
    std::path::absolute(
        path.unwrap_or_else(|| panic!("{name} is not built; run the tests with `make test`")),
    )
    .unwrap()
}

/// The `pillion` program: `$PILLION`, else the one that cargo built.
pub fn program() -> PathBuf {
    std::env::var_os("PILLION").map_or_else(|| built("pillion"), PathBuf::from)
}

/// A model that tests/fixtures/make_models.py wrote.
pub fn fixture(name: &str) -> PathBuf {
    let path = repository().join(format!(".cache/fixtures/{name}.onnx"));
    assert!(path.exists(), "{path:?} is missing; run the tests with `make test`");
    path
}

/// The programs in a compile cache, in order, without the verdicts beside them.
pub fn cached_programs(cache: &Path) -> Vec<PathBuf> {
    let entries = cache.join("v1").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut programs: Vec<_> =
        entries.filter(|it| it.extension() == Some("mxr".as_ref())).collect();
    programs.sort();
    programs
}

/// The library in the wheel that `make setup` installed.
pub fn onnxruntime_library() -> PathBuf {
    let entry = |folder: PathBuf, start: &str| {
        let mut entries = folder.read_dir().unwrap().map(Result::unwrap);
        entries.find(|entry| entry.file_name().to_string_lossy().starts_with(start)).unwrap().path()
    };
    let python = entry(repository().join(".venv/lib"), "python");
    entry(python.join("site-packages/onnxruntime/capi"), "libonnxruntime.so")
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Asserts that `result` is an error of `kind` whose message has all of `words`.
#[track_caller]
pub fn assert_fails<T>(result: pillion::Result<T>, kind: pillion::ErrorKind, words: &[&str]) {
    let Err(error) = result else { panic!("expected {kind:?} with {words:?}, but it succeeded") };
    assert!(
        error.kind() == kind && words.iter().all(|word| error.message().contains(word)),
        "expected {kind:?} with {words:?}, got {error}"
    );
}
