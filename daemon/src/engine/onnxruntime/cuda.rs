//! ONNX Runtime's CUDA provider.

use std::ffi::CString;
use std::ptr;

use ort::AsPointer;
use ort::session::builder::SessionBuilder;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, error};

use super::check;
use super::value::call;

pub fn add_provider(builder: &mut SessionBuilder, gpu: Gpu) -> Result<()> {
    let ordinal = CString::new(gpu.description().ordinal.to_string()).unwrap_or_default();
    // With TF32, an answer would depend on which kernel its batch's size selects.
    let keys = [c"device_id".as_ptr(), c"use_tf32".as_ptr()];
    let values = [ordinal.as_ptr(), c"0".as_ptr()];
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
        error!(
            ModelError,
            "cannot use CUDA: {}; install onnxruntime-gpu in place of onnxruntime, and put the \
             libraries of CUDA and cuDNN on LD_LIBRARY_PATH",
            cause.message()
        )
    })
}
