//! Copies tensors between any two places.

use std::cell::RefCell;
use std::sync::Arc;

use pillion_gpu::Stream;
use pillion_memory::device::Gpu;
use pillion_memory::{Runs, Span};
use pillion_protocol::{DType, Result};

use super::copy::{Rows, common, each_run};
use super::{Layout, Pool, Tensor, memory_error};

/// A copy that involves a GPU is only done after [`Copier::finish`].
#[derive(Default)]
pub struct Copier {
    /// Takes the copies of its GPU, so that they are in order with a run there.
    shared: Option<Arc<Stream>>,
    has_used_shared: bool,
    own: Vec<Arc<Stream>>,
    /// Between a GPU and host memory that is not pinned.
    staging: Pool,
    unfinished: HostCopies,
}

/// Each destination, and the staged tensor that it is copied from once a stream has filled that.
#[derive(Default)]
pub struct HostCopies(Vec<(Tensor, Tensor, Option<Rows>)>);

impl HostCopies {
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(to, ..)| to.data.len()).sum()
    }

    pub fn run(&mut self) -> Result<()> {
        self.0.drain(..).try_for_each(|(to, from, rows)| to.copy_rows_from(&from, rows).map(drop))
    }
}

impl Copier {
    /// Lends out the calling thread's own, and finishes its copies.
    pub fn with<T>(copy: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        thread_local!(static OWN: RefCell<Copier> = RefCell::default());
        OWN.with_borrow_mut(|copier| {
            let outcome = copy(copier);
            copier.finish().and(outcome)
        })
    }

    /// From now on, copies on that stream's GPU go on it. It must have finished or been detached.
    pub fn share(&mut self, stream: Option<&Arc<Stream>>) {
        self.shared = stream.cloned();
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
        self.copy_rows(to, from, None)
    }

    /// As [`Copier::copy`], for only these rows if any are named.
    pub fn copy_rows(&mut self, to: &Tensor, from: &Tensor, rows: Option<Rows>) -> Result<usize> {
        let into_stage = rows.map(|rows| Rows { to: 0, ..rows });
        let out_of_stage = rows.map(|rows| Rows { from: 0, ..rows });
        match (to.data.gpu(), from.data.gpu()) {
            (None, None) => to.copy_rows_from(from, rows),
            _ if to.data.is_empty() || from.data.is_empty() => Ok(0),
            _ if rows.is_some_and(|rows| rows.count == 0) => Ok(0),
            (Some(gpu), Some(other)) if gpu == other => self.enqueue(gpu, to, from, rows),
            (Some(gpu), None) if from.data.pin(gpu) => self.enqueue(gpu, to, from, rows),
            (None, Some(gpu)) if to.data.pin(gpu) => self.enqueue(gpu, to, from, rows),
            (None, Some(gpu)) => {
                let staged = self.stage(gpu, to, from, rows)?;
                self.enqueue(gpu, &staged, from, into_stage)?;
                Ok(2 * self.copy_staged(to, staged, out_of_stage))
            }
            (Some(gpu), source) => {
                let staged = self.stage(gpu, to, from, rows)?;
                match source {
                    // Not every two GPUs can reach each other's memory.
                    Some(other) => {
                        self.enqueue(other, &staged, from, into_stage)?;
                        self.stream(other)?.wait().map_err(memory_error)?;
                    }
                    None => _ = staged.copy_rows_from(from, into_stage)?,
                }
                Ok(2 * self.enqueue(gpu, to, &staged, out_of_stage)?)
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
        let queued = self.start_download(gpu, from);
        self.stream(gpu)?.wait().map_err(memory_error).and(queued)
    }

    /// Gives where the bytes will be on the host, for [`Copier::copy_staged`].
    pub fn start_download(&mut self, gpu: Gpu, from: &Span) -> Result<Span> {
        let staged = self.staging.take_pinned(gpu, from.len())?;
        let queued = self.stream(gpu)?.copy(&staged, from, Runs::one(0, 0, from.len()));
        queued.map(|()| staged).map_err(memory_error)
    }

    /// As [`Tensor::copy_rows_from`], once the copies so far have filled `staged`.
    pub fn copy_staged(&mut self, to: &Tensor, staged: Tensor, rows: Option<Rows>) -> usize {
        let copied = common(&to.layout, &staged.layout, rows).size().unwrap_or(to.data.len());
        self.unfinished.0.push((to.clone(), staged, rows));
        copied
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
        !self.has_used_shared && self.is_all_on_shared()
    }

    /// Whether whatever follows on the shared stream finds all copies done.
    pub fn is_all_on_shared(&self) -> bool {
        self.unfinished.0.is_empty() && !self.own.iter().any(|stream| stream.has_work())
    }

    /// Even after an error, no copy is still under way.
    pub fn finish(&mut self) -> Result<()> {
        if self.is_idle() {
            return Ok(());
        }
        let shared = self.shared.as_ref().filter(|_| self.has_used_shared);
        let waited = shared.map_or(Ok(()), |stream| stream.wait().map_err(memory_error));
        waited.and(self.detach())?.run()
    }

    /// Finishes all but the copies on the shared stream, and gives those that must follow them.
    pub fn detach(&mut self) -> Result<HostCopies> {
        self.has_used_shared = false;
        let mut outcome = Ok(std::mem::take(&mut self.unfinished));
        for stream in self.own.iter().filter(|stream| stream.has_work()) {
            outcome = stream.wait().map_err(memory_error).and(outcome);
        }
        outcome
    }

    /// Room for what the two have in common.
    fn stage(
        &mut self,
        gpu: Gpu,
        to: &Tensor,
        from: &Tensor,
        rows: Option<Rows>,
    ) -> Result<Tensor> {
        let layout = common(&to.layout, &from.layout, rows);
        let len = if layout == from.layout { from.data.len() } else { layout.size()? };
        Ok(Tensor { data: self.staging.take_pinned(gpu, len)?, layout })
    }

    fn enqueue(
        &mut self,
        gpu: Gpu,
        to: &Tensor,
        from: &Tensor,
        rows: Option<Rows>,
    ) -> Result<usize> {
        let stream = self.stream(gpu)?;
        each_run(to, from, rows, |runs| stream.copy(&to.data, &from.data, runs))
    }

    fn stream(&mut self, gpu: Gpu) -> Result<&Stream> {
        if let Some(shared) = self.shared.as_ref().filter(|stream| stream.gpu() == gpu) {
            self.has_used_shared = true;
            return Ok(shared);
        }
        let at = self.own.iter().position(|stream| stream.gpu() == gpu).unwrap_or(self.own.len());
        if at == self.own.len() {
            self.own.push(Stream::new(gpu).map_err(memory_error)?);
        }
        Ok(&self.own[at])
    }
}
