//! A queue of work on a GPU, which any thread may add to.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pillion_memory::device::{self, Gpu, Raw};
use pillion_memory::{Error, Runs, Span};

use crate::Priority;
use crate::dispatch::{release, with_driver};

/// It holds the memory that its work uses, until a wait, a signal or a graph takes that over.
pub struct Stream {
    pub(crate) gpu: Gpu,
    pub(crate) raw: Raw,
    /// Never held through a wait.
    pub(crate) state: Mutex<State>,
    /// Pinned. It has the number of the last signal that the stream has reached.
    pub(crate) word: OnceLock<Span>,
}

pub(crate) struct State {
    pub queue: device::Stream,
    pub is_capturing: bool,
    pub signals_sent: u32,
    /// For other streams to wait for.
    event: Option<Raw>,
}

impl Stream {
    pub fn new(gpu: Gpu) -> Result<Arc<Self>, Error> {
        device::Stream::new(gpu).map(Self::of)
    }

    /// Of the kernels that are waiting, those of a higher priority go first.
    pub fn with_priority(gpu: Gpu, priority: Priority) -> Result<Arc<Self>, Error> {
        let raw = with_driver(gpu, |driver| driver.create_stream(priority))?;
        // SAFETY: it has just been made on this GPU.
        Ok(Self::of(unsafe { device::Stream::from_raw(gpu, raw) }))
    }

    fn of(queue: device::Stream) -> Arc<Self> {
        let (gpu, raw) = (queue.gpu(), queue.as_ptr().expose_provenance());
        let state = Mutex::new(State { queue, is_capturing: false, signals_sent: 0, event: None });
        Arc::new(Self { gpu, raw, state, word: OnceLock::new() })
    }

    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// For a library that adds work of its own.
    pub fn as_ptr(&self) -> *mut c_void {
        device::pointer(self.raw)
    }

    /// For the memory of work that a library has just added.
    pub fn hold<'a>(&self, spans: impl IntoIterator<Item = &'a Span>) {
        let queue = &mut self.state.lock().queue;
        spans.into_iter().for_each(|span| queue.hold(span));
    }

    pub fn has_work(&self) -> bool {
        self.state.lock().queue.has_work()
    }

    /// While it is, nothing may wait for it or for its GPU.
    pub fn is_capturing(&self) -> bool {
        self.state.lock().is_capturing
    }

    /// Each span lies on this GPU or in pinned host memory.
    pub fn copy(&self, to: &Span, from: &Span, runs: Runs) -> Result<(), Error> {
        self.state.lock().queue.copy(to, from, runs)
    }

    /// `span` must lie on this GPU.
    pub fn zero(&self, span: &Span) -> Result<(), Error> {
        self.state.lock().queue.zero(span)
    }

    /// Even after an error, nothing that was queued runs any more.
    pub fn wait(&self) -> Result<(), Error> {
        let _held = self.state.lock().queue.take_held();
        // SAFETY: the stream is ours.
        unsafe { self.gpu.wait_for(self.raw) }
    }

    /// Its further work starts once all that `other` now has is done, even after an error. The host
    /// waits only if the driver refuses to do so.
    pub fn follow(&self, other: &Self) -> Result<(), Error> {
        let mut state = other.state.lock();
        let ordered = with_driver(self.gpu, |driver| {
            let event = state.event.map_or_else(|| driver.create_event(), Ok)?;
            state.event = Some(event);
            // SAFETY: the streams and the event are live.
            unsafe {
                driver.record(event, other.raw).and_then(|()| driver.order_after(self.raw, event))
            }
        });
        drop(state);
        ordered.or_else(|_| other.wait())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Some(event) = self.state.get_mut().event {
            // SAFETY: the event is ours, and is not used again.
            release(self.gpu, move |driver| unsafe { driver.destroy_event(event) });
        }
    }
}
