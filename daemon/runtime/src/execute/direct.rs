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

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use pillion_scheduler::Urgency;

    use super::*;
    use crate::completions::Completions;
    use crate::request::tests::{Sink, urgency};

    fn open_after(reason: BatchReason, sink: &std::sync::Arc<Sink>) -> DirectCalls {
        let [left_other_shapes, is_contested, is_below_share] = [false; 3];
        let batch = Batch { reason, left_other_shapes, is_contested, is_below_share };
        let (direct, request) = (DirectCalls::default(), sink.request(0, 4, urgency(1)));
        let parts = [Part { request, rows: None }];
        assert!(!direct.learn(&Batch { is_contested: true, ..batch }, &parts));
        assert!(!direct.learn(&Batch { reason: BatchReason::Waited, ..batch }, &parts));
        assert!(direct.learn(&batch, &parts));
        Completions::scope(|done| parts.map(|part| part.request.finish(done)));
        direct.open();
        direct
    }

    fn is_taken(direct: &DirectCalls, request: Shared) -> bool {
        Completions::scope(|done| direct.offer(request).map(|it| it.finish(done))).is_none()
    }

    fn close(direct: &DirectCalls) -> Vec<u64> {
        let id = |it: Shared| (it.ticket.id, Completions::scope(|done| it.finish(done))).0;
        direct.close().map(id).collect()
    }

    #[test]
    fn only_a_repeat_that_leaves_nothing_to_decide_is_taken() {
        let (sink, usual) = (Sink::new().0, urgency(1));
        let direct = open_after(BatchReason::Idle, &sink);
        let mut suspect = usual;
        suspect.owner.is_suspect = true;
        let others = [
            urgency(2),
            suspect,
            Urgency { priority: 1, ..usual },
            Urgency { stream: Some(1), ..usual },
            Urgency { deadline: Some(Instant::now()), ..usual },
        ];
        assert!(!others.iter().any(|&other| is_taken(&direct, sink.request(1, 4, other))));
        assert!(!is_taken(&direct, sink.request(1, 5, usual)));
        assert!(is_taken(&direct, sink.request(2, 4, usual)));
        // These two could share a batch.
        assert!(!is_taken(&direct, sink.request(3, 4, usual)));
        assert_eq!(close(&direct), [2]);
        assert!(!is_taken(&direct, sink.request(4, 4, usual)));
    }

    #[test]
    fn a_bounded_number_wait_in_their_order() {
        let sink = Sink::new().0;
        let direct = open_after(BatchReason::Unbatched, &sink);
        (0..100).for_each(|id| _ = is_taken(&direct, sink.request(id, 4, urgency(1))));
        assert_eq!(close(&direct), Vec::from_iter(0..DIRECT_CALLS as u64));
    }
}
