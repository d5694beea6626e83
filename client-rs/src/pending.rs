use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pillion_protocol::Result;

use crate::call::Call;
use crate::gpu::{Delivery, OutputSlot, deliver};
use crate::link::{Calls, Link, Outgoing, Timing};
use crate::loan::Loan;
use crate::message::Message;
use crate::{Device, Response};

/// A device, and the address of one of its streams.
pub(crate) type GpuStream = (Device, usize);

/// A request in flight. Dropping it cancels the request. With the `tokio` feature it can be
/// awaited.
#[must_use = "dropping it cancels the request"]
pub struct Pending(pub(crate) Call, pub(crate) Option<Box<Delivery>>);

impl Pending {
    pub(crate) fn start(
        link: &Arc<Link>,
        message: &Message<'_>,
        loan: Arc<Loan>,
        timing: Timing,
        after: Option<&GpuStream>,
        slots: Vec<OutputSlot>,
    ) -> Result<Self> {
        let outgoing = Outgoing::Infer(Cow::Borrowed(message), timing.deadline);
        let Some((device, stream)) = after else {
            return Ok(Self(Call::open(link, loan, timing, Some(outgoing))?, None));
        };
        let call = Call::open(link, loan.clone(), timing, None)?;
        // SAFETY: the promise made to `after_stream`. The call keeps the loan until the stream has
        // come this far.
        let delivery = unsafe { Delivery::begin(&loan, slots, *stream) };
        drop(loan);
        let delivery = delivery.inspect_err(|error| link.abandon_unsent(call.id, error.clone()))?;
        // SAFETY: the promise made to `after_stream`.
        Ok(Self(unsafe { device.send_after(*stream, call, outgoing.into_owned()) }?, delivery))
    }

    /// Blocks until the answer is here.
    pub fn wait(self) -> Result<Response> {
        self.take()
    }

    pub(crate) fn take(&self) -> Result<Response> {
        self.hand_over(self.0.response()?)
    }

    #[inline]
    fn hand_over(&self, mut response: Response) -> Result<Response> {
        response.undo = self.0.undo();
        if self.1.is_none() {
            return Ok(response);
        }
        deliver(&self.1, response).inspect_err(|_| _ = self.0.undo().map(|undo| undo.apply()))
    }

    /// Blocks until the answer is here or `limit` has passed, and says whether [`Pending::wait`]
    /// would now return at once. The request goes on either way.
    pub fn wait_for(&self, limit: Duration) -> Result<bool> {
        let is_done = |calls: &mut Calls| calls.has_event(self.0.id).then_some(());
        Ok(self.0.link.wait(Instant::now().checked_add(limit), is_done)?.is_some())
    }

    /// Whether [`Pending::wait`] would return at once. This reads nothing: answers arrive during
    /// [`crate::Client::progress`] and during any wait on the same connection.
    pub fn is_done(&self) -> bool {
        self.0.link.epoch.is_inherited() || self.0.link.calls.lock().has_event(self.0.id)
    }

    /// Unless the answer is here already, fails the request with `Cancelled` and takes it out of
    /// the daemon's queue.
    pub fn cancel(&self) {
        self.0.cancel();
    }
}

#[cfg(feature = "tokio")]
impl Future for Pending {
    type Output = Result<Response>;

    fn poll(
        mut self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Self::Output> {
        let reply = std::pin::Pin::new(&mut self.0).poll(context);
        reply.map(|reply| self.hand_over(reply?.into_response()?))
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_done", &self.is_done()).finish()
    }
}

pub(crate) fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}
