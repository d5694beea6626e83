//! What the runtime is given of a loaded model.

use std::sync::Arc;
use std::time::Duration;

use pillion_engine::Model;
use pillion_memory::device::Gpu;

use crate::programs::ProgramTable;

#[derive(Clone)]
pub struct Instance {
    pub model: Arc<dyn Model>,
    pub gpu: Option<Gpu>,
    /// The most that its graphs take. `None` if nothing is to be replayed.
    pub graph_memory: Option<usize>,
}

/// What a model whose engine cannot run every request has beside its instances.
#[derive(Clone, Default)]
pub struct FallbackEngines {
    /// Present if each shape needs a compiled program.
    pub programs: Option<Arc<ProgramTable>>,
    pub cpu: Option<Arc<dyn Model>>,
}

/// What the rest of a device must know of a model.
pub struct Label {
    pub name: String,
    pub fingerprint: u64,
    pub max_wait: Option<Duration>,
    pub latency_target: Option<Duration>,
    /// `None` if its batches run in another process, where they can do the daemon no harm.
    pub run_timeout: Option<Duration>,
    /// The most cores that one of its batches takes.
    pub threads: usize,
    /// On the CPU, it has as many engines as it has use for.
    pub is_elastic: bool,
}
