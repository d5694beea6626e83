//! Copies tensors between any two places, on streams of its own.

use std::cell::RefCell;

use pillion_memory::device::{Gpu, Stream};
use pillion_memory::{Runs, Span};
use pillion_protocol::{DType, Result};

use super::copy::each_run;
use super::{Layout, Pool, Tensor, memory_error};

/// A copy that involves a GPU is only done after [`Mover::finish`].
#[derive(Default)]
pub struct Mover {
    streams: Vec<Stream>,
    /// Between a GPU and host memory that is not pinned.
    staging: Pool,
    /// Each destination, and the staged tensor that it still has to be copied from.
    unfinished: Vec<(Tensor, Tensor)>,
}

impl Mover {
    /// Lends out the calling thread's own, and finishes its copies.
    pub fn with<T>(copy: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        thread_local!(static OWN: RefCell<Mover> = RefCell::default());
        OWN.with_borrow_mut(|mover| {
            let outcome = copy(mover);
            mover.finish().and(outcome)
        })
    }

    /// Puts the bytes of `pieces` one after another. Gives the number of bytes copied.
    pub fn join<'a>(&mut self, to: &Span, pieces: impl Iterator<Item = &'a Span>) -> Result<usize> {
        let flat = |data: Span| Tensor { layout: Layout::new(DType::UInt8, &[data.len()]), data };
        let (mut offset, mut copied) = (0, 0);
        for piece in pieces {
            let place = to.slice(offset, piece.len()).map_err(memory_error)?;
            copied += self.copy(&flat(place), &flat(piece.clone()))?;
            offset += piece.len();
        }
        Ok(copied)
    }

    /// As [`Tensor::copy_from`]. Bytes that have to stop on the way count twice.
    pub fn copy(&mut self, to: &Tensor, from: &Tensor) -> Result<usize> {
        match (to.data.gpu(), from.data.gpu()) {
            (None, None) => to.copy_from(from),
            _ if to.data.is_empty() || from.data.is_empty() => Ok(0),
            (Some(gpu), Some(other)) if gpu == other => self.enqueue(gpu, to, from),
            (Some(gpu), None) if from.data.pin(gpu) => self.enqueue(gpu, to, from),
            (None, Some(gpu)) if to.data.pin(gpu) => self.enqueue(gpu, to, from),
            (None, Some(gpu)) => {
                let staged = self.stage(gpu, to, from)?;
                let copied = self.enqueue(gpu, &staged, from)?;
                self.unfinished.push((to.clone(), staged));
                Ok(2 * copied)
            }
            (Some(gpu), source) => {
                let staged = self.stage(gpu, to, from)?;
                match source {
                    // Not every two GPUs can reach each other's memory.
                    Some(other) => {
                        self.enqueue(other, &staged, from)?;
                        self.stream(other)?.wait().map_err(memory_error)?;
                    }
                    None => _ = staged.copy_from(from)?,
                }
                Ok(2 * self.enqueue(gpu, to, &staged)?)
            }
        }
    }

    /// As [`Span::fill`].
    pub fn fill(&mut self, to: &Span, element: &[u8]) -> Result<()> {
        let filled = match to.gpu() {
            None => to.fill(element),
            Some(gpu) if element.iter().all(|&byte| byte == 0) => self.stream(gpu)?.zero(to),
            Some(gpu) => {
                let staged = self.staging.take_pinned(gpu, to.len())?;
                staged.fill(element).map_err(memory_error)?;
                self.stream(gpu)?.copy(to, &staged, Runs::one(0, 0, to.len()))
            }
        };
        filled.map_err(memory_error)
    }

    /// The bytes on the host, at once.
    pub fn download(&mut self, from: &Span) -> Result<Span> {
        let Some(gpu) = from.gpu() else { return Ok(from.clone()) };
        let staged = self.staging.take_pinned(gpu, from.len())?;
        let stream = self.stream(gpu)?;
        let queued = stream.copy(&staged, from, Runs::one(0, 0, from.len()));
        stream.wait().and(queued).map(|()| staged).map_err(memory_error)
    }

    /// A copy in new memory on `gpu`, or else on the host, at once.
    pub fn bring(&mut self, from: &Tensor, gpu: Option<Gpu>) -> Result<Tensor> {
        let data =
            gpu.map_or_else(|| Span::private(from.data.len()), |gpu| gpu.allocate(from.data.len()));
        let copy = Tensor { layout: from.layout.clone(), data: data.map_err(memory_error)? };
        let queued = self.copy(&copy, from);
        self.finish().and(queued).map(|_| copy)
    }

    pub fn is_idle(&self) -> bool {
        self.unfinished.is_empty() && !self.streams.iter().any(Stream::has_work)
    }

    /// Even after an error, no copy is still under way.
    pub fn finish(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for stream in self.streams.iter_mut().filter(|stream| stream.has_work()) {
            outcome = outcome.and(stream.wait().map_err(memory_error));
        }
        for (to, staged) in self.unfinished.drain(..) {
            outcome = outcome.and_then(|()| to.copy_from(&staged).map(drop));
        }
        outcome
    }

    /// Room for what the two have in common.
    fn stage(&mut self, gpu: Gpu, to: &Tensor, from: &Tensor) -> Result<Tensor> {
        let shape =
            to.layout.shape.iter().zip(&from.layout.shape).map(|(&ours, &theirs)| ours.min(theirs));
        let layout = Layout { dtype: from.layout.dtype, shape: shape.collect() };
        let len = if layout == from.layout { from.data.len() } else { layout.size()? };
        Ok(Tensor { data: self.staging.take_pinned(gpu, len)?, layout })
    }

    fn enqueue(&mut self, gpu: Gpu, to: &Tensor, from: &Tensor) -> Result<usize> {
        let stream = self.stream(gpu)?;
        each_run(to, from, &mut |runs| stream.copy(&to.data, &from.data, runs))
    }

    fn stream(&mut self, gpu: Gpu) -> Result<&mut Stream> {
        let at = self
            .streams
            .iter()
            .position(|stream| stream.gpu() == gpu)
            .unwrap_or(self.streams.len());
        if at == self.streams.len() {
            self.streams.push(Stream::new(gpu).map_err(memory_error)?);
        }
        Ok(&mut self.streams[at])
    }
}
