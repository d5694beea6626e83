//! MIGraphX on a GPU or on its `ref` target, with one static program for each set of input shapes.

mod build;
mod differences;
mod lane;
mod library;
mod loaded;
pub mod mxr;
mod program;

use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, error, fail};

pub use self::build::{Options, check_gpu_target, check_precision, compile_to_file, version};
pub use self::differences::{check_any_target, check_gpu_model, check_gpu_program};
use self::lane::Lane;
use self::library::Library;
use self::loaded::Loaded;
pub use self::mxr::Mxr;
use self::program::Program;
use super::source::OnnxModel;
use super::{Engine, ModelFile, Opened, Programs, check_room};
use crate::tensor::signature::Signature;
use crate::tensor::{Layout, memory_error};

/// One copy of a model: its programs on one GPU, or on `ref`.
struct Instance {
    gpu: Option<Gpu>,
    signature: Signature,
    /// What its programs are compiled from. `None` if its one program came compiled.
    source: Option<ModelFile>,
    programs: RwLock<Vec<Arc<Loaded>>>,
}

pub fn open_onnx(model: &OnnxModel, gpu: Option<Gpu>) -> Result<Arc<dyn Opened>> {
    Library::get()?;
    let (signature, source) = (model.facts.signature.clone(), Some(model.file.clone()));
    Ok(Arc::new(Instance { gpu, signature, source, programs: RwLock::default() }))
}

pub fn open_mxr(mxr: &Mxr, twin: Option<&Signature>, gpu: Option<Gpu>) -> Result<Arc<dyn Opened>> {
    let is_compiled = mxr.target.is_some();
    let program = load(mxr, gpu.filter(|_| is_compiled))?;
    let signature = mxr::signature(&program, twin)?;
    let mut programs = Vec::new();
    if is_compiled {
        let layouts: Vec<_> =
            signature.inputs.iter().filter_map(|port| port.layout(|_, _| None)).collect();
        programs.push(Arc::new(Loaded::new(
            program,
            &signature,
            &layouts,
            gpu,
            mxr.copies_to_host,
        )?));
    }
    let source = (!is_compiled).then(|| mxr.file.clone());
    Ok(Arc::new(Instance { gpu, signature, source, programs: RwLock::new(programs) }))
}

fn load(mxr: &Mxr, gpu: Option<Gpu>) -> Result<Program> {
    // Two loads at once could each find room for one.
    static LOADING: Mutex<()> = Mutex::new(());
    let _loading = gpu.map(|_| LOADING.lock());
    let _current = gpu.map(Gpu::enter).transpose().map_err(memory_error)?;
    gpu.map(|gpu| check_room(gpu, mxr.footprint)).transpose()?;
    Program::new(build::load(&mxr.file.file)?)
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
        let loaded = Loaded::new(program, &self.signature, layouts, self.gpu, false)?;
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

impl Opened for Instance {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn programs(&self) -> Option<&dyn Programs> {
        self.source.as_ref().map(|_| self as _)
    }

    fn engine(self: Arc<Self>) -> Result<Box<dyn Engine>> {
        Ok(Box::new(Lane::new(self)))
    }
}

impl Programs for Instance {
    fn install(&self, layouts: &[Layout], compiled: &Mxr) -> Result<()> {
        self.add(load(compiled, self.gpu)?, layouts)
    }

    fn remove(&self, layouts: &[Layout]) {
        let removed: Vec<_> =
            self.programs.write().extract_if(.., |loaded| loaded.inputs == layouts).collect();
        // Outside the lock: freeing device memory waits for the device.
        drop(removed);
    }
}
