//! MIGraphX on a GPU or on its `ref` target, with one static program for each set of input shapes.
//!
//! It knows nothing of requests or clients.

mod build;
mod context;
mod differences;
mod library;
mod loaded;
pub mod mxr;
mod program;

use std::fs::File;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use pillion_engine::{Backend, Context, Model, ModelFile, OnnxModel, Programs, check_room};
use pillion_gpu::{Graph, Stream};
use pillion_memory::device::{Dependent, Gpu};
use pillion_protocol::{Result, error, fail};
use pillion_tensor::signature::Signature;
use pillion_tensor::{Layout, memory_error};

pub use self::build::{Options, Precision, check_precision, compile_to_file, version};
use self::context::Runs;
pub use self::differences::{Rounding, check_any_target, check_gpu_model, check_gpu_program};
use self::library::Library;
use self::loaded::Loaded;
pub use self::mxr::Mxr;
use self::program::Program;

pub enum Migraphx {
    Gpu,
    Ref,
}

/// One copy of a model: its programs on one GPU, or on `ref`.
struct Instance {
    gpu: Option<Gpu>,
    /// Takes all of its runs. `None` if they wait: on `ref`, and with `offload_copy`.
    stream: Option<Arc<Stream>>,
    signature: Signature,
    /// What its programs are compiled from. `None` if its one program came compiled.
    source: Option<ModelFile>,
    programs: RwLock<Vec<Arc<Loaded>>>,
    obstacle_to_capture: Option<String>,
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
    let program = load(&mxr.file.file, mxr.footprint, gpu.filter(|_| is_compiled))?;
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

fn load(file: &File, footprint: usize, gpu: Option<Gpu>) -> Result<Program> {
    // Two loads at once could each find room for one.
    static LOADING: Mutex<()> = Mutex::new(());
    let _loading = gpu.map(|_| (LOADING.lock(), pillion_gpu::exclude_captures()));
    let _current = gpu.map(Gpu::enter).transpose().map_err(memory_error)?;
    gpu.map(|gpu| check_room(gpu, footprint)).transpose()?;
    Program::new(build::load(file)?)
}

impl Instance {
    fn find(
        &self,
        layouts: impl Iterator<Item = impl std::borrow::Borrow<Layout>> + Clone,
    ) -> Result<Arc<Loaded>> {
        let programs = self.programs.read();
        let fits = |loaded: &&Arc<Loaded>| {
            loaded.inputs.iter().zip(layouts.clone()).all(|(ours, theirs)| ours == theirs.borrow())
        };
        programs
            .iter()
            .find(fits)
            .cloned()
            .ok_or_else(|| error!(ModelError, "no program is compiled for these shapes"))
    }

    fn add(&self, program: Program, layouts: &[Layout]) -> Result<()> {
        let loaded = Loaded::new(program, &self.signature, layouts)?;
        self.programs.write().push(Arc::new(loaded));
        Ok(())
    }

    /// Compiles in this process, which only a child or a test may wait for.
    fn prepare(&self, layouts: &[Layout]) -> Result<()> {
        let (Err(_), Some(source)) = (self.find(layouts.iter()), &self.source) else {
            return Ok(());
        };
        if layouts.iter().any(|layout| layout.elements() == 0) {
            fail!(InvalidRequest, "MIGraphX takes no empty tensors");
        }
        let shapes: Vec<_> = layouts.iter().map(|layout| layout.shape.to_vec()).collect();
        self.add(
            Program::new(build::compile(source, &shapes, Options::default(), self.gpu)?)?,
            layouts,
        )
    }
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
        Ok(Box::new(Runs::new(self)))
    }
}

impl Programs for Instance {
    fn install(&self, layouts: &[Layout], compiled: &File, footprint: usize) -> Result<()> {
        self.add(load(compiled, footprint, self.gpu)?, layouts)
    }

    fn remove(&self, layouts: &[Layout]) {
        let removed: Vec<_> =
            self.programs.write().extract_if(.., |loaded| loaded.inputs == layouts).collect();
        // Outside the lock: freeing device memory waits for the device.
        drop(removed);
    }
}
