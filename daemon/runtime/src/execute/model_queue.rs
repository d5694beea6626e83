//! A model's queue at one device.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_engine::Context;
use pillion_protocol::{BatchReason, Error, Result, error};
use pillion_scheduler::{Batch, Policy, QueueId, RunId};

use super::device::{Device, State};
use super::direct::DirectCalls;
use super::executor::Executor;
use super::geometry::count_rows;
use super::instance::{FallbackEngines, Instance, Label};
use super::plan::Plan;
use super::poll_group::{BRIEF, PollGroup};
use super::worker::{Part, Worker, finish_all};
use crate::alarm;
use crate::completions::{Completions, InlineQueue, survive};
use crate::crash_record::Recorder;
use crate::gpu_load::Busy;
use crate::observe::{Counts, Meter, Outline};
use crate::request::{Request, Shared};

pub struct ModelQueue {
    pub device: Arc<Device>,
    pub poll_group: Arc<PollGroup>,
    pub id: QueueId,
    pub plan: Arc<Plan>,
    pub label: Arc<Label>,
    pub meter: Arc<Meter>,
    /// Each batch is padded to its whole bucket.
    fills_buckets: bool,
    /// Present if its one thread may take direct calls.
    pub direct: Option<DirectCalls>,
    /// Present if other threads may run its batches.
    pub inline: Mutex<Option<InlineExecutor>>,
    /// How many of its threads are to go. It changes under the device's lock.
    pub leaving: AtomicUsize,
    /// Present on the CPU, with the number of its threads.
    pub scaler: OnceLock<Weak<dyn Scaler>>,
    pub engines: AtomicUsize,
}

/// Gives a queue the engines that the scheduler has use for. No call blocks.
pub trait Scaler: Send + Sync {
    /// Asks the scheduler again by then.
    fn review_at(self: Arc<Self>, due: Instant);

    fn open_with(self: Arc<Self>, threads: usize);
}

/// What a queue's batches run on.
#[derive(Clone, Copy)]
pub struct Capacity {
    /// So many can compute side by side. With 0, the queue only holds its requests.
    pub concurrency: usize,
    /// Each is padded to its whole bucket.
    pub fills_buckets: bool,
    pub tunes_threads: bool,
}

/// A batch that the scheduler counts as running.
pub struct Running {
    pub run: RunId,
    pub batch: Batch,
    outline: Outline,
    busy: Option<Busy>,
    pub started: Instant,
}

/// What a thread that is not the queue's own needs to run a batch.
pub struct InlineExecutor {
    executor: Executor,
    parts: Vec<Part>,
    /// Made at the first run.
    recorder: Option<Recorder>,
}

// SAFETY: only its engine can be tied to a thread, and it is made with none that is.
unsafe impl Send for InlineExecutor {}

impl InlineExecutor {
    pub fn new(instance: &Instance, plan: &Arc<Plan>) -> Result<Self> {
        assert!(instance.model.has_movable_contexts());
        let executor = Executor::of(instance, plan, &FallbackEngines::default(), None)?;
        Ok(Self { executor, parts: Vec::new(), recorder: None })
    }

    pub fn of(context: Box<dyn Context + Send>, plan: &Arc<Plan>) -> Self {
        Self { executor: Executor::new(context, plan), parts: Vec::new(), recorder: None }
    }

    /// Runs a batch of `queue`, if one is ready that should take at most `limit`.
    /// [`ModelQueue::end`] must follow.
    pub fn run(
        &mut self,
        queue: &ModelQueue,
        limit: Duration,
        done: &mut Completions,
    ) -> Option<Running> {
        let Self { executor, parts, recorder } = self;
        let mut state = queue.device.state.lock();
        let now = Instant::now();
        let (run, batch) = state.scheduler.next_if_brief(queue.id, limit, now, parts)?;
        state.wake(Some(queue.id), now);
        let running = queue.begin(&mut state, run, batch, parts, now);
        state.callers.attach(run, executor.interrupts());
        drop(state);
        executor.set_threads(batch.threads);
        *recorder = recorder.take().or_else(|| queue.recorder());
        queue.run((run, batch.reason), executor, parts, recorder.as_ref(), done);
        Some(running)
    }
}

impl ModelQueue {
    pub fn new(
        device: Arc<Device>,
        poll_group: Arc<PollGroup>,
        (plan, label): (&Arc<Plan>, &Arc<Label>),
        meter: Arc<Meter>,
        Capacity { concurrency, fills_buckets, tunes_threads }: Capacity,
    ) -> Arc<Self> {
        let policy = Policy {
            max_batch: plan.max_batch.unwrap_or(1),
            max_wait: label.max_wait,
            latency_target: label.latency_target,
            concurrency: concurrency.max(1),
            is_elastic: label.is_elastic && concurrency > 0,
            threads: if device.gpu.is_some() { 1 } else { label.threads },
            tunes_threads,
            split: plan.split,
        };
        let mut state = device.state.lock();
        let id = state.scheduler.add_queue(policy, concurrency > 0);
        state.queues.insert(id, (poll_group.clone(), label.clone()));
        drop(state);
        let direct =
            (concurrency == 1).then(|| DirectCalls::new(label, policy.max_batch)).flatten();
        let (plan, label, (inline, leaving, scaler, engines)) =
            (plan.clone(), label.clone(), Default::default());
        Arc::new(Self {
            device,
            poll_group,
            id,
            plan,
            label,
            meter,
            fills_buckets,
            direct,
            inline,
            leaving,
            scaler,
            engines,
        })
    }

    /// Lower is better for a request that could run anywhere: the batches ahead of it, of any
    /// model, and then the queue.
    pub fn load(&self) -> (usize, isize) {
        let (queued, running) = (self.queued(), self.device.gpu.map_or(0, Busy::count));
        // At an idle GPU, the queue is a batch that waits for more rows.
        (
            running + queued / self.plan.max_batch.unwrap_or(1),
            if running == 0 { -(queued as isize) } else { queued as isize },
        )
    }

    /// It takes the place of a request that came at `since`, if that is given.
    pub fn submit(
        self: &Arc<Self>,
        request: Shared,
        since: Option<Instant>,
        done: &mut Completions,
    ) {
        let left = match &self.direct {
            Some(direct) => direct.offer(request),
            None => Some(request),
        };
        if left.is_some_and(|request| self.push(request, since, done)) {
            done.wake(self);
        }
    }

    /// Gives whether the scheduler accepted it, and then a thread must be woken for it.
    pub fn push(&self, request: Shared, since: Option<Instant>, done: &mut Completions) -> bool {
        let (urgency, work) = (request.urgency, self.plan.work(&request, self.fills_buckets));
        let since = since.unwrap_or(urgency.arrived);
        let mut state = self.device.state.lock();
        let pushed = state.scheduler.push(self.id, request, work, &urgency, since);
        urgency.deadline.into_iter().for_each(|deadline| state.set_alarm(deadline));
        self.direct.iter().for_each(DirectCalls::stop);
        self.watch_for_backlog(&state);
        drop(state);
        pushed.map_err(|(request, refusal)| request.reject(refusal.into(), done)).is_ok()
    }

    /// Queues the direct calls that have not run. Its own thread must then look for work.
    pub fn end_direct_calls(&self, direct: &DirectCalls, State { scheduler, .. }: &mut State) {
        for request in direct.close() {
            let (urgency, work) = (request.urgency, self.plan.work(&request, self.fills_buckets));
            scheduler.push_accepted(self.id, request, work, &urgency, urgency.arrived);
        }
    }

    /// Fails the queued request of the same stream as `newer`, and gives its place.
    pub fn drop_stale(&self, newer: &Request, done: &mut Completions) -> Option<Instant> {
        let (stream, connection) = (newer.urgency.stream?, newer.urgency.owner.connection());
        let is_older = |other: &Shared| other.ticket.sequence <= newer.ticket.sequence;
        let mut state = self.device.state.lock();
        let (request, since) =
            state.scheduler.withdraw_stream(self.id, connection, stream, is_older)?;
        state.wake(Some(self.id), Instant::now());
        drop(state);
        request.reject(error!(Cancelled, "a newer request of its stream took its place"), done);
        Some(since)
    }

    pub fn withdraw_all(&self) -> Vec<Shared> {
        self.device.state.lock().scheduler.withdraw_all(self.id)
    }

    pub fn close(&self) {
        self.device.state.lock().scheduler.close(self.id);
        self.poll_group.poller.wake();
    }

    /// Whichever thread is next free goes.
    pub fn remove_thread(&self) {
        let state = self.device.state.lock();
        self.leaving.fetch_add(1, Relaxed);
        drop(state);
        self.poll_group.poller.wake();
    }

    pub fn set_concurrency(&self, batches: usize) {
        self.device.state.lock().scheduler.set_concurrency(self.id, batches);
    }

    /// When it last had work. `None` while it has some.
    pub fn idle_since(&self) -> Option<Instant> {
        let scheduler = &self.device.state.lock().scheduler;
        let is_idle = scheduler.queued(self.id) == 0
            && scheduler.running().all(|(_, run)| run.queue != self.id);
        is_idle.then(|| self.meter.last_active())
    }

    pub fn counts(&self) -> Counts {
        Counts { queued: self.queued(), ..self.meter.counts() }
    }

    pub fn queued(&self) -> usize {
        self.device.state.lock().scheduler.queued(self.id)
    }

    /// One row of `bytes` took `time` in the warm-up.
    pub fn learn(&self, bytes: usize, time: Duration) {
        self.device.state.lock().scheduler.learn(self.id, bytes, time);
    }

    pub fn recorder(&self) -> Option<Recorder> {
        let Label { name, fingerprint, run_timeout, .. } = &*self.label;
        run_timeout.map(|_| Recorder::new(name, *fingerprint))
    }

    /// For any run that the scheduler counts from `started`.
    pub fn watch_for_hang(&self, state: &mut State, started: Instant) {
        self.label.run_timeout.into_iter().for_each(|limit| state.set_alarm(started + limit));
    }

    fn watch_for_backlog(&self, state: &State) {
        let due = state.scheduler.needs_engine_at(self.id, self.engines.load(Relaxed));
        if let Some((due, scaler)) = due.and_then(|due| Some((due, self.scaler()?))) {
            scaler.review_at(due);
        }
    }

    fn scaler(&self) -> Option<Arc<dyn Scaler>> {
        self.scaler.get()?.upgrade()
    }

    /// Stops its runs that began before `time`, and gives whether there were any.
    pub fn stop_runs(&self, time: Instant, reason: &Error) -> bool {
        let State { scheduler, callers, .. } = &mut *self.device.state.lock();
        let own = scheduler.running().filter(|(_, run)| run.queue == self.id && run.started < time);
        own.map(|(run, _)| callers.stop(run, reason)).count() > 0
    }

    /// For a batch that the scheduler has just started.
    pub fn begin(
        &self,
        state: &mut State,
        run: RunId,
        batch: Batch,
        parts: &[Part],
        now: Instant,
    ) -> Running {
        state.watch(run, parts);
        self.watch_for_hang(state, now);
        if self.device.gpu.is_none() && state.scheduler.queued(self.id) > 0 {
            self.watch_for_backlog(state);
            self.wake();
        }
        let outline = self.meter.outline(&batch, parts.len(), count_rows(parts));
        Running { run, batch, outline, busy: self.device.gpu.map(Busy::new), started: now }
    }

    /// Takes all of `parts`.
    pub fn run(
        &self,
        (run, reason): (RunId, BatchReason),
        worker: &mut impl Worker,
        parts: &mut Vec<Part>,
        recorder: Option<&Recorder>,
        done: &mut Completions,
    ) {
        let on_cpu = || {
            let mut state = self.device.state.lock();
            let now = Instant::now();
            state.scheduler.set_aside(run, now);
            state.wake(None, now);
        };
        recorder.inspect(|it| it.begin(parts.iter().map(|part| part.request.sender())));
        if survive(|| worker.run(parts, reason, &on_cpu, done)).is_none() {
            worker.recover();
            finish_all(parts, done);
        }
        recorder.inspect(|it| it.end());
        if worker.take_failure() {
            self.device.state.lock().scheduler.note_failure(run);
        }
    }

    /// Gives the time. `done` may be left with completions to deliver.
    pub fn end(
        &self,
        Running { run, batch, outline, busy, started }: Running,
        done: &mut Completions,
    ) -> Instant {
        let ended = Instant::now();
        // Among several clients, a reply could bring a request before the scheduler expects it.
        if !batch.is_contested {
            done.deliver_without_waking();
        }
        let mut state = self.device.state.lock();
        let charged = state.finish(run, ended, done);
        let threads = state.scheduler.take_threads_to_open(self.id);
        drop(state);
        threads.into_iter().for_each(|threads| _ = self.scaler().map(|it| it.open_with(threads)));
        self.meter.note_batch(outline, started..ended, charged);
        drop(busy);
        ended
    }
}

impl InlineQueue for ModelQueue {
    fn run_inline(&self, _: Option<&dyn InlineQueue>, done: &mut Completions) -> bool {
        let running = self.inline.try_lock().and_then(|mut it| it.as_mut()?.run(self, BRIEF, done));
        let Some(running) = running else { return false };
        self.end(running, done);
        done.deliver_without_waking();
        true
    }

    fn wake(&self) {
        self.poll_group.poller.wake();
    }

    fn wake_neighbours(&self) {
        self.device.state.lock().wake(None, Instant::now());
    }
}

impl Drop for ModelQueue {
    fn drop(&mut self) {
        let mut state = self.device.state.lock();
        let (left, entry) = (state.scheduler.remove_queue(self.id), state.queues.remove(&self.id));
        drop((state, entry));
        let gone = || error!(NotFound, "model {:?} has been unloaded", self.label.name);
        alarm::deliver_elsewhere(|done| left.into_iter().for_each(|it| it.reject(gone(), done)));
    }
}
