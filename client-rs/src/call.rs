use std::sync::Arc;
use std::time::Instant;

use pillion_protocol::Result;

use crate::link::{Event, Link, Outgoing, Reply};
use crate::loan::Loan;

/// The caller's end of a request. Dropping it cancels the request.
pub(crate) struct Call {
    pub link: Arc<Link>,
    pub id: u64,
    has_left: bool,
}

impl Call {
    /// Reserves a slot. [`Call::send`] must follow.
    pub fn open(link: &Arc<Link>, deadline: Option<Instant>, loan: Arc<Loan>) -> Result<Self> {
        link.check_open()?;
        let id = link.new_id();
        link.open(id, deadline, loan)?;
        Ok(Self { link: link.clone(), id, has_left: false })
    }

    /// Never blocks. It fails if the call is known to fail without the daemon.
    pub fn send(self, outgoing: Outgoing<'_>) -> Result<Self> {
        if !self.link.post(self.id, outgoing) {
            return Ok(self);
        }
        self.link.attend();
        let failure = self.link.calls.lock().failure(self.id);
        failure.map_or(Ok(self), Err)
    }

    /// A request that lends nothing and has no deadline.
    pub fn control(link: &Arc<Link>, outgoing: Outgoing<'_>) -> Result<Self> {
        Self::open(link, None, Arc::default())?.send(outgoing)
    }

    pub fn wait(self) -> Result<Reply> {
        self.wait_with_progress(&mut |_| ())
    }

    pub fn wait_with_progress(mut self, report: &mut dyn FnMut(&str)) -> Result<Reply> {
        let outcome = self.await_outcome(report)?;
        self.has_left = true;
        outcome
    }

    /// The outer error is that of a wait which ended early.
    pub fn await_outcome(&self, report: &mut dyn FnMut(&str)) -> Result<Result<Reply>> {
        loop {
            match self.link.wait(None, |calls| calls.take_event(self.id, None))? {
                Some(Event::Settled(outcome)) => return Ok(outcome),
                Some(Event::Progress(text)) => report(&text),
                Some(Event::Part(_)) | None => {}
            }
        }
    }

    pub fn cancel(&self) {
        self.link.cancel(self.id);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if !self.has_left && !self.link.epoch.is_inherited() {
            self.cancel();
            self.link.calls.lock().leave(self.id);
        }
    }
}
