//! Runs models with MIGraphX, on a GPU or on its `ref` target, with one static program for each set
//! of input shapes.
//!
//! It may touch that library, program files, and the memory and the stream of a job. It knows
//! nothing of requests or clients.

mod build;
mod context;
mod differences;
mod gather;
mod installation;
mod instance;
mod library;
mod loaded;
pub mod mxr;
mod operators;
mod options;
mod program;
mod rewrites;
mod row_major;

use std::sync::Arc;

use parking_lot::RwLock;
use pillion_engine::{Backend, Context, Model, OnnxModel, Programs};
use pillion_gpu::{Graph, Stream};
use pillion_memory::device::Gpu;
use pillion_protocol::Result;
use pillion_tensor::signature::Signature;
use pillion_tensor::{Layout, memory_error};

pub use self::build::{check_precision, compile_to_file, version};
use self::context::MigraphxContext;
pub use self::differences::{
    Cut, Rounding, check_any_target, check_as_written, check_gpu_model, check_gpu_program, cut,
};
pub use self::installation::build_id;
use self::instance::Instance;
use self::library::Library;
use self::loaded::Loaded;
pub use self::mxr::Mxr;
pub use self::options::{Options, Precision};

pub enum Migraphx {
    Gpu,
    Ref,
}

impl Backend for Migraphx {
    fn probe(&self) -> Result<()> {
        match self {
            Self::Gpu => build::check_gpu_target(),
            Self::Ref => Library::get().map(drop),
        }
    }

    fn load(
        &self,
        model: &OnnxModel,
        gpu: Option<Gpu>,
        _: pillion_engine::Options,
    ) -> Result<Arc<dyn Model>> {
        Library::get()?;
        Ok(Arc::new(Instance {
            gpu,
            stream: gpu.map(Stream::new).transpose().map_err(memory_error)?,
            signature: model.facts.signature.clone(),
            source: Some(model.file.clone()),
            programs: RwLock::default(),
            obstacle_to_capture: model.obstacle_to_capture(),
        }))
    }
}

/// `twin` is the ONNX file that it was made from, if that is at hand.
pub fn load_mxr(mxr: &Mxr, twin: Option<&OnnxModel>, gpu: Option<Gpu>) -> Result<Arc<dyn Model>> {
    let is_compiled = mxr.target.is_some();
    let program = instance::load(&mxr.file.file, mxr.footprint, gpu.filter(|_| is_compiled))?;
    let signature = mxr::signature(&program, twin.map(|twin| &twin.facts.signature))?;
    let (mut programs, mut memory) = (Vec::new(), gpu);
    if is_compiled {
        let layouts: Vec<_> =
            signature.inputs.iter().filter_map(|port| port.layout(|_, _| None)).collect();
        let loaded = Loaded::new(program, &signature, &layouts)?;
        // Some operators run on the host, so a copy there does not prove `offload_copy` by itself.
        memory = gpu.filter(|_| !(mxr.copies_to_host && loaded.takes_only_inputs()));
        programs.push(Arc::new(loaded));
    }
    let flow = mxr.has_control_flow.then(|| "it has control flow".to_owned());
    Ok(Arc::new(Instance {
        gpu,
        stream: memory.map(Stream::new).transpose().map_err(memory_error)?,
        signature,
        source: (!is_compiled).then(|| mxr.file.clone()),
        programs: RwLock::new(programs),
        obstacle_to_capture: twin.and_then(OnnxModel::obstacle_to_capture).or(flow),
    }))
}

impl Model for Instance {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn programs(&self) -> Option<&dyn Programs> {
        self.source.as_ref().map(|_| self as _)
    }

    fn obstacle_to_capture(&self) -> Option<String> {
        self.obstacle_to_capture.clone()
    }

    fn adopt(&self, inputs: &[Layout], graph: &Arc<Graph>) {
        match self.find(inputs.iter()) {
            Ok(loaded) => graph.depend_on(&loaded.graphs),
            Err(_) => graph.invalidate(),
        }
    }

    fn context(self: Arc<Self>) -> Result<Box<dyn Context>> {
        Ok(Box::new(MigraphxContext::new(self)))
    }
}
