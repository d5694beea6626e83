//! Whether a batch may start beside those that are running.
//!
//! Batches that fit the slice take turns, since only then is it known what each has had. Nobody
//! takes turns behind a longer one: the kernel, or the GPU, divides the device between the two.

use std::cmp::Ordering;
use std::time::{Duration, Instant};

use slab::Slab;

use super::earliest;
use super::queue::{Candidate, Queue};
use super::running::{Clock, QueueId, Run};
use super::shares::Shares;

/// A run is long if it takes more than this many slices.
pub const LONG: u32 = 2;
/// A batch is brief beside work that takes this many times as long.
const BRIEF: f64 = 4.0;
/// The least that a client which is ahead of a long run's waits before it looks again.
const LEAST_PAUSE: f64 = 1e-3;

/// The error is the time at which the answer may change by itself.
pub type Admitted = Result<(), Option<Instant>>;

/// A device at one moment.
pub struct Admission<'a, T> {
    pub queues: &'a Slab<Queue<T>>,
    pub running: &'a Slab<Run>,
    pub shares: &'a Shares,
    pub clock: &'a Clock,
    pub slice: Duration,
    pub is_pipelined: bool,
    pub now: Instant,
}

impl<T: Clone> Admission<'_, T> {
    /// Whether an elastic queue may have one more batch running, which should take `estimate`.
    pub fn within_model(&self, id: QueueId, estimate: f64) -> Admitted {
        let queue = &self.queues[id];
        if !queue.policy.is_elastic {
            return Ok(());
        }
        let is_passed = |run: &&Run| {
            run.overruns_at(self.slice) <= self.now
                || (self.is_long(run) && BRIEF * estimate < self.time_left(run))
        };
        let counted = || self.runs_of(id).filter(|run| !is_passed(run));
        match counted().count() < queue.concurrency(self.clock.cores) {
            true => Ok(()),
            false => Err(counted().map(|run| run.overruns_at(self.slice)).min()),
        }
    }

    /// Whether the model could start `batch` if it had the device. If not, nobody waits for that.
    pub fn is_rival(&self, id: QueueId, batch: &Candidate) -> bool {
        let policy = &self.queues[id].policy;
        match self.is_pipelined {
            true => !self.is_stuck(id),
            false if policy.is_elastic => self.within_model(id, batch.estimate).is_ok(),
            false => self.runs_of(id).count() < policy.concurrency,
        }
    }

    /// Waiting for such a model would spread its trouble.
    pub fn is_stuck(&self, id: QueueId) -> bool {
        self.runs_of(id).any(|run| run.clock.is_none() || self.is_long(run))
    }

    pub fn long_at(&self, run: &Run) -> Instant {
        let long = self.slice * LONG;
        if run.estimate > long.as_secs_f64() { run.started } else { run.started + long }
    }

    /// A light client's brief batch delays `rival` by next to nothing, so it need not wait its turn.
    pub fn overtakes(&self, batch: &Candidate, rival: &Candidate) -> bool {
        BRIEF * batch.estimate < rival.estimate
            && batch.priority >= rival.priority
            && self.shares.has_used_far_less(&batch.share, &rival.share)
    }

    /// While clients compete.
    pub fn on_device(&self, id: QueueId, batch: &Candidate) -> Admitted {
        let is_elastic = self.queues[id].policy.is_elastic;
        let (mut threads, mut ahead, mut has_other_model, mut until) = (0, 0.0, false, None);
        for (_, run) in self.running {
            let (is_own, overruns) = (run.queue == id, run.overruns_at(self.slice));
            let is_passable = !is_own || is_elastic;
            if (run.is_suspect || batch.is_suspect) && !(is_passable && overruns <= self.now) {
                return Err(is_passable.then_some(overruns));
            } else if run.clock.is_none() || !(is_passable || self.is_pipelined) {
                continue;
            }
            let passed = if is_passable { self.pass(run, batch) } else { Err(None) };
            if let Err(change) = passed {
                (threads, ahead) = (threads + run.threads, ahead + run.estimate);
                (has_other_model, until) = (has_other_model || !is_own, earliest(until, change));
            }
        }
        // A GPU is kept busy by what is queued behind the batch that it runs.
        let fits_the_slice = self.is_pipelined
            && ahead + batch.estimate <= self.slice.as_secs_f64()
            && (batch.leaves_none || !has_other_model);
        if threads < self.clock.cores || fits_the_slice { Ok(()) } else { Err(until) }
    }

    /// Whether `batch` may start as if `run` were not there.
    fn pass(&self, run: &Run, batch: &Candidate) -> Admitted {
        let (payer, own_rows) = &run.payers[0];
        if BRIEF * batch.estimate < self.time_left(run)
            && batch.priority >= run.priority
            && self.shares.has_used_far_less(&batch.share, payer)
        {
            return Ok(());
        }
        if !self.is_long(run) {
            let is_small = batch.leaves_none && batch.estimate <= self.slice.as_secs_f64();
            let passed = run.started + self.slice * if is_small { 1 } else { LONG };
            return if passed <= self.now { Ok(()) } else { Err(Some(passed)) };
        }
        // The run cannot be paused for its share, so its neighbours are, once they are ahead of it.
        let used = run.used(&self.clock.at(self.now)).unwrap_or(0.0);
        let unbilled = (used - run.estimate) * *own_rows as f64 / run.rows() as f64;
        let overruns = run.overruns_at(self.slice);
        let pause = match batch.priority.cmp(&run.priority) {
            _ if batch.rank.is_relief() => 0.0,
            Ordering::Greater => 0.0,
            Ordering::Less if self.now < overruns => return Err(Some(overruns)),
            _ => self.shares.time_to_catch_up(payer, &batch.share) - unbilled,
        };
        match pause <= 0.0 {
            true => Ok(()),
            false => Err(Some(self.now + Duration::from_secs_f64(pause.max(LEAST_PAUSE)))),
        }
    }

    fn runs_of(&self, id: QueueId) -> impl Iterator<Item = &Run> {
        self.running.iter().map(|(_, run)| run).filter(move |run| run.queue == id)
    }

    fn is_long(&self, run: &Run) -> bool {
        self.long_at(run) <= self.now
    }

    /// In seconds, by its estimate.
    fn time_left(&self, run: &Run) -> f64 {
        run.estimate - self.now.duration_since(run.started).as_secs_f64()
    }
}
