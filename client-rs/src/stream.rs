//! A request that gives any number of answers.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use pillion_protocol::Result;

use crate::call::Call;
use crate::gpu::{Delivery, deliver};
use crate::link::{Calls, Event, Reply};
use crate::{Pending, Response};

/// The answers to one request, in order, from [`crate::Request::stream`]. An error is its last
/// item. Dropping it cancels the request, which closes the model's generator.
#[must_use = "dropping it cancels the request"]
pub struct Stream {
    call: Call,
    delivery: Option<Box<Delivery>>,
    has_ended: AtomicBool,
}

impl Stream {
    pub(crate) fn new(Pending(call, delivery): Pending) -> Self {
        Self { call, delivery, has_ended: AtomicBool::new(false) }
    }

    /// Blocks until the next item or the end is here, or `limit` has passed, and says whether
    /// `next` would now return at once.
    pub fn wait_for(&self, limit: Duration) -> Result<bool> {
        let is_ready = |calls: &mut Calls| self.has_news(calls).then_some(());
        Ok(self.call.link.wait(Instant::now().checked_add(limit), is_ready)?.is_some())
    }

    /// Whether `next` would return at once. Like [`crate::Pending::is_done`], this reads nothing.
    pub fn is_ready(&self) -> bool {
        self.call.link.birth.is_inherited() || self.has_news(&self.call.link.calls.lock())
    }

    /// Drops the answers that have not been taken. Its last item is then `Cancelled`, unless it
    /// has failed already, or has ended with every answer taken.
    pub fn cancel(&self) {
        self.call.cancel();
    }

    /// `next` without blocking the thread.
    #[cfg(feature = "tokio")]
    pub async fn next_async(&mut self) -> Option<Result<Response>> {
        while !self.has_ended.load(Relaxed) {
            match std::future::poll_fn(|context| self.call.poll_event(context)).await {
                Ok(Event::Progress(_)) => {}
                event => return event.and_then(|event| self.note(event)).transpose(),
            }
        }
        None
    }

    /// After a wait that ended early, the stream goes on.
    pub(crate) fn next_part(&self) -> Result<Option<Response>> {
        let Call { link, id, .. } = &self.call;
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
                self.call.link.outbox.lock().credit(self.call.id);
                deliver(&self.delivery, part).map(Some)
            }
            // Another thread took the end.
            _ if self.has_ended.swap(true, Relaxed) => Ok(None),
            Event::Settled(Ok(Reply::Infer(only))) => deliver(&self.delivery, only).map(Some),
            Event::Settled(Err(error)) => Err(error),
            _ => Ok(None),
        }
    }

    fn has_news(&self, calls: &Calls) -> bool {
        calls.has_parts(self.call.id) || calls.is_settled(self.call.id)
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
