//! A request that gives any number of answers.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use pillion_protocol::Result;

use crate::call::Call;
use crate::gpu::deliver;
use crate::link::{Event, Reply};
use crate::{Pending, Response};

/// The answers to one request, in order, from [`crate::Request::stream`]. An error is its last
/// item. Dropping it cancels the request, which closes the model's generator.
#[must_use = "dropping it cancels the request"]
pub struct Stream {
    pending: Pending,
    has_ended: AtomicBool,
}

impl Stream {
    pub(crate) fn new(pending: Pending) -> Self {
        Self { pending, has_ended: AtomicBool::new(false) }
    }

    /// Blocks until the next item or the end is here, or `limit` has passed, and says whether
    /// `next` would now return at once.
    pub fn wait_for(&self, limit: Duration) -> Result<bool> {
        self.pending.wait_for(limit)
    }

    /// Whether `next` would return at once. Like [`crate::Pending::is_done`], this reads nothing.
    pub fn is_ready(&self) -> bool {
        self.pending.is_done()
    }

    /// Drops the answers that have not been taken. Its last item is then `Cancelled`, unless it
    /// has failed already, or has ended with every answer taken.
    pub fn cancel(&self) {
        self.pending.cancel();
    }

    /// `next` without blocking the thread.
    #[cfg(feature = "tokio")]
    pub async fn next_async(&mut self) -> Option<Result<Response>> {
        while !self.has_ended.load(Relaxed) {
            match std::future::poll_fn(|context| self.pending.0.poll_event(context)).await {
                Ok(Event::Progress(_)) => {}
                event => return event.and_then(|event| self.note(event)).transpose(),
            }
        }
        None
    }

    /// After a wait that ended early, the stream goes on.
    pub(crate) fn next_part(&self) -> Result<Option<Response>> {
        let Call { link, id, .. } = &self.pending.0;
        while !self.has_ended.load(Relaxed) {
            match link.wait(None, |calls| calls.take_event(*id, None))? {
                Some(Event::Progress(_)) | None => {}
                Some(event) => return self.note(event),
            }
        }
        Ok(None)
    }

    fn note(&self, event: Event) -> Result<Option<Response>> {
        match event {
            Event::Part(part) => {
                self.pending.0.link.outbox.lock().credit(self.pending.0.id);
                deliver(&self.pending.1, part).map(Some)
            }
            // Another thread took the end.
            _ if self.has_ended.swap(true, Relaxed) => Ok(None),
            Event::Settled(Ok(Reply::Infer(only))) => deliver(&self.pending.1, only).map(Some),
            Event::Settled(Err(error)) => Err(error),
            _ => Ok(None),
        }
    }
}

impl Iterator for Stream {
    type Item = Result<Response>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_part().inspect_err(|_| *self.has_ended.get_mut() = true).transpose()
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("is_ready", &self.is_ready()).finish()
    }
}
