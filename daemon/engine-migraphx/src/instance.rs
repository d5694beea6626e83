//! One copy of a model: its programs on one GPU, or on `ref`.

use std::borrow::Borrow;
use std::fs::File;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use pillion_engine::{ModelFile, Programs, check_room};
use pillion_gpu::Stream;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, error, fail};
use pillion_tensor::signature::Signature;
use pillion_tensor::{Layout, memory_error};

use crate::build;
use crate::loaded::Loaded;
use crate::options::Options;
use crate::program::Program;

pub struct Instance {
    pub gpu: Option<Gpu>,
    /// Takes all of its runs. `None` if they wait: on `ref`, and with `offload_copy`.
    pub stream: Option<Arc<Stream>>,
    pub signature: Signature,
    /// What its programs are compiled from. `None` if its one program came compiled.
    pub source: Option<ModelFile>,
    pub programs: RwLock<Vec<Arc<Loaded>>>,
    pub obstacle_to_capture: Option<String>,
}

pub fn load(file: &File, footprint: usize, gpu: Option<Gpu>) -> Result<Program> {
    // Two loads at once could each find room for one.
    static LOADING: Mutex<()> = Mutex::new(());
    let _loading = gpu.map(|_| (LOADING.lock(), pillion_gpu::exclude_captures()));
    let _current = gpu.map(Gpu::enter).transpose().map_err(memory_error)?;
    gpu.map(|gpu| check_room(gpu, footprint)).transpose()?;
    Program::new(build::load(file)?)
}

impl Instance {
    pub fn find(
        &self,
        layouts: impl Iterator<Item: Borrow<Layout>> + Clone,
    ) -> Result<Arc<Loaded>> {
        let fits = |loaded: &&Arc<Loaded>| {
            loaded.inputs.iter().zip(layouts.clone()).all(|(ours, theirs)| ours == theirs.borrow())
        };
        let found = self.programs.read().iter().find(fits).cloned();
        found.ok_or_else(|| error!(ModelError, "no program is compiled for these shapes"))
    }

    fn add(&self, program: Program, layouts: &[Layout]) -> Result<()> {
        let loaded = Loaded::new(program, &self.signature, layouts)?;
        self.programs.write().push(Arc::new(loaded));
        Ok(())
    }

    /// Compiles in this process, which only a child or a test may wait for.
    pub fn prepare(&self, layouts: &[Layout]) -> Result<()> {
        let (Err(_), Some(source)) = (self.find(layouts.iter()), &self.source) else {
            return Ok(());
        };
        if layouts.iter().any(|layout| layout.elements() == 0) {
            fail!(InvalidRequest, "MIGraphX takes no empty tensors");
        }
        let shapes: Vec<_> = layouts.iter().map(|layout| layout.shape.to_vec()).collect();
        let compiled = build::compile(source, &shapes, Options::default(), self.gpu)?;
        self.add(Program::new(compiled)?, layouts)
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
