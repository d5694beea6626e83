//! Requests in flight, and the memory that each has lent to the daemon.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use pillion_protocol::{Error, Result, Stats, error, fail, limits, printable};

use super::Reply;
use crate::Response;
use crate::loan::{Loan, Writes};

enum State {
    Waiting {
        deadline: Option<Instant>,
        waker: Option<Waker>,
        progress: Option<String>,
    },
    Settled(Result<Reply>),
    /// Nobody is waiting any more.
    Abandoned,
}

/// Who has a call's loan.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    Opened,
    /// The outbox, or the present connection.
    Posted,
    /// The failed connection of this number.
    Interrupted(u64),
}

struct Slot {
    state: State,
    stage: Stage,
    loan: Option<Arc<Loan>>,
    /// Those of a stream that have not been taken. Its window bounds them.
    parts: VecDeque<Response>,
}

pub(crate) enum Event {
    Progress(String),
    Part(Response),
    Settled(Result<Reply>),
}

/// A slot lives until its caller has left and the daemon has released it, in either order.
#[derive(Default)]
pub(crate) struct Calls {
    slots: BTreeMap<u64, Slot>,
    deadlines: BTreeSet<(Instant, u64)>,
    writes: Writes,
    on_loan: usize,
    abandoned: usize,
    /// Set by `close`, after which there is no further connection.
    pub closed: Option<Error>,
    /// Threads that wait have something to look at.
    pub has_news: bool,
    /// Threads that wait for another to read.
    pub sleepers: usize,
    /// Wakers are called outside the lock.
    pub to_wake: Vec<Waker>,
    /// When connecting has its next step to take.
    pub alarm: Option<Instant>,
    /// The deadline that the poller's timer is set to.
    pub timer: Option<Instant>,
    /// An event loop wanted to read while another thread did.
    pub poller_was_turned_away: bool,
}

impl Calls {
    /// Whether a call with this loan can be opened.
    pub fn admit(&self, loan: &Loan) -> Result<()> {
        if let Some(error) = &self.closed {
            return Err(error.clone());
        }
        match self.writes.writer_of(loan) {
            Some(writer) if self.is_settled(writer) => fail!(
                Overloaded,
                "a request that timed out, was cancelled or lost its connection may still write \
                 one of its tensors; try again, or use other memory"
            ),
            Some(_) => fail!(
                InvalidRequest,
                "one of its tensors is the output of a request in flight; wait for that first"
            ),
            None if self.on_loan >= limits::REQUESTS_IN_FLIGHT => {
                let limit = limits::REQUESTS_IN_FLIGHT;
                fail!(
                    Overloaded,
                    "{limit} requests are in flight, which is the limit; wait for one"
                )
            }
            None => Ok(()),
        }
    }

    /// Whether a request that its caller has given up on may still write the memory of `loan`.
    pub fn lingers_on(&self, loan: &Loan) -> bool {
        self.writes.writer_of(loan).is_some_and(|writer| self.is_settled(writer))
            && self.closed.is_none()
    }

    pub fn open(&mut self, id: u64, deadline: Option<Instant>, loan: Arc<Loan>, stage: Stage) {
        let state = State::Waiting { deadline, waker: None, progress: None };
        self.writes.add(id, &loan);
        self.slots.insert(id, Slot { state, stage, loan: Some(loan), parts: VecDeque::new() });
        if let Some(deadline) = deadline {
            self.deadlines.insert((deadline, id));
        }
        self.on_loan += 1;
    }

    /// Ends a call whose last reply lists no outputs, for its own caller. `None` if it had failed
    /// before that.
    pub fn finish(&mut self, id: u64, stats: Stats) -> Option<Response> {
        let Entry::Occupied(slot) = self.slots.entry(id) else { return None };
        let Slot { state: State::Waiting { deadline, .. }, loan: Some(loan), .. } = slot.get()
        else {
            self.release(id);
            return None;
        };
        if let Some(deadline) = *deadline {
            self.deadlines.remove(&(deadline, id));
        }
        self.writes.remove(loan);
        self.on_loan -= 1;
        let response = Response::bare(stats, loan);
        slot.remove();
        Some(response)
    }

    /// Gives whether the call is still to be sent, and releases it if not.
    pub fn post(&mut self, id: u64) -> bool {
        match self.slots.get_mut(&id) {
            Some(Slot { state: State::Waiting { .. }, stage, .. }) => *stage = Stage::Posted,
            _ => {
                self.release(id);
                return false;
            }
        }
        true
    }

    pub fn posted(&self) -> impl Iterator<Item = u64> {
        self.on_loan_at(Stage::Posted)
    }

    /// Fails a call whose connection has failed. Any memory that it lent stays lent.
    pub fn interrupt(&mut self, id: u64, connection: u64, error: &Error) {
        self.settle(id, Err(error.clone()));
        match self.slots.get_mut(&id) {
            Some(Slot { stage, loan: Some(loan), .. }) if !loan.extents.is_empty() => {
                *stage = Stage::Interrupted(connection)
            }
            _ => self.release(id),
        }
    }

    pub fn lent_to(&self, failed_connection: u64) -> impl Iterator<Item = u64> {
        self.on_loan_at(Stage::Interrupted(failed_connection))
    }

    fn on_loan_at(&self, stage: Stage) -> impl Iterator<Item = u64> {
        let slots = self.slots.iter();
        slots.filter(move |(_, slot)| slot.stage == stage && slot.loan.is_some()).map(|(&id, _)| id)
    }

    /// The error of a call that has failed, and is waiting for its caller.
    pub fn failure(&self, id: u64) -> Option<Error> {
        let State::Settled(Err(error)) = &self.slots.get(&id)?.state else { return None };
        Some(error.clone())
    }

    /// Whether reading the socket could free something that no caller will wait for.
    pub fn needs_tidying(&self) -> bool {
        self.abandoned > 0 || self.on_loan >= limits::REQUESTS_IN_FLIGHT
    }

    pub fn has_several(&self) -> bool {
        self.slots.len() > 1
    }

    pub fn loan(&self, id: u64) -> Option<&Loan> {
        self.slots.get(&id)?.loan.as_deref()
    }

    pub fn report_progress(&mut self, id: u64, text: &str) {
        if let Some(State::Waiting { progress, .. }) = self.state(id) {
            *progress = Some(printable(text));
        }
    }

    pub fn add_part(&mut self, id: u64, part: Response) {
        if let Some(Slot { state: State::Waiting { waker, .. }, parts, .. }) =
            self.slots.get_mut(&id)
        {
            parts.push_back(part);
            self.to_wake.extend(waker.take());
            self.has_news = true;
        }
    }

    /// Drops its parts and fails it. Gives whether its last reply was still to come.
    pub fn cancel(&mut self, id: u64) -> bool {
        let Some(Slot { state, parts, .. }) = self.slots.get_mut(&id) else { return false };
        let had_parts = !parts.is_empty();
        parts.clear();
        let cancelled = || Err(error!(Cancelled, "the request was cancelled"));
        match state {
            State::Waiting { .. } => {
                self.settle(id, cancelled());
                return true;
            }
            // Its reader would take what it has had for the whole stream.
            State::Settled(outcome @ Ok(_)) if had_parts => *outcome = cancelled(),
            _ => {}
        }
        false
    }

    /// Fails a call that has succeeded, if its caller has yet to hear of that. Gives whether it did.
    pub fn take_back_answer(&mut self, id: u64) -> bool {
        let Some(State::Settled(outcome @ Ok(_))) = self.state(id) else { return false };
        *outcome = Err(error!(Cancelled, "the request was cancelled"));
        true
    }

    /// Whether a part or the outcome is here.
    pub fn has_event(&self, id: u64) -> bool {
        self.is_settled(id) || self.slots.get(&id).is_some_and(|slot| !slot.parts.is_empty())
    }

    /// The first outcome stands.
    pub fn settle(&mut self, id: u64, outcome: Result<Reply>) {
        let Some(slot) = self.slots.get_mut(&id) else { return };
        let State::Waiting { deadline, waker, .. } = &mut slot.state else { return };
        if let Some(deadline) = *deadline {
            self.deadlines.remove(&(deadline, id));
        }
        self.to_wake.extend(waker.take());
        slot.state = State::Settled(outcome);
        self.has_news = true;
    }

    /// The daemon is done with the request's memory.
    pub fn release(&mut self, id: u64) {
        let Some(slot) = self.slots.get_mut(&id) else { return };
        if let Some(loan) = slot.loan.take() {
            self.writes.remove(&loan);
            self.on_loan -= 1;
        }
        if matches!(slot.state, State::Abandoned) {
            self.slots.remove(&id);
            self.abandoned -= 1;
        }
    }

    /// Fails every call. Loans stay, as the daemon may still be running their batch.
    pub fn close(&mut self, error: Error) {
        self.alarm = None;
        let error = self.closed.get_or_insert(error).clone();
        for id in self.slots.keys().copied().collect::<Vec<_>>() {
            self.settle(id, Err(error.clone()));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// Fails one call whose deadline has passed, and gives its id.
    pub fn expire_one(&mut self) -> Option<u64> {
        let &(_, id) = self.deadlines.first().filter(|(at, _)| *at <= Instant::now())?;
        self.settle(id, Err(error!(DeadlineExceeded, "no answer came within the timeout")));
        Some(id)
    }

    pub fn is_settled(&self, id: u64) -> bool {
        !self.slots.get(&id).is_some_and(|slot| matches!(slot.state, State::Waiting { .. }))
    }

    /// After `Event::Settled`, the caller has left.
    pub fn take_event(&mut self, id: u64, wake: Option<&Waker>) -> Option<Event> {
        if let Some(Slot { state, parts, .. }) = self.slots.get_mut(&id) {
            if let Some(part) = parts.pop_front() {
                return Some(Event::Part(part));
            }
            if let State::Waiting { progress, waker, .. } = state {
                *waker = wake.cloned();
                return progress.take().map(Event::Progress);
            }
        }
        let taken = || Err(error!(InvalidRequest, "this request's answer was taken already"));
        Some(Event::Settled(self.leave(id).unwrap_or_else(taken)))
    }

    pub fn leave(&mut self, id: u64) -> Option<Result<Reply>> {
        let slot = self.slots.get_mut(&id)?;
        let State::Settled(outcome) = std::mem::replace(&mut slot.state, State::Abandoned) else {
            return None;
        };
        if slot.loan.is_some() {
            self.abandoned += 1;
        } else {
            self.slots.remove(&id);
        }
        Some(outcome)
    }

    fn state(&mut self, id: u64) -> Option<&mut State> {
        self.slots.get_mut(&id).map(|slot| &mut slot.state)
    }
}
