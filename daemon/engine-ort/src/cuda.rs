//! ONNX Runtime's CUDA provider.

use std::ffi::{CStr, CString};
use std::path::Path;
use std::ptr;

use foldhash::HashMap;
use libloading::os::unix::Library;
use ort::session::builder::SessionBuilder;
use ort::{AsPointer, sys};
use pillion_gpu::Stream;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, error, fail};
use pillion_tensor::{Layout, Tensor};

use crate::check;
use crate::library::{self, entries};
use crate::value::{Memory, Value, call};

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
const KEPT_VALUES: usize = 1024;

/// The values that runs have been bound to. Each is only an address and a layout.
pub struct DeviceValues {
    memory: Memory,
    known: HashMap<(usize, Layout), Value>,
}

/// Options that have a run return once its work is in the stream.
pub struct NoWait(*mut sys::OrtRunOptions);

pub fn check_provider() -> Result<()> {
    let (mut names, mut count) = (ptr::null_mut(), 0);
    // SAFETY: the list has `count` C strings, and is used only until its release.
    let is_listed = unsafe {
        call!(GetAvailableProviders(&mut names, &mut count))?;
        let is_cuda = |at| CStr::from_ptr(*names.add(at)) == c"CUDAExecutionProvider";
        let is_listed = (0..count as usize).any(is_cuda);
        call!(ReleaseAvailableProviders(names, count)).map(|()| is_listed)?
    };
    if !is_listed {
        fail!(ModelError, "this ONNX Runtime has no CUDA provider; {HOW_TO_GET_CUDA}");
    }
    Ok(())
}

/// Its own capture stays off. That is spoiled by any thread's allocation, and its replays wait.
pub fn add_provider(builder: &mut SessionBuilder, stream: &Stream, uses_tf32: bool) -> Result<()> {
    load_nvidia_wheels(&library::find());
    let keys = [c"device_id", c"use_tf32", c"has_user_compute_stream", c"user_compute_stream"];
    let numbers = [stream.gpu().description().ordinal, uses_tf32.into(), 1, stream.as_ptr().addr()];
    let texts = numbers.map(|number| CString::new(number.to_string()).unwrap_or_default());
    let (keys, values) = (keys.map(CStr::as_ptr), texts.each_ref().map(|text| text.as_ptr()));
    let mut options = ptr::null_mut();
    // SAFETY: both arrays have the length given, and the options are copied before their release.
    let added = unsafe {
        call!(CreateCUDAProviderOptions(&mut options)).and_then(|()| {
            let added = call!(UpdateCUDAProviderOptions(
                options,
                keys.as_ptr(),
                values.as_ptr(),
                keys.len()
            ))
            .and_then(|()| {
                call!(SessionOptionsAppendExecutionProvider_CUDA_V2(builder.ptr_mut(), options))
            });
            (ort::api().ReleaseCUDAProviderOptions)(options);
            added
        })
    };
    added.map_err(|cause| {
        error!(ModelError, "cannot use CUDA: {}; {HOW_TO_GET_CUDA}", cause.message())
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

impl DeviceValues {
    pub fn new(gpu: Gpu) -> Result<Self> {
        Ok(Self { memory: Memory::cuda(gpu)?, known: HashMap::default() })
    }

    /// It lives until the next [`DeviceValues::trim`].
    pub fn get(&mut self, tensor: &Tensor) -> Result<*mut sys::OrtValue> {
        let key = (tensor.data.as_ptr().addr(), tensor.layout.clone());
        if let Some(value) = self.known.get(&key) {
            return Ok(value.as_ptr());
        }
        let value = Value::of(tensor, &self.memory)?;
        Ok(self.known.entry(key).or_insert(value).as_ptr())
    }

    pub fn trim(&mut self) {
        if self.known.len() > KEPT_VALUES {
            self.known.clear();
        }
    }
}

impl NoWait {
    pub fn new() -> Result<Self> {
        let (mut options, key) =
            (Self(ptr::null_mut()), c"disable_synchronize_execution_providers");
        // SAFETY: the first call fills its argument, and the second copies its strings.
        unsafe {
            call!(CreateRunOptions(&mut options.0))?;
            call!(AddRunConfigEntry(options.0, key.as_ptr(), c"1".as_ptr()))?;
        }
        Ok(options)
    }

    pub fn as_ptr(&self) -> *const sys::OrtRunOptions {
        self.0
    }
}

impl Drop for NoWait {
    fn drop(&mut self) {
        // SAFETY: we made them, and releasing null does nothing.
        unsafe { (ort::api().ReleaseRunOptions)(self.0) }
    }
}
