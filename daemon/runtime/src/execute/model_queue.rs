//! A model's queue at one device, and the loop of each thread that serves it.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_protocol::{BatchReason, Error, error};
use pillion_scheduler::{Batch, Policy, QueueId, RunId, Step, Work};

use super::device::{Device, State};
use super::geometry::count_rows;
use super::inline::{self, InlineExecutor};
use super::poll_group::BRIEF;
use super::ring_poller::CoresTaken;
use super::{Label, Part, PollGroup, Worker};
use crate::crash_record::Recorder;
use crate::gpu_load::Busy;
use crate::observe::{Counts, Meter, Outline};
use crate::request::{Request, Shared};

/// A thread that goes from one brief batch to the next reads its sockets at least this often.
const GLANCE: Duration = Duration::from_millis(1);
/// The most batches of other models that a thread runs between two of its own.
const VISITS: usize = 32;

pub struct ModelQueue {
    pub device: Arc<Device>,
    pub desk: Arc<PollGroup>,
    pub queue: QueueId,
    max_batch: usize,
    label: Arc<Label>,
    pub meter: Arc<Meter>,
    /// Present if other models' threads may run its batches.
    pub guest: Mutex<Option<InlineExecutor>>,
    /// How many of its threads are to go. It changes under the device's lock.
    dismissed: AtomicUsize,
}

pub struct Turn {
    pub run: RunId,
    pub batch: Batch,
    outline: Outline,
    busy: Option<Busy>,
    started: Instant,
}

impl ModelQueue {
    pub fn new(
        device: Arc<Device>,
        desk: Arc<PollGroup>,
        policy: Policy,
        label: &Arc<Label>,
        meter: Arc<Meter>,
        has_engines: bool,
    ) -> Arc<Self> {
        let mut state = device.state.lock();
        let queue = state.scheduler.add_queue(policy, has_engines);
        state.posts.insert(queue, (desk.clone(), label.clone()));
        drop(state);
        let (max_batch, label, (guest, dismissed)) =
            (policy.max_batch, label.clone(), Default::default());
        Arc::new(Self { device, desk, queue, max_batch, label, meter, guest, dismissed })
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
    pub fn submit(self: &Arc<Self>, request: Shared, work: Work, since: Instant) {
        let urgency = request.urgency;
        let mut state = self.device.state.lock();
        let pushed = state.scheduler.push(self.queue, request, work, &urgency, since);
        urgency.deadline.into_iter().for_each(|deadline| state.set_alarm(deadline));
        drop(state);
        match pushed {
            Ok(()) if inline::take_errand(self) => {}
            Ok(()) => self.desk.poller.wake(),
            Err((request, refusal)) => request.fail(refusal.into()),
        }
    }

    /// Fails the queued request of the same stream as `newer`, and gives its place.
    pub fn drop_stale(&self, newer: &Request) -> Option<Instant> {
        let (stream, connection) = (newer.urgency.stream?, newer.urgency.owner.connection());
        let is_older = |other: &Shared| other.ticket.sequence <= newer.ticket.sequence;
        let mut state = self.device.state.lock();
        let (request, since) =
            state.scheduler.withdraw_stream(self.queue, connection, stream, is_older)?;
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
        self.desk.poller.wake();
    }

    pub fn dismiss(&self) {
        let state = self.device.state.lock();
        self.dismissed.fetch_add(1, Relaxed);
        drop(state);
        self.desk.poller.wake();
    }

    pub fn set_abreast(&self, batches: usize) {
        self.device.state.lock().scheduler.set_abreast(self.queue, batches);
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

    pub fn queued(&self) -> usize {
        self.device.state.lock().scheduler.queued(self.queue)
    }

    /// One row of `bytes` took `time` in the warm-up.
    pub fn learn(&self, bytes: usize, time: Duration) {
        self.device.state.lock().scheduler.learn(self.queue, bytes, time);
    }

    /// For a thread on the CPU or of a provider. A GPU has one loop for all of its queues.
    pub fn serve(&self, worker: &mut impl Worker) {
        let recorder = self.recorder();
        let (mut absence, mut last_read) = (Duration::MAX, Instant::now());
        let mut parts = Vec::new();
        self.desk.arrive();
        while let Some(turn) = self.next_turn(&mut parts) {
            let started = turn.started;
            self.desk.leave(started, absence);
            let cores = (!PollGroup::is_brief(absence))
                .then(|| CoresTaken::new(pillion_engine_ort::threads()));
            let ended = self.take_turn(turn, worker, &mut parts, recorder.as_ref());
            absence = ended - started;
            drop(cores);
            self.desk.arrive();
            inline::answer(worker.served());
            self.run_errands(&mut parts, ended);
            self.desk.vigil.poll(ended);
            if ended > last_read + GLANCE && PollGroup::is_brief(absence) {
                self.desk.poller.read_waiting();
                last_read = ended;
            }
        }
        self.desk.leave(Instant::now(), Duration::MAX);
    }

    pub fn recorder(&self) -> Option<Recorder> {
        let Label { name, fingerprint, run_timeout, .. } = &*self.label;
        run_timeout.map(|_| Recorder::new(name, *fingerprint))
    }

    /// Gives when the batch ended. The worker may be left with requests to answer.
    fn take_turn(
        &self,
        turn: Turn,
        worker: &mut impl Worker,
        parts: &mut Vec<Part>,
        recorder: Option<&Recorder>,
    ) -> Instant {
        recorder.inspect(|it| it.begin(parts.iter().map(|part| part.request.sender())));
        self.run(turn.run, turn.batch.reason, worker, parts);
        recorder.inspect(|it| it.end());
        self.end(turn, worker.served(), inline::answer)
    }

    pub fn run(
        &self,
        run: RunId,
        reason: BatchReason,
        worker: &mut impl Worker,
        parts: &mut Vec<Part>,
    ) {
        let on_cpu = || {
            let mut state = self.device.state.lock();
            let now = Instant::now();
            state.scheduler.set_aside(run, now);
            state.wake(None, now);
        };
        if survive(|| worker.run(parts, reason, &on_cpu)).is_none() {
            worker.recover();
            parts.clear();
        }
        if worker.take_failure() {
            self.device.state.lock().scheduler.note_failure(run);
        }
    }

    /// Gives the time. `served` may be left with requests to answer.
    pub fn end(
        &self,
        Turn { run, batch, outline, busy, started }: Turn,
        served: &mut Vec<Shared>,
        answer: impl FnOnce(&mut Vec<Shared>),
    ) -> Instant {
        let ended = Instant::now();
        // Among several clients, a reply could bring a request before the scheduler expects it.
        if !batch.is_contested {
            answer(served);
        }
        let mut state = self.device.state.lock();
        let charged = state.finish(run, ended, served);
        drop(state);
        self.meter.note_batch(outline, started..ended, charged);
        drop(busy);
        ended
    }

    /// Sees to the steps that follow from this thread's answers.
    fn run_errands(&self, parts: &mut Vec<Part>, now: Instant) {
        let Some(first) = inline::next_errand() else { return };
        self.desk.leave(now, BRIEF);
        Self::visit_all(first, Some(self), parts);
        self.desk.arrive();
    }

    /// `home` is that of the calling thread.
    pub fn visit_all(first: Arc<Self>, home: Option<&Self>, parts: &mut Vec<Part>) {
        let queues = std::iter::once(first).chain(std::iter::from_fn(inline::next_errand));
        let mut visited = None;
        for (visits, station) in queues.enumerate() {
            let is_home = home.is_some_and(|home| std::ptr::eq(&*station, home));
            if !is_home && visits < VISITS && station.visit(parts).is_some() {
                visited = Some(station);
            } else {
                station.desk.poller.wake();
            }
        }
        // Others may have waited for a visit. On its own device, this thread's next turn wakes them.
        let is_away =
            |it: &Arc<Self>| home.is_none_or(|home| !Arc::ptr_eq(&it.device, &home.device));
        if let Some(station) = visited.filter(is_away) {
            station.device.state.lock().wake(None, Instant::now());
        }
    }

    /// Runs one batch on another model's thread, if it is fit for that.
    fn visit(&self, parts: &mut Vec<Part>) -> Option<()> {
        let mut guest = self.guest.try_lock()?;
        let InlineExecutor { executor, recorder } = guest.as_mut()?;
        let mut state = self.device.state.lock();
        let now = Instant::now();
        let (run, batch) = state.scheduler.next_if_brief(self.queue, BRIEF, now, parts)?;
        state.wake(Some(self.queue), now);
        let turn = self.begin(&mut state, run, batch, parts, now);
        drop(state);
        *recorder = recorder.take().or_else(|| self.recorder());
        self.take_turn(turn, executor, parts, recorder.as_ref());
        inline::answer(executor.served());
        Some(())
    }

    pub fn begin(
        &self,
        state: &mut State,
        run: RunId,
        batch: Batch,
        parts: &[Part],
        now: Instant,
    ) -> Turn {
        state.watch(run, parts);
        self.label.run_timeout.into_iter().for_each(|limit| state.set_alarm(now + limit));
        if self.device.gpu.is_none() && state.scheduler.queued(self.queue) > 0 {
            self.desk.poller.wake();
        }
        let outline = self.meter.outline(&batch, parts.len(), count_rows(parts));
        Turn { run, batch, outline, busy: self.device.gpu.map(Busy::new), started: now }
    }

    /// Fills `parts`.
    fn next_turn(&self, parts: &mut Vec<Part>) -> Option<Turn> {
        let poller = &self.desk.poller;
        loop {
            let mut state = self.device.state.lock();
            let now = Instant::now();
            let step = match self.dismissed.load(Relaxed) {
                0 => state.scheduler.next(self.queue, now, parts),
                dismissed => {
                    self.dismissed.store(dismissed - 1, Relaxed);
                    Step::Stop
                }
            };
            state.wake(Some(self.queue), now);
            match step {
                Step::Run(run, batch) => {
                    return Some(self.begin(&mut state, run, batch, parts, now));
                }
                Step::Expired(requests) => {
                    drop(state);
                    requests.into_iter().for_each(|request| request.expire("in the queue"));
                }
                Step::Wait(until) => {
                    until.into_iter().for_each(|due| poller.wake_after(due - now));
                    self.desk.vigil.wait(poller, state, now);
                }
                Step::Stop => {
                    // Each thread that stops wakes the next.
                    poller.wake();
                    return None;
                }
            }
        }
    }
}

/// `None` after a panic, which must not end a thread that others depend on.
pub fn survive<T>(work: impl FnOnce() -> T) -> Option<T> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    outcome
        .inspect_err(|_| tracing::error!("a batch was lost to a bug in pillion; please report it"))
        .ok()
}

impl Drop for ModelQueue {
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
