//! Direct calls: requests that repeat a lone client's last one go past the scheduler, to a thread
//! that is spinning for them. Nothing about them is left to decide.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use pillion_protocol::BatchReason;
use pillion_scheduler::Batch;
use pillion_tensor::Layout;

use super::worker::Part;
use crate::request::{Request, Shared};

/// The most that wait. They can no longer be cancelled or passed.
pub const DIRECT_CALLS: usize = 16;
/// The time for which a thread is reserved counts against `run_timeout`, which must dwarf it.
const LEAST_RUN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct DirectCalls {
    /// Both spare a look under the lock.
    is_open: AtomicBool,
    has_waiting: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    connection: u64,
    priority: i32,
    inputs: Vec<Layout>,
    rows: Option<Range<usize>>,
    /// 1 if two requests could share a batch.
    room: usize,
    waiting: VecDeque<Shared>,
}

impl DirectCalls {
    pub fn new(run_timeout: Duration) -> Option<Self> {
        (run_timeout >= LEAST_RUN_TIMEOUT).then(Self::default)
    }

    /// Remembers a batch that is about to run. Gives whether its repeats could be direct calls.
    pub fn learn(&self, batch: &Batch, parts: &[Part]) -> bool {
        let room = match batch.reason {
            BatchReason::Idle => 1,
            BatchReason::Unbatched | BatchReason::Full => DIRECT_CALLS,
            _ => return false,
        };
        let [Part { request, rows }] = parts else { return false };
        let is_whole = rows.as_ref().is_none_or(|rows| Some(rows.len()) == request.rows());
        if batch.is_contested || !is_whole || !is_plain(request) {
            return false;
        }
        let state = &mut *self.state.lock();
        (state.connection, state.priority) = origin(request);
        (state.rows, state.room) = (rows.clone(), room);
        state.inputs.clear();
        state.inputs.extend(request.inputs.iter().map(|input| input.layout.clone()));
        true
    }

    /// Under the device's lock, as is [`DirectCalls::stop`]. [`DirectCalls::close`] must follow.
    pub fn open(&self) {
        self.is_open.store(true, Relaxed);
    }

    /// The scheduler has a request, which no later one may pass.
    pub fn stop(&self) {
        self.is_open.store(false, Relaxed);
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    pub fn has_waiting(&self) -> bool {
        self.has_waiting.load(Relaxed)
    }

    /// Gives the request back unless it is taken.
    pub fn offer(&self, request: Shared) -> Option<Shared> {
        if !self.is_open() || !is_plain(&request) {
            return Some(request);
        }
        let state = &mut *self.state.lock();
        let is_taken = self.is_open()
            && state.waiting.len() < state.room
            && origin(&request) == (state.connection, state.priority)
            && request.inputs.iter().map(|input| &input.layout).eq(&state.inputs);
        if !is_taken {
            return Some(request);
        }
        state.waiting.push_back(request);
        self.has_waiting.store(true, Relaxed);
        None
    }

    pub fn take(&self) -> Option<Part> {
        let state = &mut *self.has_waiting().then(|| self.state.lock())?;
        self.has_waiting.store(state.waiting.len() > 1, Relaxed);
        Some(Part { request: state.waiting.pop_front()?, rows: state.rows.clone() })
    }

    /// Gives those that have not run.
    pub fn close(&self) -> impl Iterator<Item = Shared> {
        // An offer that is under way finishes first, and every later one sees this.
        let state = self.state.lock();
        self.stop();
        drop(state);
        std::iter::from_fn(|| Some(self.take()?.request))
    }
}

fn origin(request: &Request) -> (u64, i32) {
    (request.urgency.owner.connection(), request.urgency.priority)
}

/// It has no deadline to watch, replaces nothing, needs no isolation, and is no pipeline's step.
fn is_plain(Request { urgency, ticket, .. }: &Request) -> bool {
    urgency.deadline.is_none()
        && urgency.stream.is_none()
        && !urgency.owner.is_suspect
        && ticket.sequence == 0
}
