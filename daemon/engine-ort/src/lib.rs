//! ONNX Runtime on the CPU or on an NVIDIA GPU, with inputs and outputs bound where they lie.
//!
//! It knows nothing of requests or clients.

mod context;
mod cuda;
mod library;
mod shapes;
mod value;

use std::collections::HashSet;
use std::ffi::CString;
use std::sync::Arc;

use bytes::Bytes;
use ort::AsPointer;
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use pillion_engine::{Backend, Context, Model, OnnxModel, Optimization, Options, SessionOptions};
use pillion_gpu::Stream;
use pillion_memory::device::Gpu;
use pillion_protocol::{Error, Result, error};
use pillion_tensor::memory_error;
use pillion_tensor::signature::{Port, Signature};

use self::context::Runs;
pub use self::cuda::HOW_TO_GET_CUDA;
pub use self::library::{check_library, set_threads, threads};

pub enum OnnxRuntime {
    Cpu,
    Cuda,
}

/// Its contexts share the weights, and on a GPU one arena of scratch memory.
struct Session {
    raw: ort::session::Session,
    /// Present on a GPU. It must outlive `raw`.
    stream: Option<Arc<Stream>>,
    signature: Signature,
    input_names: Vec<CString>,
    output_names: Vec<CString>,
    /// It would leave a place for one of these outputs unwritten.
    passed_through: HashSet<usize>,
    obstacle_to_capture: Option<String>,
}

impl Backend for OnnxRuntime {
    fn probe(&self) -> Result<()> {
        library::environment()?;
        match self {
            Self::Cpu => Ok(()),
            Self::Cuda => cuda::check_provider(),
        }
    }

    fn load(
        &self,
        model: &OnnxModel,
        gpu: Option<Gpu>,
        options: Options,
    ) -> Result<Arc<dyn Model>> {
        let refused =
            |cause: ort::Error| error!(ModelError, "ONNX Runtime refused the model: {cause}");
        let stream = gpu.map(Stream::new).transpose().map_err(memory_error)?;
        // The CUDA provider waits for the whole GPU as it starts.
        let _no_captures = gpu.map(|_| pillion_gpu::exclude_captures());
        let builder = ort::session::Session::builder(library::environment()?).map_err(refused)?;
        let mut builder = configure(builder, &options.session)
            .map_err(|cause| error!(ModelError, "ONNX Runtime refused an option: {cause}"))?;
        if !options.keeps_memory {
            // SAFETY: the options are live.
            unsafe {
                check((ort::api().DisableCpuMemArena)(builder.ptr_mut()))?;
                check((ort::api().DisableMemPattern)(builder.ptr_mut()))?;
            }
        }
        // Without TF32, cuDNN also keeps float16 convolutions off the tensor cores.
        let uses_tf32 = options.allows_tf32 || model.facts.has_half_convolutions;
        stream.iter().try_for_each(|stream| cuda::add_provider(&mut builder, stream, uses_tf32))?;
        let session = if model.facts.external.has_nested_tensors {
            // ONNX Runtime takes these from files only.
            builder.commit_from_file(&model.file.path)
        } else {
            // Left to itself it would map the files, and crash when someone saves over them.
            let _weights = lend_external_files(&mut builder, model)?;
            builder.commit_from_memory(&model.file.bytes)
        };
        let signature = model.facts.signature.clone();
        let names = |ports: &[Port]| {
            ports.iter().map(|port| CString::new(&*port.name).unwrap_or_default()).collect()
        };
        Ok(Arc::new(Session {
            raw: session.map_err(refused)?,
            stream,
            input_names: names(&signature.inputs),
            output_names: names(&signature.outputs),
            signature,
            passed_through: model.facts.passed_through.clone(),
            obstacle_to_capture: model.obstacle_to_capture(),
        }))
    }
}

fn configure(builder: SessionBuilder, options: &SessionOptions) -> ort::Result<SessionBuilder> {
    let level = match options.optimization {
        Optimization::None => GraphOptimizationLevel::Disable,
        Optimization::Basic => GraphOptimizationLevel::Level1,
        Optimization::Extended => GraphOptimizationLevel::Level2,
        Optimization::Layout => GraphOptimizationLevel::Level3,
        Optimization::All => GraphOptimizationLevel::All,
    };
    let mut builder = builder
        .with_optimization_level(level)?
        .with_deterministic_compute(options.deterministic)?;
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
        let add = ort::api().AddExternalInitializersFromMemory;
        // SAFETY: each array has one entry, the name is copied, and the bytes are only read.
        check(unsafe { add(builder.ptr_mut(), &name, &start, &len, 1) })?;
    }
    Ok(contents)
}

impl Session {
    fn gpu(&self) -> Option<Gpu> {
        Some(self.stream.as_ref()?.gpu())
    }
}

impl Model for Session {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn has_roaming_contexts(&self) -> bool {
        self.stream.is_none()
    }

    fn obstacle_to_capture(&self) -> Option<String> {
        self.obstacle_to_capture.clone()
    }

    /// Beside its arena it has buffers that it frees when they are outgrown, such as Gemm's ones.
    fn moves_scratch_memory(&self) -> bool {
        true
    }

    fn context(self: Arc<Self>) -> Result<Box<dyn Context>> {
        Ok(Box::new(Runs::new(self)?))
    }
}

fn check(status: ort::sys::OrtStatusPtr) -> Result<()> {
    // SAFETY: every status passed here has just come from the API, and is used only once.
    unsafe { ort::Error::result_from_status(status) }.map_err(|cause| run_error(&cause))
}

fn run_error(cause: &ort::Error) -> Error {
    match cause.code() {
        ort::ErrorCode::InvalidArgument => error!(InvalidRequest, "ONNX Runtime: {cause}"),
        _ => error!(ModelError, "ONNX Runtime: {cause}"),
    }
}
