//! ONNX Runtime's CUDA provider in this process, with its tensors bound on the GPU.

use std::ffi::{CString, c_char};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use ort::environment::Environment;
use ort::memory::{AllocationDevice, AllocatorType, MemoryInfo, MemoryType};
use ort::session::Session;
use ort::session::builder::SessionBuilder;
use ort::sys::{ONNXTensorElementDataType as ElementType, OrtStatusPtr, OrtValue};
use ort::{AsPointer, Error};
use pillion::DType;
use pillion_memory::Span;
use pillion_memory::device::Stream;
use pillion_suite::onnxruntime_library;

use super::peer::{Engine, Plan};

static ENVIRONMENT: LazyLock<Environment> = LazyLock::new(|| {
    let library = std::env::var_os("ORT_DYLIB_PATH").map_or_else(onnxruntime_library, Into::into);
    ort::init_from(library).unwrap().with_telemetry(false).build().unwrap()
});

/// Each list has the inputs, and last the output.
pub struct Bound {
    session: Session,
    names: Vec<*const c_char>,
    values: Vec<*mut OrtValue>,
    _held: (Vec<CString>, Vec<Span>, MemoryInfo<'static>),
}

impl Bound {
    pub fn new(plan: Plan<'_>, tensors: &[Span], stream: &Stream, replays: bool) -> Result<Self> {
        let ordinal = stream.gpu().description().ordinal;
        let (allocator, kind) = (AllocatorType::Device, MemoryType::Default);
        let memory = MemoryInfo::new(AllocationDevice::CUDA, ordinal as i32, allocator, kind);
        let memory = memory.map_err(explain)?;
        // The host computes only shapes, so a pool of threads would just spin.
        let builder = Session::builder(&ENVIRONMENT).map_err(explain)?;
        let mut builder = builder.with_intra_threads(1).map_err(explain)?;
        // Fixed shapes fold away the nodes that compute them, which could rule a graph out.
        for (axis, length) in plan.subject.free_axes(plan.rows) {
            builder = builder.with_dimension_override(axis, length as i64).map_err(explain)?;
        }
        let options = [
            ("device_id", ordinal),
            ("enable_cuda_graph", replays.into()),
            ("has_user_compute_stream", 1),
            ("use_tf32", 1),
            ("user_compute_stream", stream.as_ptr().expose_provenance()),
        ];
        add_provider(&mut builder, &options)?;

        let names = plan.subject.tensors.iter().map(|tensor| CString::new(&*tensor.name));
        let names = names.collect::<Result<Vec<_>, _>>()?;
        let on_gpu = memory.ptr();
        let mut bound = Self {
            session: builder.commit_from_file(plan.subject.model()).map_err(explain)?,
            names: names.iter().map(|name| name.as_ptr()).collect(),
            values: Vec::new(),
            _held: (names, tensors.to_vec(), memory),
        };
        for (tensor, span) in plan.subject.tensors.iter().zip(tensors) {
            let shape = Vec::from_iter(tensor.shape(plan.rows).iter().map(|&axis| axis as i64));
            let element = match tensor.dtype {
                DType::Int64 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,
                _ => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
            };
            let (start, axes, mut value) = (span.as_ptr().cast(), shape.as_ptr(), null_mut());
            let create = ort::api().CreateTensorWithDataAsOrtValue;
            // SAFETY: the span lies on this GPU and is held, and its length is checked by the call.
            check(unsafe {
                create(on_gpu, start, span.len(), axes, shape.len(), element, &mut value)
            })?;
            bound.values.push(value);
        }
        Ok(bound)
    }
}

impl Engine for Bound {
    /// By the C API, as the daemon does: the `ort` crate's own call would slow the peer.
    fn run(&mut self, _: &mut Stream) -> Result<()> {
        let (names, values) = (self.names.as_ptr(), self.values.as_mut_ptr());
        let (session, last, run) = (self.session.ptr_mut(), self.values.len() - 1, ort::api().Run);
        // SAFETY: each list has `last` live inputs and then the output, and the run waits.
        check(unsafe {
            run(session, null(), names, values.cast(), last, names.add(last), 1, values.add(last))
        })
    }
}

impl Drop for Bound {
    fn drop(&mut self) {
        // SAFETY: the values are ours, and no run follows.
        self.values.iter().for_each(|&value| unsafe { (ort::api().ReleaseValue)(value) });
    }
}

fn add_provider(builder: &mut SessionBuilder, entries: &[(&str, usize)]) -> Result<()> {
    let texts = entries
        .iter()
        .map(|(key, value)| Ok((CString::new(*key)?, CString::new(value.to_string())?)));
    let texts = texts.collect::<Result<Vec<_>>>()?;
    let (keys, values): (Vec<_>, Vec<_>) =
        texts.iter().map(|(key, value)| (key.as_ptr(), value.as_ptr())).unzip();
    let (api, mut options) = (ort::api(), null_mut());
    // SAFETY: both arrays have the length given, and the builder copies the options.
    unsafe {
        check((api.CreateCUDAProviderOptions)(&mut options))?;
        let updated =
            (api.UpdateCUDAProviderOptions)(options, keys.as_ptr(), values.as_ptr(), keys.len());
        let append = api.SessionOptionsAppendExecutionProvider_CUDA_V2;
        let appended = check(updated).and_then(|()| check(append(builder.ptr_mut(), options)));
        (api.ReleaseCUDAProviderOptions)(options);
        appended
    }
}

fn check(status: OrtStatusPtr) -> Result<()> {
    // SAFETY: each caller has just had it from ONNX Runtime.
    unsafe { Error::result_from_status(status) }.map_err(explain)
}

fn explain(cause: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("{cause}")
}
