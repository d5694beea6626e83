//! Direct calls: requests that repeat a lone client's last one go past the scheduler, to a thread
//! that is spinning for them. Nothing about them is left to decide.
//!
//! Any other request to the model ends this. The same code checks, counts and runs them as all others,
//! so nothing has to be invalidated when rights or models change.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use pillion_protocol::BatchReason;
use pillion_tensor::Layout;

use super::instance::Label;
use super::plan::have_equal_values;
use super::worker::Part;
use crate::request::{Request, RequestKey, Shared};

/// The most that wait. They can no longer be cancelled or passed.
pub const DIRECT_CALLS: usize = 16;
/// In bytes.
const SMALL_INPUT: usize = 1 << 10;
/// The time for which a thread is reserved counts against `run_timeout`, which must dwarf it.
const LEAST_RUN_TIMEOUT: Duration = Duration::from_secs(1);

pub struct DirectCalls {
    max_batch: usize,
    /// Both spare a look under the lock.
    is_open: AtomicBool,
    has_waiting: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    connection: u64,
    priority: i32,
    key: RequestKey,
    inputs: Vec<Layout>,
    rows: Option<Range<usize>>,
    /// How many may wait.
    room: usize,
    waiting: VecDeque<Shared>,
}

impl DirectCalls {
    /// `None` for a model whose settings give the scheduler a say in every batch.
    pub fn new(label: &Label, max_batch: usize) -> Option<Self> {
        let is_fit = label.run_timeout? >= LEAST_RUN_TIMEOUT
            && label.max_wait.is_none_or(|wait| wait.is_zero())
            && label.latency_target.is_none();
        let (is_open, has_waiting, state) = Default::default();
        is_fit.then_some(Self { max_batch, is_open, has_waiting, state })
    }

    /// Remembers a request that is about to run. Gives whether its repeats could be direct calls.
    pub fn learn(&self, Part { request, rows }: &Part) -> bool {
        let is_whole =
            rows.as_ref().is_none_or(|it| !it.is_empty() && Some(it.len()) == request.rows());
        if !is_whole || !is_plain(request) {
            return false;
        }
        let state = &mut *self.state.lock();
        (state.connection, state.priority) = origin(request);
        // Whether larger rows gain from sharing a batch is for the scheduler to find out.
        let is_small = request.inputs.iter().all(|input| input.data.len() <= SMALL_INPUT);
        state.room = if rows.is_none() || is_small { DIRECT_CALLS } else { 1 };
        (state.rows, state.key) = (rows.clone(), request.key().of_its_sink());
        state.inputs.clear();
        state.inputs.extend(request.inputs.iter().map(|input| input.layout.clone()));
        true
    }

    /// Under the device's lock, as is [`DirectCalls::stop`]. [`DirectCalls::close`] must follow.
    /// Gives the connection whose calls it takes, and their key.
    pub fn open(&self) -> (u64, RequestKey) {
        self.is_open.store(true, Relaxed);
        let state = self.state.lock();
        (state.connection, state.key)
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
            && state.key.covers(request.key())
            && request.inputs.iter().map(|input| &input.layout).eq(&state.inputs);
        if !is_taken {
            return Some(request);
        }
        state.waiting.push_back(request);
        self.has_waiting.store(true, Relaxed);
        None
    }

    /// Puts as many as one batch takes in `parts`, if any are waiting.
    pub fn take(&self, parts: &mut Vec<Part>) -> Option<BatchReason> {
        let State { rows, waiting, .. } = &mut *self.has_waiting().then(|| self.state.lock())?;
        let fitting = rows.as_ref().map_or(1, |rows| (self.max_batch / rows.len()).max(1));
        let others = waiting.iter().take(fitting).skip(1);
        let count = 1 + others.take_while(|other| have_equal_values(&waiting[0], other)).count();
        let taken = waiting.drain(..count.min(waiting.len()));
        parts.extend(taken.map(|request| Part { request, rows: rows.clone() }));
        self.has_waiting.store(!waiting.is_empty(), Relaxed);
        Some(match rows {
            None => BatchReason::Unbatched,
            Some(rows) if (parts.len() + waiting.len()) * rows.len() >= self.max_batch => {
                BatchReason::Full
            }
            Some(_) => BatchReason::Idle,
        })
    }

    /// Gives those that have not run.
    pub fn close(&self) -> impl Iterator<Item = Shared> {
        // An offer that is under way finishes first, and every later one sees this.
        let state = self.state.lock();
        self.stop();
        self.has_waiting.store(false, Relaxed);
        drop(state);
        std::iter::from_fn(|| self.state.lock().waiting.pop_front())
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
    use crate::execute::worker::finish_all;
    use crate::request::tests::{Sink, urgency};

    /// After a request of so many rows, each of one byte.
    fn open_after(rows: usize, sink: &std::sync::Arc<Sink>) -> DirectCalls {
        let (is_open, has_waiting, state) = Default::default();
        let direct = DirectCalls { max_batch: 3 * rows, is_open, has_waiting, state };
        let piece = Part { request: sink.request(0, rows, urgency(1)), rows: Some(1..rows) };
        assert!(!direct.learn(&piece));
        let whole = Part { rows: Some(0..rows), ..piece };
        assert!(direct.learn(&whole));
        Completions::scope(|done| whole.request.finish(done));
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
        let direct = open_after(4, &sink);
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
        assert_eq!(close(&direct), [2]);
        assert!(!is_taken(&direct, sink.request(4, 4, usual)));
    }

    #[test]
    fn a_bounded_number_wait_in_their_order_and_small_ones_share_batches() {
        let sink = Sink::new().0;
        let (small, large, mut parts) = (open_after(4, &sink), open_after(2000, &sink), Vec::new());
        for id in 0..100 {
            is_taken(&small, sink.request(id, 4, urgency(1)));
            is_taken(&large, sink.request(id, 2000, urgency(1)));
        }
        for (direct, reason, requests) in
            [(&small, BatchReason::Full, 3), (&large, BatchReason::Idle, 1)]
        {
            assert_eq!((direct.take(&mut parts), parts.len()), (Some(reason), requests));
            Completions::scope(|done| finish_all(&mut parts, done));
        }
        assert_eq!(close(&small), Vec::from_iter(3..DIRECT_CALLS as u64));
        assert_eq!(large.take(&mut parts), None);
    }
}
