//! A graph in the place of an engine, so that a batch is gathered and scattered the same way.

use std::sync::Arc;

use pillion_gpu::Stream;
use pillion_memory::Span;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, error};
use pillion_tensor::{Layout, Tensor, memory_error};

use super::Captured;
use super::proof::{Comparison, Prover};
use crate::{Context, Job};

/// For one job.
pub struct Replaying<'a> {
    pub(super) captured: &'a Captured,
    pub(super) stream: &'a Arc<Stream>,
    /// Has the run before this one, which the inputs' copies need not wait for.
    pub(super) behind: Option<Arc<Stream>>,
    /// Present if the graph is not proven yet. The answer is then this engine's.
    pub(super) engine: Option<&'a mut dyn Context>,
    pub(super) comparison: Option<Comparison>,
}

impl Replaying<'_> {
    pub(super) fn follow(&mut self) -> Result<()> {
        self.behind.take().map_or(Ok(()), |other| self.stream.follow(&other).map_err(memory_error))
    }

    fn slot(&self, output: usize) -> Option<usize> {
        self.captured.key.shapes.outputs.binary_search(&output).ok()
    }
}

impl Context for Replaying<'_> {
    fn stream(&self) -> Option<&Arc<Stream>> {
        Some(self.stream)
    }

    fn memory(&self) -> Option<Gpu> {
        Some(self.stream.gpu())
    }

    fn make_room(&mut self, input: usize, _: Option<Gpu>, _: usize) -> Option<Result<Span>> {
        Some(Ok(self.captured.buffers[input].as_ref()?.data.clone()))
    }

    fn predict(&self, _: &[Tensor], output: usize) -> Option<Layout> {
        Some(self.captured.layouts[self.slot(output)?].clone())
    }

    fn enqueue(&mut self, job: &mut Job, outputs: &mut Vec<Tensor>) -> Result<()> {
        let borrowed = self.captured.match_job(job)?;
        self.follow()?;
        let results = match self.engine.as_deref_mut() {
            Some(engine) => {
                let comparison =
                    Prover::new(engine, self.stream).compare(self.captured, &borrowed)?;
                self.comparison.insert(comparison).outputs.iter().cloned().collect()
            }
            None => {
                self.captured.launch(self.stream, &borrowed)?;
                self.captured.results(&borrowed)
            }
        };
        for wanted in &job.outputs {
            let result = self.slot(wanted.index).and_then(|slot| results.get(slot));
            outputs.push(
                result.cloned().ok_or_else(|| error!(ModelError, "the graph lacks an output"))?,
            );
        }
        Ok(())
    }
}
