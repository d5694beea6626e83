//! ONNX Runtime's CUDA provider.

use std::path::Path;

use libloading::os::unix::Library;
use ort::ep::{ArbitrarilyConfigurableExecutionProvider, CUDA, ExecutionProvider};
use ort::session::builder::SessionBuilder;
use pillion_gpu::Stream;
use pillion_protocol::{Result, error, fail};

use crate::library::{self, entries};
use crate::status::ort_error;

pub const HOW_TO_GET_CUDA: &str = "run `pip uninstall onnxruntime onnxruntime-gpu` and then `pip install \
    'onnxruntime-gpu[cuda,cudnn]'` in the environment that holds pillion";
/// What the provider links or opens by name. Each comes after those that it needs.
const NVIDIA_LIBRARIES: [&str; 8] = [
    "libcudart.so.",
    "libnvJitLink.so.",
    "libnvrtc.so.",
    "libcublasLt.so.",
    "libcublas.so.",
    "libcurand.so.",
    "libcufft.so.",
    "libcudnn.so.",
];

pub fn check_provider() -> Result<()> {
    if !CUDA::is_available().map_err(ort_error)? {
        fail!(ModelError, "this ONNX Runtime has no CUDA provider; {HOW_TO_GET_CUDA}");
    }
    Ok(())
}

/// Its own capture stays off. That is spoiled by any thread's allocation, and its replays wait.
pub fn add_provider(builder: &mut SessionBuilder, stream: &Stream, uses_tf32: bool) -> Result<()> {
    load_nvidia_wheels(&library::find());
    let ordinal = stream.gpu().description().ordinal as i32;
    let provider = CUDA::default().with_device_id(ordinal);
    let provider = provider.with_arbitrary_config("use_tf32", u8::from(uses_tf32));
    // SAFETY: a session drops its stream after itself.
    let provider = unsafe { provider.with_compute_stream(stream.as_ptr().cast()) };
    provider.register(builder).map_err(|cause| {
        error!(ModelError, "cannot use CUDA: ONNX Runtime: {cause}; {HOW_TO_GET_CUDA}")
    })
}

/// The `nvidia-*` wheels lie beside ONNX Runtime's, on no search path. A library that is loaded
/// already is found by its name, and one that is not there may still be the system's.
fn load_nvidia_wheels(onnxruntime: &Path) {
    let Some(packages) = onnxruntime.ancestors().nth(3) else { return };
    let wheels: Vec<_> = entries(&packages.join("nvidia"), "").collect();
    for name in NVIDIA_LIBRARIES {
        for path in wheels.iter().flat_map(|wheel| entries(&wheel.join("lib"), name)) {
            // SAFETY: these are NVIDIA's libraries, which are never closed.
            match unsafe { Library::new(&path) } {
                Ok(library) => std::mem::forget(library),
                Err(cause) => tracing::warn!("{}", pillion_engine::with_causes(&cause)),
            }
        }
    }
}
