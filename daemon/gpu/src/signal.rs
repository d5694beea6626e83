//! Tells the host that a stream has reached a point, with no driver call on the host's side.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use pillion_memory::{Error, Span};

use crate::dispatch::with_driver;
use crate::stream::Stream;

/// A point in a stream's work.
#[derive(Clone)]
pub struct Mark {
    stream: Arc<Stream>,
    number: u32,
}

/// A mark that holds the memory of the work before it. Dropping it early waits for that work.
pub struct Signal {
    mark: Mark,
    /// The stream itself has said that the work is over.
    is_over: bool,
    _held: Vec<Span>,
}

impl Stream {
    /// Marks the end of the work so far. If the driver refuses, only [`Signal::query`] sees that.
    pub fn signal(self: &Arc<Self>) -> Signal {
        let mut state = self.state.lock();
        state.signals_sent = state.signals_sent.wrapping_add(1);
        let number = state.signals_sent;
        if self.word.get().is_none() {
            let word = self.gpu.allocate_pinned(size_of::<u32>());
            let before = number.wrapping_sub(1).to_ne_bytes();
            let _ = word.and_then(|word| word.write(0, &before).map(|()| self.word.set(word)));
        }
        if let Some(word) = self.word.get() {
            let word = word.as_ptr().expose_provenance();
            // SAFETY: the stream is ours, and the signal keeps it and its word until the write.
            let _ = with_driver(self.gpu, |driver| unsafe {
                driver.write_word(self.raw, word, number)
            });
        }
        let mark = Mark { stream: self.clone(), number };
        Signal { mark, is_over: false, _held: state.queue.take_held() }
    }
}

impl Mark {
    pub fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    /// Reads one word of host memory. After a fault, that never changes.
    pub fn is_reached(&self) -> bool {
        self.stream.word.get().is_some_and(|word| {
            // SAFETY: the driver's allocations are aligned, and a GPU writes the word whole.
            let word = unsafe { AtomicU32::from_ptr(word.as_ptr().cast()) };
            word.load(Ordering::Acquire).wrapping_sub(self.number).cast_signed() >= 0
        })
    }
}

impl Signal {
    pub fn mark(&self) -> &Mark {
        &self.mark
    }

    pub fn is_done(&self) -> bool {
        self.is_over || self.mark.is_reached()
    }

    /// Asks the driver, for a signal that is late. After an error too, it is done.
    pub fn query(&mut self) -> Result<(), Error> {
        let Stream { gpu, raw, state, .. } = &*self.mark.stream;
        let state = state.lock();
        // Asking would spoil the capture.
        if state.is_capturing {
            return Ok(());
        }
        // SAFETY: the stream is ours.
        let is_idle = unsafe { gpu.is_idle(*raw) };
        drop(state);
        if is_idle.is_err() {
            let _ = self.mark.stream.wait();
        }
        self.is_over |= !matches!(is_idle, Ok(false));
        is_idle.map(drop)
    }
}

impl Drop for Signal {
    fn drop(&mut self) {
        if !self.is_done() {
            let _ = self.mark.stream.wait();
        }
    }
}
