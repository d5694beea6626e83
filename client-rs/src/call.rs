use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use pillion_protocol::Result;

use crate::Response;
use crate::link::{Event, Link, Outgoing, Reply, Timing};
use crate::loan::Loan;
use crate::sequence::{SequenceId, Undo};

const SILENCE: Duration = Duration::from_secs(2);

/// The caller's end of a request. Dropping it cancels the request.
pub(crate) struct Call {
    pub link: Arc<Link>,
    pub id: u64,
    is_prepared: bool,
    has_left: AtomicBool,
    sequence: Option<Arc<SequenceId>>,
    /// Its caller has begun to wait, so one that leaves without the answer takes it as cancelled.
    is_awaited: AtomicBool,
}

impl Call {
    /// Without `outgoing` it only reserves a slot, and [`Link::post`] must follow. It fails if the
    /// call is known to fail without the daemon.
    pub fn open(
        link: &Arc<Link>,
        loan: Arc<Loan>,
        timing: Timing,
        mut outgoing: Option<Outgoing<'_>>,
    ) -> Result<Self> {
        link.check_open()?;
        let (id, is_prepared, sequence) =
            (link.new_id(), loan.kept.is_some(), loan.sequence.clone());
        sequence.iter().try_for_each(|sequence| sequence.check_open())?;
        // `post` finds that it has expired, and sends nothing.
        let late = outgoing.take_if(|_| timing.deadline.is_some_and(|at| at <= Instant::now()));
        let is_unsent = link.open(id, loan, timing, outgoing)?;
        if let Some(outgoing) = late {
            link.post(id, outgoing);
        }
        let (has_left, is_awaited) = Default::default();
        let call = Self { link: link.clone(), id, is_prepared, has_left, sequence, is_awaited };
        if !is_unsent {
            return Ok(call);
        }
        link.attend();
        let failure = link.calls.lock().failure(id);
        failure.map_or(Ok(call), Err)
    }

    /// A request that lends nothing and has no deadline.
    pub fn control(link: &Arc<Link>, outgoing: Outgoing<'_>) -> Result<Self> {
        Self::open(link, Arc::default(), Timing::default(), Some(outgoing))
    }

    pub fn wait(self) -> Result<Reply> {
        self.wait_with_progress(&mut |_| ())
    }

    /// After a wait that ended early, the request goes on.
    pub fn wait_with_progress(&self, report: &mut dyn FnMut(&str)) -> Result<Reply> {
        loop {
            if let Some(outcome) = self.wait_until(None, report)? {
                return outcome;
            }
        }
    }

    /// Waits for a load or a lookup. If that takes long, a line on standard error says for what.
    pub fn wait_for_model(&self, model: &str) -> Result<Reply> {
        let (limit, mut stage) = (Some(Instant::now() + SILENCE), String::new());
        if let Some(outcome) = self.wait_until(limit, &mut |text| stage = format!(": {text}"))? {
            return outcome;
        } else if std::env::var_os("PILLION_QUIET").is_none_or(|it| it.is_empty()) {
            let _ = writeln!(std::io::stderr(), "pillion: waiting for model {model:?}{stage}");
        }
        self.wait_with_progress(&mut |_| ())
    }

    /// `None` once `limit` has passed.
    fn wait_until(
        &self,
        limit: Option<Instant>,
        report: &mut dyn FnMut(&str),
    ) -> Result<Option<Result<Reply>>> {
        self.note_wait();
        while let Some(event) = self.link.wait(limit, |calls| calls.take_event(self.id, None))? {
            match event {
                Event::Settled(outcome) => {
                    self.has_left.store(true, Relaxed);
                    return Ok(Some(outcome));
                }
                Event::Progress(text) => report(&text),
                Event::Part(_) => {}
            }
        }
        Ok(None)
    }

    /// Waits for a model's answer.
    pub fn response(&self) -> Result<Response> {
        if self.is_prepared
            && let Some(response) = self.link.take_from_ring(self.id)
        {
            self.has_left.store(true, Relaxed);
            return Ok(response);
        }
        self.wait_with_progress(&mut |_| ())?.into_response()
    }

    pub fn cancel(&self) {
        self.link.cancel(self.id, 0);
    }

    /// As [`Call::cancel`]. In a sequence, it also takes back an answer that has not been taken.
    pub fn revoke(&self) {
        self.link.cancel(self.id, self.sequence.as_ref().map_or(0, |sequence| sequence.id));
    }

    pub fn note_wait(&self) {
        self.is_awaited.store(true, Relaxed);
    }

    /// What can take back its answer, once that has been taken. `None` outside any sequence.
    pub fn undo(&self) -> Option<Undo> {
        Some(Undo(Arc::downgrade(self.sequence.as_ref()?), self.id))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if !*self.has_left.get_mut() && !self.link.epoch.is_inherited() {
            if *self.is_awaited.get_mut() {
                self.revoke()
            } else {
                self.cancel()
            }
            self.link.calls.lock().leave(self.id);
        }
    }
}
