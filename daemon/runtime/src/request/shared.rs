//! A hold on a request in flight.

use std::ops::Deref;
use std::sync::Arc;

use pillion_memory::Runs;
use pillion_protocol::{Error, Result, error};
use pillion_scheduler::Urgency;
use pillion_tensor::memory_error;
use pillion_tensor::signature::Signature;

use super::checks::{self, Checked};
use super::sink::Ticket;
use super::state::{Request, RequestPool, Spare};
use crate::completions::Completions;

/// Each clone must end in one of the methods that take it.
#[derive(Clone)]
#[must_use]
pub struct Shared(pub(super) Arc<Request>);

impl Shared {
    /// This holder will not touch its memory again.
    pub fn finish(self, done: &mut Completions) {
        done.push(self.0);
    }

    pub fn reject(self, error: Error, done: &mut Completions) {
        self.fail(error);
        self.finish(done);
    }

    pub fn expire(self, place: &str, done: &mut Completions) {
        self.reject_at_once(error!(DeadlineExceeded, "the timeout passed {place}"), done);
    }

    /// Its sink hears of it now, even if an engine still has it. Call it with no lock held.
    pub fn reject_at_once(self, error: Error, done: &mut Completions) {
        if self.fail_first(error.clone()) && Arc::strong_count(&self.0) > 1 {
            self.sink.report_failure(self.ticket, &error, done);
        }
        self.finish(done);
    }
}

impl Deref for Shared {
    type Target = Request;

    fn deref(&self) -> &Request {
        &self.0
    }
}

impl Spare {
    /// Whether it was checked against this very model.
    pub fn is_for(&self, signature: &Arc<Signature>) -> bool {
        Arc::ptr_eq(&self.0.signature, signature)
    }

    /// Runs one from a pool for repeats again, with no check repeated but that of its values.
    /// After success, its sink is owed an answer.
    pub fn renew(mut self, id: u64, urgency: Urgency, pool: &Arc<RequestPool>) -> Result<Shared> {
        let request = Arc::get_mut(&mut self.0).expect("nothing else refers to a spare");
        for (index, source) in &request.sources {
            let copy = &request.inputs[*index].data;
            copy.copy_from(source, Runs::one(0, 0, source.len())).map_err(memory_error)?;
            source.is_intact().then_some(()).ok_or_else(checks::shrunk)?;
        }
        request.checked = Checked::unless_on_a_gpu(&request.signature, &request.inputs)?;
        request.begin(Ticket { id, ..request.ticket }, urgency, Some(pool))?;
        Ok(Shared(self.0))
    }
}
