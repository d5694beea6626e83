//! The engine of a provided model, which passes each batch to whichever provider is free.

use std::sync::Arc;

use pillion_engine::{Context, Fault, Job};
use pillion_memory::Span;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, error, limits};
use pillion_tensor::Tensor;

use super::channel::{Reply, Turn};
use super::pool::{Member, ProviderPool};

/// Of one batch.
const PARAMETER_BYTES: usize = limits::FRAME_BYTES / 4;

pub(super) struct Relay {
    pool: Arc<ProviderPool>,
    /// Ours from a job's first input until its outputs have been copied.
    member: Option<Arc<Member>>,
    fault: Fault,
}

impl Relay {
    pub fn new(pool: &Arc<ProviderPool>) -> Self {
        Self { pool: pool.clone(), member: None, fault: Fault::Rows }
    }

    fn member(&mut self) -> Result<&Member> {
        let member = self.member.take().map_or_else(|| self.pool.take_member(), Ok);
        Ok(self.member.insert(member.inspect_err(|_| self.fault = Fault::Engine)?))
    }
}

impl Context for Relay {
    fn memory(&self) -> Option<Gpu> {
        self.pool.gpu
    }

    /// A provider may see nothing of a caller's region but the tensors sent to it.
    fn can_bind(&self, _: &Tensor) -> bool {
        false
    }

    fn make_room(&mut self, _: usize, gpu: Option<Gpu>, len: usize) -> Option<Result<Span>> {
        Some(self.member().and_then(|member| member.channel.make_room(gpu.is_some(), len)))
    }

    fn enqueue(&mut self, job: &mut Job, outputs: &mut Vec<Tensor>) -> Result<()> {
        let (rows, parameters) = (&job.request_rows, &job.request_parameters);
        if parameters.iter().flatten().map(|it| it.len()).sum::<usize>() > PARAMETER_BYTES {
            // Each request is then tried alone, and fits.
            return Err(error!(Overloaded, "the batch's parameters do not fit in one task"));
        }
        let turn = Turn { rows, parameters, ..Turn::default() };
        let (fault, error) = match self.member()?.channel.run(&job.inputs, turn) {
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
        match self.member.take() {
            Some(member) if self.fault == Fault::Rows => {
                member.channel.rest();
                self.pool.give_back(member);
            }
            Some(member) => self.pool.remove(&member),
            None => {}
        }
        std::mem::replace(&mut self.fault, Fault::Rows)
    }
}
