//! A model's queue at one device, and the loop of each thread that serves it.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};

use pillion_protocol::{Error, error};

use super::batch::Executor;
use super::device::Device;
use super::geometry::count_rows;
use super::vigil::CoresTaken;
use super::{Desk, Label, Part};
use crate::engine;
use crate::gpus::Busy;
use crate::observe::{Counts, Meter};
use crate::request::Shared;
use crate::schedule::{Batch, Policy, QueueId, RunId, Step, Work};
use crate::supervise::Recorder;

/// A thread that goes from one brief batch to the next reads its sockets at least this often.
const GLANCE: Duration = Duration::from_millis(1);

pub struct Station {
    pub device: Arc<Device>,
    pub desk: Arc<Desk>,
    queue: QueueId,
    max_batch: usize,
    label: Arc<Label>,
    meter: Arc<Meter>,
}

struct Turn {
    run: RunId,
    batch: Batch,
    busy: Option<Busy>,
    started: Instant,
}

impl Station {
    pub fn new(
        device: Arc<Device>,
        desk: Arc<Desk>,
        policy: Policy,
        label: &Arc<Label>,
        has_engines: bool,
    ) -> Self {
        let mut state = device.state.lock();
        let queue = state.scheduler.add_queue(policy, has_engines);
        state.posts.insert(queue, (desk.clone(), label.clone()));
        drop(state);
        let meter = Meter::new(&label.name, device.name());
        Self { device, desk, queue, max_batch: policy.max_batch, label: label.clone(), meter }
    }

    /// Lower is better for a request that could run anywhere: the batches ahead of it, of any
    /// model, and then the queue.
    pub fn load(&self) -> (usize, isize) {
        let (queued, running) = (self.queued(), self.device.gpu.map_or(0, Busy::count));
        // At an idle GPU, the queue is a batch that waits for more rows.
        (
            running + queued / self.max_batch,
            if running == 0 { -(queued as isize) } else { queued as isize },
        )
    }

    /// It takes the place of a request that came at `since`.
    pub fn submit(&self, request: Shared, work: Work, since: Instant) {
        let urgency = request.urgency;
        request.count_in(&self.meter);
        let mut state = self.device.state.lock();
        let pushed = state.scheduler.push(self.queue, request, work, &urgency, since);
        urgency.deadline.into_iter().for_each(|deadline| state.set_alarm(deadline));
        drop(state);
        match pushed {
            Ok(()) => self.desk.watchlist.ring(),
            Err(request) => request.fail(error!(Unavailable, "the daemon is stopping")),
        }
    }

    /// Fails the queued request of a connection's stream, and gives its place.
    pub fn drop_stale(&self, connection: u64, stream: u64) -> Option<Instant> {
        let mut state = self.device.state.lock();
        let (request, since) = state.scheduler.withdraw_stream(self.queue, connection, stream)?;
        state.wake(Some(self.queue), Instant::now());
        drop(state);
        request.fail(error!(Cancelled, "a newer request of its stream took its place"));
        Some(since)
    }

    pub fn withdraw_all(&self) -> Vec<Shared> {
        self.device.state.lock().scheduler.withdraw_all(self.queue)
    }

    pub fn close(&self) {
        self.device.state.lock().scheduler.close(self.queue);
        self.desk.watchlist.ring();
    }

    /// When it last had work. `None` while it has some.
    pub fn idle_since(&self) -> Option<Instant> {
        let scheduler = &self.device.state.lock().scheduler;
        let is_idle = scheduler.queued(self.queue) == 0
            && scheduler.running().all(|(queue, _)| queue != self.queue);
        is_idle.then(|| self.meter.last_active())
    }

    pub fn counts(&self) -> Counts {
        Counts { queued: self.queued(), ..self.meter.counts() }
    }

    fn queued(&self) -> usize {
        self.device.state.lock().scheduler.queued(self.queue)
    }

    /// One row of `bytes` took `time` in the warm-up.
    pub fn learn(&self, bytes: usize, time: Duration) {
        self.device.state.lock().scheduler.learn(self.queue, bytes, time);
    }

    pub fn serve(&self, mut executor: Executor<'_>) {
        let recorder = Recorder::new(&self.label.name, self.label.fingerprint);
        let (mut absence, mut last_read) = (Duration::MAX, Instant::now());
        let mut parts = Vec::new();
        self.desk.arrive();
        while let Some(Turn { run, batch, busy, started }) = self.next_turn(&mut parts) {
            self.desk.leave(started, absence);
            let is_on_cores = self.device.gpu.is_none() && !Desk::is_brief(absence);
            let cores = is_on_cores.then(|| CoresTaken::new(engine::threads()));
            let outline = self.meter.outline(&batch, parts.len(), count_rows(&parts));
            recorder.begin(parts.iter().map(|part| part.request.sender()));
            let on_cpu = || {
                let mut state = self.device.state.lock();
                let now = Instant::now();
                state.scheduler.set_aside(run, now);
                state.wake(None, now);
            };
            let attempt = AssertUnwindSafe(|| executor.run(&mut parts, batch.reason, &on_cpu));
            if panic::catch_unwind(attempt).is_err() {
                tracing::error!("a batch was lost to a bug in pillion; please report it");
                executor.recover();
                parts.clear();
            }
            recorder.end();
            let ended = Instant::now();
            // Among several clients, a reply could bring a request before the scheduler expects it.
            if !batch.is_contested {
                executor.served.clear();
            }
            let mut state = self.device.state.lock();
            let charged = state.finish(run, ended, &mut executor.served);
            drop(state);
            self.meter.note_batch(outline, started..ended, charged);
            absence = ended - started;
            drop((busy, cores));
            self.desk.arrive();
            executor.served.clear();
            self.desk.vigil.poll(ended);
            if ended > last_read + GLANCE && Desk::is_brief(absence) {
                self.desk.watchlist.read_waiting();
                last_read = ended;
            }
        }
        self.desk.leave(Instant::now(), Duration::MAX);
    }

    /// Fills `parts`.
    fn next_turn(&self, parts: &mut Vec<Part>) -> Option<Turn> {
        let watchlist = &self.desk.watchlist;
        loop {
            let mut state = self.device.state.lock();
            let now = Instant::now();
            let step = state.scheduler.next(self.queue, now, parts);
            state.wake(Some(self.queue), now);
            match step {
                Step::Run(run, batch) => {
                    state.watch(run, parts);
                    state.set_alarm(now + self.label.run_timeout);
                    if state.scheduler.queued(self.queue) > 0 {
                        watchlist.ring();
                    }
                    return Some(Turn {
                        run,
                        batch,
                        busy: self.device.gpu.map(Busy::new),
                        started: now,
                    });
                }
                Step::Expired(requests) => {
                    drop(state);
                    requests.into_iter().for_each(|request| request.expire("in the queue"));
                }
                Step::Wait(until) => {
                    until.into_iter().for_each(|due| watchlist.ring_after(due - now));
                    self.desk.vigil.wait(watchlist, state, now);
                }
                Step::Stop => {
                    // Each thread that stops wakes the next.
                    watchlist.ring();
                    return None;
                }
            }
        }
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        let mut state = self.device.state.lock();
        let (left, post) =
            (state.scheduler.remove_queue(self.queue), state.posts.remove(&self.queue));
        drop(state);
        drop(post);
        let gone: Error = error!(NotFound, "model {:?} has been unloaded", self.label.name);
        left.iter().for_each(|request| request.fail(gone.clone()));
    }
}
