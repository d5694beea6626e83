//! ONNX Runtime's CUDA provider in this process, with its tensors bound on the GPU.

use std::ffi::CString;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use anyhow::anyhow;
use ort::environment::Environment;
use ort::memory::{AllocationDevice, AllocatorType, MemoryInfo, MemoryType};
use ort::session::Session;
use ort::session::builder::SessionBuilder;
use ort::value::TensorRefMut;
use ort::{AsPointer, Error};
use pillion_memory::device::Stream;
use pillion_suite::OnDevice;

use super::{InProcess, finish};

static ENVIRONMENT: LazyLock<Environment> = LazyLock::new(|| {
    let library = std::env::var_os("ORT_DYLIB_PATH").expect("ORT_DYLIB_PATH is not set");
    ort::init_from(library).unwrap().with_telemetry(false).build().unwrap()
});

/// Each pair is the input, and then the output.
pub struct Bound<'a> {
    session: Session,
    names: [CString; 2],
    values: [TensorRefMut<'a, f32>; 2],
}

impl<'a> Bound<'a> {
    pub fn new(
        model: &Path,
        names: [&str; 2],
        shapes: [&[usize]; 2],
        tensors: [&'a OnDevice; 2],
    ) -> anyhow::Result<Self> {
        let ordinal = tensors[0].gpu.description().ordinal as i32;
        let bind = |at: usize| {
            let (allocator, kind) = (AllocatorType::Device, MemoryType::Default);
            let memory = MemoryInfo::new(AllocationDevice::CUDA, ordinal, allocator, kind)?;
            let start = tensors[at].span.as_ptr().cast();
            // SAFETY: the tensor has this shape, lies on this GPU, and is borrowed for as long.
            unsafe { TensorRefMut::from_raw(memory, start, shapes[at].into()) }
        };
        let names = [CString::new(names[0])?, CString::new(names[1])?];
        let open = || -> ort::Result<Self> {
            let mut builder = Session::builder(&ENVIRONMENT)?;
            add_provider(&mut builder, ordinal)?;
            Ok(Self {
                session: builder.commit_from_file(model)?,
                names,
                values: [bind(0)?, bind(1)?],
            })
        };
        open().map_err(|cause| anyhow!("{cause}"))
    }
}

impl InProcess for Bound<'_> {
    /// By the C API, as the daemon does: the `ort` crate's own call would slow the baseline.
    fn run(&mut self, stream: &mut Stream) -> anyhow::Result<()> {
        // The provider has a stream of its own.
        finish(stream)?;
        let [input_name, output_name] = self.names.each_ref().map(|name| name.as_ptr());
        let (input, mut output) = (self.values[0].ptr(), self.values[1].ptr().cast_mut());
        let (session, run) = (self.session.ptr_mut(), ort::api().Run);
        // SAFETY: each array has one live entry, and the run waits for the GPU.
        let outcome = unsafe {
            let status = run(session, null(), &input_name, &input, 1, &output_name, 1, &mut output);
            Error::result_from_status(status)
        };
        outcome.map_err(|cause| anyhow!("{cause}"))
    }
}

/// With the options of daemon/src/engine/onnxruntime/cuda.rs. The smoke test compares the two.
fn add_provider(builder: &mut SessionBuilder, ordinal: i32) -> ort::Result<()> {
    let (api, mut options) = (ort::api(), null_mut());
    let ordinal = CString::new(ordinal.to_string()).unwrap_or_default();
    let keys = [c"device_id".as_ptr(), c"use_tf32".as_ptr()];
    let values = [ordinal.as_ptr(), c"0".as_ptr()];
    // SAFETY: both arrays have the length given, and the builder copies the options.
    unsafe {
        Error::result_from_status((api.CreateCUDAProviderOptions)(&mut options))?;
        let updated =
            (api.UpdateCUDAProviderOptions)(options, keys.as_ptr(), values.as_ptr(), keys.len());
        let append = api.SessionOptionsAppendExecutionProvider_CUDA_V2;
        let appended = Error::result_from_status(updated)
            .and_then(|()| Error::result_from_status(append(builder.ptr_mut(), options)));
        (api.ReleaseCUDAProviderOptions)(options);
        appended
    }
}
