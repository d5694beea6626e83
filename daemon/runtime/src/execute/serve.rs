//! The loop of a thread that serves a queue on the CPU, or a provider's. A GPU has one loop for all
//! of its queues.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pillion_protocol::BatchReason;
use pillion_scheduler::{Batch, RunId, Step};

use super::direct::{DIRECT_CALLS, DirectCalls};
use super::geometry::count_rows;
use super::model_queue::{ModelQueue, Running};
use super::poll_group::{BRIEF, PollGroup};
use super::ring_poller::CoresTaken;
use super::worker::{Part, Worker};
use crate::completions::{Completions, InlineQueue};
use crate::crash_record::Recorder;

/// After this long of direct calls, the scheduler is asked whether their client is still alone.
const RESERVATION: Duration = Duration::from_micros(500);

/// The longest that messages wait for a batch of light requests.
const LIGHT_BATCH: Duration = Duration::from_millis(1);

struct Thread<'a, W> {
    queue: &'a Arc<ModelQueue>,
    home: &'a dyn InlineQueue,
    worker: &'a mut W,
    recorder: Option<Recorder>,
    parts: Vec<Part>,
    done: Completions,
    /// When its last batch ended, and what that took.
    ended: Instant,
    took: Duration,
}

/// Returns once the queue is closed and empty, or has a thread too many.
pub fn serve(queue: &Arc<ModelQueue>, worker: &mut impl Worker) {
    serve_for(&**queue, queue, worker);
}

/// As [`serve`], where `home` is what stands for `queue` among completions.
pub fn serve_for(home: &dyn InlineQueue, queue: &Arc<ModelQueue>, worker: &mut impl Worker) {
    let (group, (parts, done)) = (&queue.poll_group, Default::default());
    let (recorder, ended, took) = (queue.recorder(), Instant::now(), Duration::MAX);
    let mut thread = Thread { queue, home, worker, recorder, parts, done, ended, took };
    group.arrive();
    while let Some(running) = thread.next_batch() {
        let (batch, direct) = (running.batch, queue.direct.as_ref());
        let direct = direct.filter(|it| {
            !batch.is_contested && group.rings.is_polling() && it.learn(&thread.parts[0])
        });
        thread.run_batch(running);
        let is_brief = PollGroup::is_brief(thread.took);
        match direct.filter(|_| is_brief).map(|direct| (direct, queue.queued())) {
            Some((direct, 0)) => thread.serve_directly(direct, batch),
            // Direct calls start only on an empty queue, so the rings wait while a short one drains.
            Some((_, 1..DIRECT_CALLS)) => {}
            _ if thread.reads_afterwards(batch) => group.rings.keep_up(&group.poller, thread.ended),
            _ => group.rings.poll(thread.ended),
        }
    }
    group.leave(Instant::now(), Duration::MAX);
}

impl<W: Worker> Thread<'_, W> {
    /// Fills `parts`.
    fn next_batch(&mut self) -> Option<Running> {
        let ModelQueue { device, poll_group, id, leaving, .. } = &**self.queue;
        let poller = &poll_group.poller;
        loop {
            let mut state = device.state.lock();
            let now = Instant::now();
            let step = match leaving.load(Relaxed) {
                0 => state.scheduler.next(*id, now, &mut self.parts),
                threads => {
                    leaving.store(threads - 1, Relaxed);
                    Step::Stop
                }
            };
            state.wake(Some(*id), now);
            match step {
                Step::Run(run, batch) => {
                    let running = self.queue.begin(&mut state, run, batch, &self.parts, now);
                    state.callers.attach(run, self.worker.interrupts());
                    return Some(running);
                }
                Step::Expired(requests) => {
                    drop(state);
                    requests.into_iter().for_each(|it| it.expire("in the queue", &mut self.done));
                    self.done.deliver();
                }
                Step::Wait(until) => {
                    until.into_iter().for_each(|due| poller.wake_after(due - now));
                    poll_group.rings.wait(poller, state, now);
                }
                Step::Stop => {
                    // Each thread that stops wakes the next.
                    poller.wake();
                    return None;
                }
            }
        }
    }

    /// Whether its clients' messages can wait for the end of a batch like its last. A stand-in would
    /// be woken for each of a crowd's light requests, which costs more than running them.
    fn reads_afterwards(&self, batch: Batch) -> bool {
        PollGroup::is_brief(self.took) || (batch.is_light && self.took <= LIGHT_BATCH)
    }

    fn run_batch(&mut self, running: Running) {
        let (queue, started) = (self.queue, running.started);
        let absence = if self.reads_afterwards(running.batch) { BRIEF } else { self.took };
        queue.poll_group.leave(started, absence);
        let is_long = !PollGroup::is_brief(self.took);
        let cores = is_long.then(|| CoresTaken::new(running.batch.threads));
        self.worker.set_threads(running.batch.threads);
        self.run_parts(running.run, running.batch);
        self.ended = queue.end(running, &mut self.done);
        self.took = self.ended - started;
        drop(cores);
        queue.poll_group.arrive();
        self.done.deliver_without_waking();
        if self.done.has_deferred() {
            queue.poll_group.leave(self.ended, BRIEF);
            self.done.run_deferred(Some(self.home));
            queue.poll_group.arrive();
        }
    }

    fn run_parts(&mut self, run: RunId, batch: Batch) {
        let Self { queue, worker, parts, recorder, done, .. } = self;
        queue.run((run, batch.reason), *worker, parts, recorder.as_ref(), done);
    }

    /// Runs the repeats of `batch` for as long as they keep coming, and nothing else does.
    fn serve_directly(&mut self, direct: &DirectCalls, batch: Batch) {
        let ModelQueue { device, poll_group, id, .. } = &**self.queue;
        let mut state = device.state.lock();
        while let Some(run) = state.scheduler.reserve(*id, self.ended) {
            self.queue.watch_for_hang(&mut state, self.ended);
            let (connection, key) = direct.open();
            state.callers.add(run, connection, key);
            state.callers.attach(run, self.worker.interrupts());
            drop(state);
            poll_group.leave(self.ended, BRIEF);
            let (end, mut busy) = (self.ended + RESERVATION, Duration::ZERO);
            while self.ended < end
                && PollGroup::is_brief(self.took)
                && let Some(reason) = self.next_direct(direct, end)
            {
                self.run_direct(run, Batch { reason, left_other_shapes: false, ..batch });
                busy += self.took;
            }
            poll_group.arrive();
            state = device.state.lock();
            state.callers.finish(run);
            state.scheduler.release(run, busy, self.ended);
            if self.ended < end || !PollGroup::is_brief(self.took) {
                break;
            }
        }
        self.queue.end_direct_calls(direct, &mut state);
    }

    /// Fills `parts` with direct calls, if any come by `end`.
    fn next_direct(&mut self, direct: &DirectCalls, end: Instant) -> Option<BatchReason> {
        let PollGroup { rings, poller, .. } = &*self.queue.poll_group;
        let mut now = self.ended;
        while direct.is_open() && now < end {
            if let Some(reason) = direct.take(&mut self.parts) {
                return Some(reason);
            }
            if !rings.spin(poller, now, || direct.has_waiting() || !direct.is_open()) {
                break;
            }
            if !direct.has_waiting() {
                now = Instant::now();
            }
        }
        None
    }

    fn run_direct(&mut self, run: RunId, batch: Batch) {
        let (meter, started) = (&self.queue.meter, self.parts[0].request.urgency.arrived);
        let (outline, started) = (
            meter.outline(&batch, self.parts.len(), count_rows(&self.parts)),
            started.max(self.ended),
        );
        self.run_parts(run, batch);
        self.done.deliver();
        self.ended = Instant::now();
        self.took = self.ended - started;
        meter.note_batch(outline, started..self.ended, self.took);
    }
}
