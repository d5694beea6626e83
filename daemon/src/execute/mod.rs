//! Runs one model: its queue, and a thread for each engine instance.

mod batch;
mod padding;
mod plan;

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use pillion_protocol::{Result, error};
use serde::{Deserialize, Serialize};

use self::batch::Executor;
pub use self::padding::Padding;
pub use self::plan::Plan;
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
    work: Condvar,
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
    ) -> Result<Self> {
        let queue = Queue::new(Policy { max_batch: plan.max_batch.unwrap_or(1), max_wait });
        let state = Mutex::new(State { queue, activity: Activity::default() });
        let shared = Arc::new(Shared { plan, state, work: Condvar::new() });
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
            runner.threads.push(
                thread.map_err(|cause| error!(Overloaded, "cannot start a thread: {cause}"))?,
            );
            is_ready.recv().map_err(|_| error!(ModelError, "the engine failed to start"))??;
        }
        Ok(runner)
    }

    pub fn plan(&self) -> &Plan {
        &self.shared.plan
    }

    pub fn submit(&self, request: Request) {
        let (work, urgency) = (self.shared.plan.work(&request), request.urgency);
        let request = Arc::new(request);
        let mut state = self.shared.state.lock();
        let pushed = state.queue.push(request, work, urgency);
        state.activity.requests += 1;
        drop(state);
        match pushed {
            Ok(()) => _ = self.shared.work.notify_one(),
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
        self.shared.work.notify_all();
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
        while let Some(batch) = self.next_batch() {
            // Unwinding drops the batch's requests, which answers them.
            if panic::catch_unwind(AssertUnwindSafe(|| executor.run(batch))).is_err() {
                tracing::error!("a batch was lost to a bug in pillion; please report it");
            }
        }
    }

    fn next_batch(&self) -> Option<Batch<Arc<Request>>> {
        let mut state = self.state.lock();
        loop {
            match state.queue.next(Instant::now()) {
                Step::Run(batch) => {
                    let rows = batch::size(&batch.parts);
                    let activity = &mut state.activity;
                    activity.batches += 1;
                    activity.rows += rows as u64;
                    activity.largest_batch = activity.largest_batch.max(rows);
                    if state.queue.len() > 0 {
                        self.work.notify_one();
                    }
                    return Some(batch);
                }
                Step::Expired(requests) => MutexGuard::unlocked(&mut state, || {
                    for request in requests {
                        request.fail(error!(DeadlineExceeded, "the timeout passed in the queue"));
                    }
                }),
                Step::WaitUntil(due) => _ = self.work.wait_until(&mut state, due),
                Step::Idle => self.work.wait(&mut state),
                Step::Stop => return None,
            }
        }
    }
}
