//! Queues of work on a GPU. Each holds the memory that it uses until it has been waited for.

use std::ffi::c_void;

use super::Gpu;
use super::driver::{Raw, pointer};
use crate::{Error, Runs, Span};

/// The longest step between two runs that a driver takes.
const LONGEST_STEP: usize = i32::MAX as usize;

pub struct Stream {
    gpu: Gpu,
    raw: Raw,
    held: Vec<Span>,
}

impl Stream {
    pub fn new(gpu: Gpu) -> Result<Self, Error> {
        Ok(Self { gpu, raw: gpu.with(|device| device.create_stream())?, held: Vec::new() })
    }

    /// # Safety
    /// `raw` must be a stream of `gpu`, which nothing else will destroy.
    pub unsafe fn from_raw(gpu: Gpu, raw: Raw) -> Self {
        Self { gpu, raw, held: Vec::new() }
    }

    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// For a library that adds work of its own, whose memory must go to [`Stream::hold`].
    pub fn as_ptr(&self) -> *mut c_void {
        pointer(self.raw)
    }

    pub fn hold(&mut self, span: &Span) {
        self.held.push(span.clone());
    }

    pub fn has_work(&self) -> bool {
        !self.held.is_empty()
    }

    /// Each span lies on this GPU or on the host. With host memory that is not pinned, it blocks.
    pub fn copy(&mut self, to: &Span, from: &Span, runs: Runs) -> Result<(), Error> {
        runs.check(to, from)?;
        if runs.bytes() == 0 {
            return Ok(());
        }
        self.held.extend([to.clone(), from.clone()]);
        let address = |span: &Span, offset| span.as_ptr().expose_provenance() + offset;
        let runs = Runs { to: address(to, runs.to), from: address(from, runs.from), ..runs };
        // SAFETY: the runs lie inside the spans, which are held.
        let copy = |runs| self.gpu.with(|device| unsafe { device.copy(self.raw, runs) });
        if runs.to_step.max(runs.from_step) > LONGEST_STEP {
            runs.each().try_for_each(copy)
        } else {
            copy(runs)
        }
    }

    /// `span` must lie on this GPU.
    pub fn zero(&mut self, span: &Span) -> Result<(), Error> {
        if span.is_empty() {
            return Ok(());
        }
        self.hold(span);
        // SAFETY: the span is held.
        self.gpu.with(|device| unsafe {
            device.zero(self.raw, span.as_ptr().expose_provenance(), span.len())
        })
    }

    /// Even after an error, nothing that was queued runs any more.
    pub fn wait(&mut self) -> Result<(), Error> {
        // SAFETY: the stream is ours.
        let outcome = unsafe { self.gpu.wait_for(self.raw) };
        self.held.clear();
        outcome
    }

    /// The memory of the work so far, which the caller must then keep until that is done.
    pub fn take_held(&mut self) -> Vec<Span> {
        std::mem::take(&mut self.held)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.has_work() {
            let _ = self.wait();
        }
        let raw = self.raw;
        // SAFETY: the stream is ours, and is not used again.
        self.gpu.release(move |device| unsafe { device.destroy_stream(raw) });
    }
}

impl Gpu {
    /// # Safety
    /// `stream` must be a live stream of this GPU, or 0 for its default one.
    pub unsafe fn is_idle(self, stream: Raw) -> Result<bool, Error> {
        // SAFETY: the caller's promise.
        self.with(|device| unsafe { device.is_idle(stream) })
    }

    /// # Safety
    /// As for [`Gpu::is_idle`].
    pub unsafe fn wait_for(self, stream: Raw) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        self.with(|device| unsafe { device.wait_for_stream(stream) })
    }

    /// Calls `then` once the work that is now in someone else's stream is done: at once if there
    /// is none, and otherwise on a thread of the driver's, where it must not use any GPU.
    ///
    /// # Safety
    /// `stream` must be a live stream of this GPU, or null for its default one.
    pub unsafe fn after(
        self,
        stream: *mut c_void,
        then: impl FnOnce(Result<(), Error>) + Send + 'static,
    ) -> Result<(), Error> {
        let stream = stream.expose_provenance();
        // SAFETY: the caller's promise.
        if unsafe { self.is_idle(stream) }? {
            then(Ok(()));
            return Ok(());
        }
        let callback = Box::new(|outcome: Result<_, _>| then(outcome.map_err(Error::Device)));
        // SAFETY: the caller's promise.
        self.with(|device| unsafe { device.call_after(stream, callback) })
    }
}
