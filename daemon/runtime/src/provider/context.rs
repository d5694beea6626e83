//! The engine of a provided model, which passes each batch to whichever provider is free.

use std::sync::Arc;

use pillion_engine::{Context, Fault, Job};
use pillion_memory::Span;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, error, limits};
use pillion_tensor::Tensor;

use super::channel::{Reply, TaskInfo};
use super::pool::{Provider, ProviderPool};

/// Of one batch.
const PARAMETER_BYTES: usize = limits::FRAME_BYTES / 4;

pub(super) struct ProviderContext {
    pool: Arc<ProviderPool>,
    /// Present if only this one's provider will do.
    process: Option<u32>,
    /// Ours from a job's first input until its outputs have been copied.
    provider: Option<Arc<Provider>>,
    fault: Fault,
}

impl ProviderContext {
    pub fn new(pool: &Arc<ProviderPool>, process: Option<u32>) -> Self {
        Self { pool: pool.clone(), process, provider: None, fault: Fault::Rows }
    }

    fn provider(&mut self) -> Result<&Provider> {
        let provider = self.provider.take().map_or_else(|| self.pool.acquire(self.process), Ok);
        Ok(self.provider.insert(provider.inspect_err(|_| self.fault = Fault::Engine)?))
    }
}

impl Context for ProviderContext {
    fn memory(&self) -> Option<Gpu> {
        self.pool.gpu
    }

    /// A provider may see nothing of a caller's region but the tensors sent to it.
    fn can_bind(&self, _: &Tensor) -> bool {
        false
    }

    fn make_room(&mut self, _: usize, gpu: Option<Gpu>, len: usize) -> Option<Result<Span>> {
        Some(self.provider().and_then(|provider| provider.channel.make_room(gpu.is_some(), len)))
    }

    fn enqueue(&mut self, job: &mut Job, outputs: &mut Vec<Tensor>) -> Result<()> {
        let (rows, parameters) = (&job.request_rows, &job.request_parameters);
        if parameters.iter().flatten().map(|it| it.len()).sum::<usize>() > PARAMETER_BYTES {
            // Each request is then tried alone, and fits.
            return Err(error!(Overloaded, "the batch's parameters do not fit in one task"));
        }
        let info = TaskInfo { rows, parameters, ..TaskInfo::default() };
        let (fault, error) = match self.provider()?.channel.run(&job.inputs, info) {
            Reply::Outputs(all) => {
                outputs.extend(job.outputs.iter().map(|wanted| all[wanted.index].clone()));
                return Ok(());
            }
            Reply::Failed(error) => (Fault::Rows, error),
            Reply::End => (Fault::Rows, error!(ModelError, "its provider gave no outputs")),
            Reply::Lost(error) => (Fault::Engine, error),
            Reply::NotStarted => (Fault::Nobody, error!(Unavailable, "its provider has gone")),
        };
        self.fault = fault;
        Err(error)
    }

    fn conclude(&mut self) -> Fault {
        match self.provider.take() {
            Some(provider) if self.fault == Fault::Rows => {
                provider.channel.release_inputs();
                self.pool.release(provider);
            }
            Some(provider) => self.pool.remove(&provider),
            None => {}
        }
        std::mem::replace(&mut self.fault, Fault::Rows)
    }
}
