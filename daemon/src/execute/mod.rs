//! Runs one model: its queue, and a thread for each engine instance.

mod batch;
mod desk;
mod padding;
mod plan;
mod timer;
mod watchlist;

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_protocol::{Result, error};
use serde::{Deserialize, Serialize};

use self::batch::Executor;
pub use self::desk::Desk;
pub use self::padding::Padding;
pub use self::plan::Plan;
pub use self::watchlist::{Feed, Watchlist};
use crate::engine::Opened;
use crate::request::{Request, Ticket};
use crate::schedule::{Batch, Policy, Queue, Step};

/// Dropping it answers every request that it has accepted, and waits for that.
pub struct Runner {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    plan: Plan,
    state: Mutex<State>,
    desk: Arc<Desk>,
}

/// Requests are never dropped under this lock, since dropping one sends its reply.
struct State {
    queue: Queue<Arc<Request>>,
    activity: Activity,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    pub queued: usize,
    pub requests: u64,
    pub batches: u64,
    pub rows: u64,
    pub largest_batch: usize,
}

impl Runner {
    pub fn start(
        model: &Arc<dyn Opened>,
        plan: Plan,
        max_wait: Duration,
        instances: usize,
        reader: &Arc<Watchlist>,
    ) -> Result<Self> {
        let queue = Queue::new(Policy { max_batch: plan.max_batch.unwrap_or(1), max_wait });
        let state = Mutex::new(State { queue, activity: Activity::default() });
        let failed = |cause| error!(Overloaded, "cannot start an engine thread: {cause}");
        let desk = Desk::new(reader).map_err(failed)?;
        let shared = Arc::new(Shared { plan, state, desk });
        let mut runner = Self { shared, threads: Vec::new() };
        for _ in 0..instances {
            let (shared, model) = (runner.shared.clone(), model.clone());
            let (ready, is_ready) = mpsc::channel();
            let thread = thread::Builder::new().name("engine".into()).spawn(move || {
                match model.instance() {
                    Ok(engine) => {
                        let _ = ready.send(Ok(()));
                        shared.serve(Executor::new(engine, &shared.plan));
                    }
                    Err(error) => _ = ready.send(Err(error)),
                }
            });
            runner.threads.push(thread.map_err(failed)?);
            is_ready.recv().map_err(|_| error!(ModelError, "the engine failed to start"))??;
        }
        Ok(runner)
    }

    pub fn plan(&self) -> &Plan {
        &self.shared.plan
    }

    pub fn desk(&self) -> &Arc<Desk> {
        &self.shared.desk
    }

    pub fn submit(&self, request: Arc<Request>) {
        let (work, urgency) = (self.shared.plan.work(&request), request.urgency);
        let mut state = self.shared.state.lock();
        let pushed = state.queue.push(request, work, urgency);
        state.activity.requests += 1;
        drop(state);
        match pushed {
            Ok(()) => self.shared.desk.watchlist.ring(),
            Err(request) => request.fail(error!(Unavailable, "the daemon is stopping")),
        }
    }

    /// Fails the matching requests that are still queued. One that is running is left to finish.
    pub fn cancel(&self, matches: impl Fn(&Ticket) -> bool) {
        let withdrawn = self.shared.state.lock().queue.withdraw(|request| matches(&request.ticket));
        for request in withdrawn {
            request.fail(error!(Cancelled, "the request was cancelled"));
        }
    }

    /// Takes no more requests, and runs those that it has without waiting for fuller batches.
    pub fn close(&self) {
        self.shared.state.lock().queue.close();
        self.shared.desk.watchlist.ring();
    }

    pub fn activity(&self) -> Activity {
        let state = self.shared.state.lock();
        Activity { queued: state.queue.len(), ..state.activity }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.close();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn serve(&self, mut executor: Executor<'_>) {
        let mut absence = Duration::MAX;
        self.desk.arrive();
        while let Some((batch, taken)) = self.next_batch() {
            self.desk.leave(taken, absence);
            // Unwinding drops the batch's requests, which answers them.
            let last =
                panic::catch_unwind(AssertUnwindSafe(|| executor.run(batch))).inspect_err(|_| {
                    tracing::error!("a batch was lost to a bug in pillion; please report it")
                });
            absence = taken.elapsed();
            // The last reply can bring the next request before this thread runs again.
            self.desk.arrive();
            drop(last);
        }
        self.desk.leave(Instant::now(), Duration::MAX);
    }

    fn next_batch(&self) -> Option<(Batch<Arc<Request>>, Instant)> {
        loop {
            let mut state = self.state.lock();
            let now = Instant::now();
            match state.queue.next(now) {
                Step::Run(batch) => {
                    let rows = batch::size(&batch.parts);
                    let activity = &mut state.activity;
                    activity.batches += 1;
                    activity.rows += rows as u64;
                    activity.largest_batch = activity.largest_batch.max(rows);
                    if state.queue.len() > 0 {
                        self.desk.watchlist.ring();
                    }
                    return Some((batch, now));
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
