//! One model, loaded.

use std::collections::HashSet;
use std::ffi::CString;
use std::sync::Arc;

use bytes::Bytes;
use ort::AsPointer;
use ort::ep::{CPU, ExecutionProvider};
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use pillion_engine::{OnnxModel, Optimization, Options};
use pillion_gpu::Stream;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, error};
use pillion_tensor::memory_error;
use pillion_tensor::signature::{Port, Signature};

use crate::status::call;
use crate::{cuda, library};

/// Its contexts share the weights, and on a GPU one arena of scratch memory.
pub struct Session {
    pub raw: ort::session::Session,
    /// Present on a GPU. It must outlive `raw`.
    pub stream: Option<Arc<Stream>>,
    pub signature: Signature,
    pub input_names: Vec<CString>,
    pub output_names: Vec<CString>,
    /// It would leave a place for one of these outputs unwritten.
    pub passed_through: HashSet<usize>,
    pub obstacle_to_capture: Option<String>,
}

impl Session {
    pub fn open(model: &OnnxModel, gpu: Option<Gpu>, options: &Options) -> Result<Self> {
        let refused =
            |cause: ort::Error| error!(ModelError, "ONNX Runtime refused the model: {cause}");
        let stream = gpu.map(Stream::new).transpose().map_err(memory_error)?;
        // The CUDA provider waits for the whole GPU as it starts.
        let _no_captures = gpu.map(|_| pillion_gpu::exclude_captures());
        let builder = ort::session::Session::builder(library::environment()?).map_err(refused)?;
        let mut builder = configure(builder, options)
            .map_err(|cause| error!(ModelError, "ONNX Runtime refused an option: {cause}"))?;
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
        Ok(Self {
            raw: session.map_err(refused)?,
            stream,
            input_names: names(&signature.inputs),
            output_names: names(&signature.outputs),
            signature,
            passed_through: model.facts.passed_through.clone(),
            obstacle_to_capture: model.obstacle_to_capture(),
        })
    }

    pub fn gpu(&self) -> Option<Gpu> {
        Some(self.stream.as_ref()?.gpu())
    }
}

fn configure(builder: SessionBuilder, options: &Options) -> ort::Result<SessionBuilder> {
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
    CPU::default().with_arena_allocator(*keeps_memory).register(&mut builder)?;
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
