//! The queues of all models on one device, and the batches that are running there.

use std::time::{Duration, Instant};

use slab::Slab;

use super::admission::Admission;
use super::cost::Measurement;
use super::deadline::Refusal;
use super::queue::{Candidate, Lane, Payers, Queue, Taken};
use super::rank::{self, Situation};
use super::running::{Clock, QueueId, Run, RunId};
use super::shares::Shares;
use super::threads::Outcome;
use super::{Batch, Part, Policy, Step, Urgency, Work, earliest};

/// A client competes for this long after its last work, since its next is likely to follow.
const PRESENCE: Duration = Duration::from_secs(2);
/// Work that is passed over for its priority earns this much of the time that passes it...
const RELIEF_SHARE: f64 = 1.0 / 9.0;
/// ...and gets a turn while it has this many seconds saved.
const RELIEF_DUE: f64 = 0.01;

pub struct Scheduler<T> {
    /// The most work on the device at once while clients compete, unless a longer batch gains more.
    pub slice: Duration,
    /// A model's batches go through it one after another, and not side by side.
    is_pipelined: bool,
    queues: Slab<Queue<T>>,
    /// Those that have both requests and engines, so that idle models cost nothing.
    waiting: Vec<QueueId>,
    unstaffed: Vec<QueueId>,
    closed: Vec<QueueId>,
    running: Slab<Run>,
    spare_payers: Vec<Payers>,
    shares: Shares,
    /// The last two connections that had work here, the latest first.
    recent: [Option<(u64, Instant)>; 2],
    /// The highest priority that has lately started a batch. It may only be between two calls.
    top: Option<(i32, Instant)>,
    relief: f64,
    clock: Clock,
}

impl<T: Clone> Scheduler<T> {
    pub fn new(slice: Duration, cores: usize, is_pipelined: bool) -> Self {
        let (queues, waiting, unstaffed, closed) = Default::default();
        let (running, spare_payers, shares, recent, top, relief) = Default::default();
        Self {
            slice,
            is_pipelined,
            queues,
            waiting,
            unstaffed,
            closed,
            running,
            spare_payers,
            shares,
            recent,
            top,
            relief,
            clock: Clock::new(cores),
        }
    }

    /// A queue with no engines only holds its requests, and nobody waits for it.
    pub fn add_queue(&mut self, policy: Policy, has_engines: bool) -> QueueId {
        let id = self.queues.insert(Queue::new(policy));
        self.unstaffed.extend((!has_engines).then_some(id));
        id
    }

    /// None of its batches may be running. Gives the requests that were left in it.
    pub fn remove_queue(&mut self, id: QueueId) -> Vec<T> {
        self.waiting.retain(|&other| other != id);
        self.unstaffed.retain(|&other| other != id);
        self.closed.retain(|&other| other != id);
        self.queues.remove(id).withdraw(None, |_| true)
    }

    /// Takes no more requests, and lets those that it has leave without waiting.
    pub fn close(&mut self, id: QueueId) {
        if !std::mem::replace(&mut self.queues[id].is_closed, true) {
            self.closed.push(id);
        }
    }

    pub fn set_concurrency(&mut self, id: QueueId, batches: usize) {
        self.queues[id].policy.concurrency = batches.max(1);
    }

    pub fn queued(&self, id: QueueId) -> usize {
        self.queues[id].len
    }

    /// Whether it holds a batch that more waiting could not make larger.
    pub fn has_full_batch(&self, id: QueueId) -> bool {
        let latest = self.recent[0].map(|(_, at)| at);
        latest.is_some_and(|now| self.queues[id].has_full_batch(&self.situation(now)))
    }

    pub fn running(&self) -> impl Iterator<Item = (RunId, &Run)> {
        self.running.iter()
    }

    fn runs(&self) -> impl Iterator<Item = &Run> {
        self.running.iter().map(|(_, run)| run)
    }

    /// For an elastic queue with requests, whose `engines` all run batches: from when it may have
    /// use for one more.
    pub fn needs_engine_at(&self, id: QueueId, engines: usize) -> Option<Instant> {
        let (queue, own) = (&self.queues[id], || self.runs().filter(|run| run.queue == id));
        if queue.len == 0 || !queue.policy.is_elastic || own().count() < engines {
            return None;
        }
        let has_a_core = engines < queue.concurrency(self.clock.cores);
        own().map(|run| if has_a_core { run.started } else { run.started + self.slice }).min()
    }

    /// The threads of its next batch, and how many such run side by side.
    pub fn threads(&self, id: QueueId) -> (usize, usize) {
        (self.queues[id].threads(), self.queues[id].concurrency(self.clock.cores))
    }

    /// A number of threads that the model is to be opened with. [`Scheduler::note_opened`] follows,
    /// unless that fails.
    pub fn take_threads_to_open(&mut self, id: QueueId) -> Option<usize> {
        let queue = Some(&mut self.queues[id]).filter(|queue| queue.policy.tunes_threads)?;
        queue.tuner.take_engine_to_open().map(|width| queue.threads_of(width))
    }

    pub fn note_opened(&mut self, id: QueueId, threads: usize, now: Instant) {
        let queue = &mut self.queues[id];
        queue.tuner.note_opened(queue.width_of(threads), now);
        queue.follow_tuner();
    }

    /// Whether the model is open with two numbers of threads.
    pub fn has_threads_to_spare(&self, id: QueueId) -> bool {
        self.queues[id].tuner.has_two_engines()
    }

    /// A number of threads that no further batch takes.
    pub fn take_threads_to_close(&mut self, id: QueueId, now: Instant) -> Option<usize> {
        let queue = &mut self.queues[id];
        let closed = queue.tuner.take_engine_to_close(now);
        queue.follow_tuner();
        closed.map(|width| queue.threads_of(width))
    }

    /// In seconds, since the start.
    pub fn busy_time(&self, now: Instant) -> f64 {
        self.clock.at(now).busy
    }

    /// For a run that no client asked for.
    pub fn learn(&mut self, id: QueueId, bytes_each: usize, time: Duration) {
        let seconds = time.as_secs_f64();
        let warm_up = Measurement { bytes_each, rows: 1, seconds, is_trial: false, ended: None };
        self.queues[id].costs.learn(warm_up);
    }

    /// It takes the place of one that came at `since`. Gives the request back if it is refused.
    pub fn push(
        &mut self,
        id: QueueId,
        request: T,
        work: Work,
        urgency: &Urgency,
        since: Instant,
    ) -> Result<(), (T, Refusal)> {
        if self.queues[id].is_closed {
            return Err((request, Refusal::Closed));
        }
        if let Some(refusal) = self.queues[id].refusal(&work, urgency, since, self.clock.cores) {
            return Err((request, refusal));
        }
        self.push_accepted(id, request, work, urgency, since);
        Ok(())
    }

    /// For one that was accepted earlier, so that not even a closed queue may refuse it.
    pub fn push_accepted(
        &mut self,
        id: QueueId,
        request: T,
        work: Work,
        urgency: &Urgency,
        since: Instant,
    ) {
        if self.shares.needs_sweep() {
            let queued = self.queues.iter().flat_map(|(_, queue)| queue.lanes());
            let payers = self.running.iter().flat_map(|(_, run)| &run.payers);
            let paths = queued.map(|lane| lane.share).chain(payers.map(|&(share, _)| share));
            self.shares.sweep(paths, urgency.arrived);
        }
        let share = self.shares.path_of(&urgency.owner, urgency.arrived);
        self.queues[id].push(request, work, urgency, share, since);
        if !self.waiting.contains(&id) && !self.unstaffed.contains(&id) {
            self.waiting.push(id);
        }
        self.note_presence(urgency.owner.connection(), urgency.arrived);
    }

    /// Takes out whatever no engine has yet of a connection's matching requests, to any model.
    pub fn withdraw(&mut self, connection: u64, matches: impl Fn(&T) -> bool) -> Vec<T> {
        self.remove_from_each(|queue| queue.withdraw(Some(connection), &matches))
    }

    pub fn withdraw_all(&mut self, id: QueueId) -> Vec<T> {
        self.waiting.retain(|&other| other != id);
        self.queues[id].withdraw(None, |_| true)
    }

    /// The request that a newer one of its stream replaces, and its place in the queue.
    pub fn withdraw_stream(
        &mut self,
        id: QueueId,
        connection: u64,
        stream: u64,
        is_older: impl Fn(&T) -> bool,
    ) -> Option<(T, Instant)> {
        let replaced = self.queues[id].withdraw_stream(connection, stream, is_older);
        self.waiting.retain(|&id| self.queues[id].len > 0);
        replaced
    }

    pub fn expire(&mut self, now: Instant) -> Vec<T> {
        self.remove_from_each(|queue| queue.expire(now))
    }

    /// No queued request expires earlier.
    pub fn next_deadline(&self) -> Option<Instant> {
        let occupied = self.waiting.iter().chain(&self.unstaffed);
        occupied.filter_map(|&id| self.queues[id].next_deadline).min()
    }

    /// For a free engine of this queue. A batch is put in `parts`, which must be empty.
    pub fn next(&mut self, id: QueueId, now: Instant, parts: &mut Vec<Part<T>>) -> Step<T> {
        let expired = self.expire(now);
        if !expired.is_empty() {
            return Step::Expired(expired);
        }
        if self.queues[id].len == 0 {
            return if self.queues[id].is_closed { Step::Stop } else { Step::Wait(None) };
        }
        let situation = self.situation(now);
        match self.choose(id, &situation) {
            Ok(chosen) => {
                let (run, batch) = self.start(id, &chosen, &situation, parts);
                Step::Run(run, batch)
            }
            Err(until) => Step::Wait(until),
        }
    }

    /// [`Scheduler::next`] for a thread that is not the queue's own. It gets a batch only if none
    /// of the queue's is running, and its like is known to take at most `limit`.
    pub fn next_if_brief(
        &mut self,
        id: QueueId,
        limit: Duration,
        now: Instant,
        parts: &mut Vec<Part<T>>,
    ) -> Option<(RunId, Batch)> {
        let has_expired = self.queues[id].next_deadline.is_some_and(|deadline| deadline <= now);
        if has_expired || self.runs().any(|run| run.queue == id) {
            return None;
        }
        let situation = self.situation(now);
        let chosen = self.choose(id, &situation).ok()?;
        (chosen.estimate <= limit.as_secs_f64() && self.queues[id].costs.knows(chosen.bytes_each))
            .then(|| self.start(id, &chosen, &situation, parts))
    }

    /// Lets a free engine of this queue run a lone client's requests without queueing them, until
    /// [`Scheduler::release`]. It counts as a running batch that only suspects wait for.
    pub fn reserve(&mut self, id: QueueId, now: Instant) -> Option<RunId> {
        let is_idle = self.waiting.is_empty() && self.running.is_empty();
        let (connection, _) = self.recent[0].filter(|_| is_idle && !self.queues[id].is_closed)?;
        let run = Run::new(id, connection, self.queues[id].threads(), now);
        self.situation(now).slice.is_none().then(|| self.running.insert(run))
    }

    /// Its requests took `busy`, which nobody else wanted and so is not owed.
    pub fn release(&mut self, run: RunId, busy: Duration, now: Instant) {
        let connection = self.running.remove(run).connection;
        self.clock.busy += busy.as_secs_f64();
        self.note_presence(connection, now);
    }

    /// The queues whose free engines should ask again, and when. Any change here can be a reason.
    pub fn startable(
        &self,
        except: Option<QueueId>,
        now: Instant,
    ) -> impl Iterator<Item = (QueueId, Instant)> {
        let others = self.waiting.iter().copied().filter(move |&id| Some(id) != except);
        let situation = others.clone().next().map(|_| self.situation(now));
        let due = others.filter_map(move |id| {
            Some((id, self.choose(id, &situation?).err().unwrap_or(Some(now))?))
        });
        // Their last request may have been cancelled or expired while their engines slept.
        let drained = self.closed.iter().filter(|&&id| self.queues[id].len == 0);
        due.chain(drained.map(move |&id| (id, now)))
    }

    /// The batch is running somewhere else, so nothing here waits for it.
    pub fn set_aside(&mut self, run: RunId, now: Instant) {
        if self.running[run].clock.take().is_some() {
            self.clock.advance(now, -self.running[run].threads.cast_signed());
        }
    }

    /// Some of the batch failed or never ran, so its time is not that of its rows.
    pub fn note_failure(&mut self, run: RunId) {
        self.running[run].has_failed = true;
    }

    /// Gives the time that the batch is charged.
    pub fn finish(&mut self, run: RunId, now: Instant) -> Duration {
        let waiting = self.waiting.iter().map(|&id| self.queues[id].len);
        let present = waiting.chain(self.runs().map(|run| run.requests)).sum();
        let run = self.running.remove(run);
        if run.clock.is_some() {
            self.clock.advance(now, -run.threads.cast_signed());
        }
        let elapsed = now.duration_since(run.started).as_secs_f64();
        // With more cores, one thread would cost it far more than its neighbours gain.
        let passed_by = if self.clock.cores == 2 { run.passed_by(&self.clock) } else { 0 };
        let (used, rows) = (run.used(&self.clock).unwrap_or(elapsed), run.rows());
        let (queue, seconds) =
            (&mut self.queues[run.queue], run.unhindered(&self.clock).unwrap_or(elapsed));
        let Run { bytes_each, is_trial, connection, mut payers, .. } = run;
        let measured =
            Measurement { bytes_each, rows, seconds, is_trial, ended: run.clock.and(Some(now)) };
        let outcome = Outcome {
            width: queue.width_of(run.threads),
            bytes: bytes_each * rows,
            seconds,
            charged: used,
            served: run.requests,
            requests: present,
            passed_by,
            has_neighbours: self.recent[1].is_some_and(|(_, at)| now < at + PRESENCE),
            ended: now,
        };
        queue.note_run(measured, &outcome, run.has_failed);
        let is_idle = self.waiting.is_empty() && self.running.is_empty();
        for (share, own) in &payers {
            self.shares.correct(share, (used - run.estimate) * *own as f64 / rows as f64);
            self.shares.note_use(share, used.max(0.0) * *own as f64 / rows as f64);
            // Time that nobody else wanted is not owed.
            if is_idle {
                self.shares.level_with(share);
            }
        }
        payers.clear();
        self.spare_payers.push(payers);
        self.note_presence(connection, now);
        Duration::from_secs_f64(used.max(0.0))
    }

    fn remove_from_each(&mut self, mut remove: impl FnMut(&mut Queue<T>) -> Vec<T>) -> Vec<T> {
        let mut removed = Vec::new();
        for &id in self.waiting.iter().chain(&self.unstaffed) {
            removed.append(&mut remove(&mut self.queues[id]));
        }
        self.waiting.retain(|&id| self.queues[id].len > 0);
        removed
    }

    fn note_presence(&mut self, connection: u64, now: Instant) {
        if self.recent[0].is_some_and(|(latest, _)| latest != connection) {
            self.recent[1] = self.recent[0];
        }
        self.recent[0] = Some((connection, now));
    }

    fn situation(&self, now: Instant) -> Situation {
        let lanes = || self.waiting.iter().flat_map(|&id| self.queues[id].lanes());
        let recent = self.recent.iter().flatten().filter(|(_, at)| now < *at + PRESENCE);
        let mut present = (recent.map(|&(connection, _)| connection))
            .chain(self.running.iter().map(|(_, run)| run.connection))
            .chain(lanes().map(|lane| lane.connection));
        let is_contested = present.next().is_some_and(|first| present.any(|other| other != first));
        let lately = self.top.filter(|&(_, at)| now < at + PRESENCE).map(|(top, _)| top);
        let top = lanes().map(|lane| lane.priority).chain(lately).max();
        let top = top.filter(|&top| lanes().any(|lane| lane.priority < top));
        let oldest_below = |top| {
            let is_hung =
                |id| self.runs().any(|run| run.queue == id && run.overruns_at(self.slice) <= now);
            let queues = self.waiting.iter().filter(|&&id| !is_hung(id));
            let lanes = queues.flat_map(|&id| self.queues[id].lanes());
            lanes.filter(|lane| lane.priority < top).map(Lane::since).min()
        };
        Situation {
            now,
            cores: self.clock.cores,
            slice: is_contested.then_some(self.slice.as_secs_f64()),
            may_wait: is_contested && self.waiting.len() == 1,
            top,
            relieved: top.filter(|_| self.relief >= RELIEF_DUE).and_then(oldest_below),
        }
    }

    /// The batch that this queue may start now, or else when that could change by itself.
    fn choose(&self, id: QueueId, situation: &Situation) -> Result<Candidate, Option<Instant>> {
        let mut wake = None;
        let ready = self.queues[id]
            .candidates(&self.shares, situation)
            .filter_map(|candidate| candidate.map_err(|due| wake = earliest(wake, Some(due))).ok());
        let chosen = rank::first(ready, |candidate| candidate.rank).ok_or(wake)?;
        if self.running.is_empty() && situation.slice.is_none() {
            return Ok(chosen);
        }
        let (admission, or_wake) = (self.admission(situation.now), |at| earliest(wake, at));
        admission.within_model(id, chosen.estimate).map_err(or_wake)?;
        if situation.slice.is_none() {
            return Ok(chosen);
        }
        admission.on_device(id, &chosen).map_err(or_wake)?;
        let is_turn = (self.rivals(id, None, situation))
            .all(|rival| chosen.rank <= rival.rank || admission.overtakes(&chosen, &rival));
        // A rival that waits for a run to end stops being one when that run turns out to be long.
        let changes = self.runs().map(|run| admission.long_at(run));
        let change = changes.filter(|&at| at > situation.now).min();
        if is_turn { Ok(chosen) } else { Err(or_wake(change)) }
    }

    fn admission(&self, now: Instant) -> Admission<'_, T> {
        let &Self { slice, is_pipelined, .. } = self;
        let Self { queues, running, shares, clock, .. } = self;
        Admission { queues, running, shares, clock, slice, is_pipelined, now }
    }

    /// What other models would start, and this one's groups except `own_group`.
    fn rivals<'a>(
        &'a self,
        id: QueueId,
        own_group: Option<usize>,
        situation: &'a Situation,
    ) -> impl Iterator<Item = Candidate> {
        let queues = self.waiting.iter().filter(move |&&other| other != id || own_group.is_some());
        queues.flat_map(move |&other| {
            let ready = self.queues[other].candidates(&self.shares, situation).flatten();
            ready.filter(move |candidate| match other == id {
                true => Some(candidate.group) != own_group,
                // A model that is busy keeps its claim on what a batch's spare rows would use up.
                false if own_group.is_some() => !self.admission(situation.now).is_stuck(other),
                false => self.admission(situation.now).is_rival(other, candidate),
            })
        })
    }

    fn start(
        &mut self,
        id: QueueId,
        chosen: &Candidate,
        situation: &Situation,
        parts: &mut Vec<Part<T>>,
    ) -> (RunId, Batch) {
        let rivals = || {
            situation.slice.into_iter().flat_map(|_| self.rivals(id, Some(chosen.group), situation))
        };
        // A batch that may pass the slice must not be cut short here.
        let turn = situation.slice.map(|slice| slice.max(chosen.estimate));
        let first = rank::first(rivals(), |rival| rival.rank);
        let overdue = (rivals().min_by_key(|rival| rival.rank.since))
            .filter(|oldest| oldest.rank.since + self.slice <= situation.now);
        let may_join = |shares: &Shares, lane: &Lane<T>| {
            // Riding along in others' batches must not get anyone far ahead of their turn...
            let is_near_its_turn = turn.is_none_or(|turn| match first {
                Some(rival) if lane.priority != rival.priority => lane.priority > rival.priority,
                _ => shares.excess(&lane.share, &first.as_ref().unwrap_or(chosen).share) <= turn,
            });
            // ...nor keep using up the share that another request is waiting for.
            is_near_its_turn
                && overdue.is_none_or(|overdue| {
                    lane.priority > overdue.priority
                        || !overdue.share.sides_with(&lane.share, &chosen.share)
                })
        };
        self.shares.level_with(&chosen.share);
        let mut payers = self.spare_payers.pop().unwrap_or_default();
        let Taken { reason, left_other_shapes, row_cost, left_backlog, bytes_each, is_trial } =
            self.queues[id].take(chosen, &mut self.shares, may_join, parts, &mut payers);
        self.waiting.retain(|&id| self.queues[id].len > 0);

        let cost =
            |payers: &[(_, usize)]| payers.iter().map(|it| row_cost * it.1 as f64).sum::<f64>();
        let mut lanes = self.waiting.iter().flat_map(|&id| self.queues[id].lanes());
        self.relief = match situation.top {
            None if self.waiting.is_empty() => 0.0,
            Some(_) if situation.relieves(chosen.priority, chosen.rank.since) => {
                self.relief - cost(&payers[..1]) + cost(&payers[1..]) * RELIEF_SHARE
            }
            Some(_) if lanes.any(|lane| lane.priority < chosen.priority) => {
                self.relief + cost(&payers) * RELIEF_SHARE
            }
            _ => self.relief,
        };
        if self.top.is_none_or(|(top, at)| chosen.priority >= top || at + PRESENCE <= situation.now)
        {
            self.top = Some((chosen.priority, situation.now));
        }
        let threads = self.queues[id].threads();
        self.clock.advance(situation.now, threads.cast_signed());
        let run = Run {
            requests: parts.len(),
            estimate: cost(&payers),
            clock: Some(self.clock),
            bytes_each,
            payers,
            priority: chosen.priority,
            is_suspect: chosen.is_suspect,
            is_trial,
            ..Run::new(id, chosen.connection, threads, situation.now)
        };
        let is_contested = situation.slice.is_some();
        let is_below_share = is_contested
            && !left_backlog
            && situation.top.is_none_or(|top| chosen.priority == top)
            && self.shares.is_below_share(&chosen.share);
        let is_light = self.queues[id].tuner.leaves_half();
        let batch =
            Batch { reason, left_other_shapes, is_contested, is_below_share, is_light, threads };
        (self.running.insert(run), batch)
    }

    #[cfg(test)]
    pub fn remembered(&self) -> usize {
        self.shares.len()
    }
}
