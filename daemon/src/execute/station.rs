//! A model's queue at one GPU, or on the CPU, and the loop of each thread that serves it.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_memory::device::Gpu;
use pillion_protocol::error;

use super::batch::Executor;
use super::geometry::count_rows;
use super::{Activity, Desk};
use crate::gpus::Busy;
use crate::request::{Request, Ticket};
use crate::schedule::{Batch, Policy, Queue, Step, Work};

pub struct Station {
    pub gpu: Option<Gpu>,
    pub desk: Arc<Desk>,
    max_batch: usize,
    state: Mutex<State>,
}

/// Requests are never dropped under this lock, since dropping one sends its reply.
struct State {
    queue: Queue<Arc<Request>>,
    activity: Activity,
}

impl Station {
    pub fn new(gpu: Option<Gpu>, policy: Policy, desk: Arc<Desk>) -> Self {
        let state = Mutex::new(State { queue: Queue::new(policy), activity: Activity::default() });
        Self { gpu, desk, max_batch: policy.max_batch, state }
    }

    /// Lower is better for a request that could run anywhere: the batches ahead of it, of any
    /// model, and then the queue.
    pub fn load(&self) -> (usize, isize) {
        let (queued, running) = (self.state.lock().queue.len(), self.gpu.map_or(0, Busy::count));
        // At an idle GPU, the queue is a batch that waits for more rows.
        (
            running + queued / self.max_batch,
            if running == 0 { -(queued as isize) } else { queued as isize },
        )
    }

    pub fn submit(&self, request: Arc<Request>, work: Work) {
        let urgency = request.urgency;
        let mut state = self.state.lock();
        let pushed = state.queue.push(request, work, urgency);
        state.activity.requests += 1;
        drop(state);
        match pushed {
            Ok(()) => self.desk.watchlist.ring(),
            Err(request) => request.fail(error!(Unavailable, "the daemon is stopping")),
        }
    }

    pub fn cancel(&self, matches: impl Fn(&Ticket) -> bool) {
        let withdrawn = self.state.lock().queue.withdraw(|request| matches(&request.ticket));
        for request in withdrawn {
            request.fail(error!(Cancelled, "the request was cancelled"));
        }
    }

    pub fn close(&self) {
        self.state.lock().queue.close();
        self.desk.watchlist.ring();
    }

    pub fn activity(&self) -> Activity {
        let state = self.state.lock();
        Activity { queued: state.queue.len(), ..state.activity }
    }

    pub fn serve(&self, mut executor: Executor<'_>) {
        let mut absence = Duration::MAX;
        self.desk.arrive();
        while let Some((batch, busy, taken)) = self.next_batch() {
            self.desk.leave(taken, absence);
            // Unwinding drops the batch's requests, which answers them.
            let last =
                panic::catch_unwind(AssertUnwindSafe(|| executor.run(batch))).inspect_err(|_| {
                    tracing::error!("a batch was lost to a bug in pillion; please report it")
                });
            absence = taken.elapsed();
            // The last reply can bring the next request before this thread runs again.
            drop(busy);
            self.desk.arrive();
            drop(last);
        }
        self.desk.leave(Instant::now(), Duration::MAX);
    }

    fn next_batch(&self) -> Option<(Batch<Arc<Request>>, Option<Busy>, Instant)> {
        loop {
            let mut state = self.state.lock();
            let now = Instant::now();
            match state.queue.next(now) {
                Step::Run(batch) => {
                    let rows = count_rows(&batch.parts);
                    let activity = &mut state.activity;
                    activity.batches += 1;
                    activity.rows += rows as u64;
                    activity.largest_batch = activity.largest_batch.max(rows);
                    if state.queue.len() > 0 {
                        self.desk.watchlist.ring();
                    }
                    return Some((batch, self.gpu.map(Busy::new), now));
                }
                Step::Expired(requests) => {
                    drop(state);
                    for request in requests {
                        request.fail(error!(DeadlineExceeded, "the timeout passed in the queue"));
                    }
                }
                Step::WaitUntil(due) => {
                    self.desk.watchlist.ring_after(due - now);
                    self.desk.watchlist.sleep(state);
                }
                Step::Idle => self.desk.watchlist.sleep(state),
                Step::Stop => {
                    // Each thread that stops wakes the next.
                    self.desk.watchlist.ring();
                    return None;
                }
            }
        }
    }
}
