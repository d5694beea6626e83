//! One model's waiting requests at one device: by shape, then by connection and priority.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use pillion_protocol::BatchReason;

use super::admission::LONG;
use super::cost::{Costs, LEAP, Measurement};
use super::deadline::{Capacity, Refusal};
use super::forecast::Forecast;
use super::limit::Limits;
use super::rank::{self, Rank, Situation};
use super::shares::{SharePath, Shares};
use super::threads::{Outcome, ThreadTuner, Width};
use super::trial::Trial;
use super::{BATCH_BYTES, Class, Part, Policy, Split, Urgency, Work, earliest};

/// Emptied buffers that are kept for the next request, and the most entries in each.
const SPARES: usize = 64;
/// In seconds: a piece of a large request that nobody waits behind. It bounds the working memory.
const LONE_PIECE: f64 = 0.1;
/// The first guess at what each thread adds to a batch's speed.
const EFFICIENCY: f64 = 0.8;

struct Entry<T> {
    request: T,
    /// Those not yet handed out.
    rows: Option<Range<usize>>,
    bytes_each: usize,
    /// When it came, or else the request that it replaced.
    since: Instant,
    deadline: Option<Instant>,
    stream: Option<u64>,
}

/// Never empty, and oldest first.
pub struct Lane<T> {
    pub connection: u64,
    pub priority: i32,
    pub share: SharePath,
    is_suspect: bool,
    entries: VecDeque<Entry<T>>,
}

/// The requests of one class. Those of no class each run alone.
struct Group<T> {
    class: Option<Class>,
    lanes: Vec<Lane<T>>,
    /// Of all its entries. One with no rows counts as 1.
    rows: usize,
}

pub struct Queue<T> {
    pub policy: Policy,
    /// With [`Queue::threads`].
    pub costs: Costs,
    /// With the tuner's other width, once that has been used.
    other_costs: Option<Costs>,
    pub tuner: ThreadTuner,
    width: Width,
    forecast: Forecast,
    /// None is empty.
    groups: Vec<Group<T>>,
    spare_lanes: Vec<Lane<T>>,
    spare_entries: Vec<VecDeque<Entry<T>>>,
    pub len: usize,
    running_rows: usize,
    /// No entry's deadline is earlier.
    pub next_deadline: Option<Instant>,
    pub is_closed: bool,
}

/// The batch that a group would send now.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub group: usize,
    lane: usize,
    pub rank: Rank,
    pub connection: u64,
    pub share: SharePath,
    pub priority: i32,
    pub is_suspect: bool,
    reason: BatchReason,
    pub bytes_each: usize,
    /// The most that it takes.
    rows: usize,
    /// In seconds, the longest that it should take.
    limit: Option<f64>,
    trial: Option<Trial>,
    pub leaves_none: bool,
    pub estimate: f64,
}

/// How large a group's next batch is.
struct Size {
    /// The most that it takes.
    rows: usize,
    /// In seconds, the longest that it should take.
    limit: Option<f64>,
    trial: Option<Trial>,
    /// More are waiting and would fit, but would gain nothing.
    is_enough: bool,
}

pub struct Taken {
    pub reason: BatchReason,
    pub left_other_shapes: bool,
    /// What each row was charged.
    pub row_cost: f64,
    /// Its first client has more of this shape waiting.
    pub left_backlog: bool,
    /// Of its longest rows.
    pub bytes_each: usize,
    pub is_trial: bool,
}

/// Who was charged for a batch, and for how many rows.
pub type Payers = Vec<(SharePath, usize)>;

impl<T: Clone> Queue<T> {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            costs: Costs::default(),
            other_costs: None,
            tuner: ThreadTuner::new(),
            width: Width::All,
            forecast: Forecast::default(),
            groups: Vec::new(),
            spare_lanes: Vec::new(),
            spare_entries: Vec::new(),
            len: 0,
            running_rows: 0,
            next_deadline: None,
            is_closed: false,
        }
    }

    /// For the next batch.
    pub fn threads(&self) -> usize {
        self.threads_of(self.width)
    }

    pub fn threads_of(&self, width: Width) -> usize {
        if width == Width::One { 1 } else { self.policy.threads }
    }

    pub fn width_of(&self, threads: usize) -> Width {
        if threads < self.policy.threads { Width::One } else { Width::All }
    }

    /// How many of its batches compute side by side.
    pub fn concurrency(&self, cores: usize) -> usize {
        match self.policy.is_elastic {
            true if self.tuner.is_brief() => 1,
            true if self.tuner.leaves_half() => (cores / 2 / self.threads()).max(1),
            true => (cores / self.threads()).max(1),
            false => self.policy.concurrency,
        }
    }

    /// After a change to the tuner.
    pub fn follow_tuner(&mut self) {
        if std::mem::replace(&mut self.width, self.tuner.width()) != self.width {
            let factor = EFFICIENCY * self.policy.threads as f64;
            let other = self.other_costs.get_or_insert_with(|| self.costs.scaled(factor));
            std::mem::swap(&mut self.costs, other);
        }
    }

    pub fn lanes(&self) -> impl Iterator<Item = &Lane<T>> {
        self.groups.iter().flat_map(|group| &group.lanes)
    }

    pub fn push(
        &mut self,
        request: T,
        work: Work,
        urgency: &Urgency,
        share: SharePath,
        since: Instant,
    ) {
        let Urgency { owner, priority, deadline, stream, .. } = *urgency;
        let (rows, bytes_each, mut class) = match work {
            Work::Whole { bytes } => (None, bytes, None),
            Work::Rows { count, bytes_each, class } => {
                (Some(0..count), bytes_each, (count > 0).then_some(class))
            }
        };
        let (connection, is_suspect) = (owner.connection(), owner.is_suspect);
        if let Some(class) = class.as_mut().filter(|_| is_suspect) {
            class.extend([usize::MAX, connection as usize]);
        }
        let at = self.groups.iter().position(|group| group.class == class).unwrap_or_else(|| {
            self.groups.push(Group {
                class,
                lanes: std::mem::take(&mut self.spare_lanes),
                rows: 0,
            });
            self.groups.len() - 1
        });
        let Group { lanes, rows: total, .. } = &mut self.groups[at];
        let is_own = |lane: &Lane<T>| (lane.connection, lane.priority) == (connection, priority);
        let at = lanes.iter().position(is_own).unwrap_or_else(|| {
            let entries = self.spare_entries.pop().unwrap_or_default();
            lanes.push(Lane { connection, priority, share, is_suspect, entries });
            lanes.len() - 1
        });
        // Its weight may have been changed.
        lanes[at].share = share;
        let entry = Entry { request, rows, bytes_each, since, deadline, stream };
        *total += entry.len();
        let entries = &mut lanes[at].entries;
        entries.insert(entries.partition_point(|entry| entry.since <= since), entry);
        self.len += 1;
        self.forecast.note_arrival(urgency.arrived);
        self.next_deadline = earliest(self.next_deadline, deadline);
    }

    /// Why a request that would take the place of one from `since` cannot meet its deadline.
    pub fn refusal(
        &self,
        work: &Work,
        urgency: &Urgency,
        since: Instant,
        cores: usize,
    ) -> Option<Refusal> {
        let now = urgency.arrived.max(since);
        let left = urgency.deadline?.checked_duration_since(now)?;
        let (Policy { max_batch, split, .. }, concurrency) = (self.policy, self.concurrency(cores));
        let (rows, bytes_each, class, max_batch) = match *work {
            Work::Whole { bytes } => (1, bytes, None, 1),
            Work::Rows { count: 0, .. } => return None,
            Work::Rows { count, bytes_each, ref class } => {
                let piece = if self.splits_by_time() { max_batch.max(count) } else { max_batch };
                (count, bytes_each, Some(class), piece)
            }
        };
        let (recent, capacity) =
            (self.costs.recent(bytes_each)?, Capacity { max_batch, concurrency });
        let group = self.groups.iter().find(|group| group.class.as_ref() == class);
        if recent.is_ample(left, rows + group.map_or(0, |group| group.rows), capacity) {
            return None;
        }
        // Only its own lane is sure to go first. The shares may put it before any other.
        let own = (urgency.owner.connection(), urgency.priority);
        let lanes = group.into_iter().flat_map(|group| &group.lanes);
        let counted = |rows: usize| if split != Split::Never { rows } else { rows.min(max_batch) };
        let ahead = (lanes.filter(|lane| (lane.connection, lane.priority) == own))
            .flat_map(|lane| &lane.entries)
            .filter(|entry| entry.since <= since && entry.bytes_each >= bytes_each)
            .map(|entry| (counted(entry.len()), entry.deadline));
        recent.refusal(counted(rows), ahead, capacity, now, left)
    }

    /// Nothing is learned from a batch that `has_failed`.
    pub fn note_run(&mut self, run: Measurement, outcome: &Outcome, has_failed: bool) {
        let (Measurement { bytes_each, rows, .. }, now) = (run, outcome.ended);
        self.running_rows -= rows;
        if !has_failed {
            let other = self.other_costs.as_mut().filter(|_| outcome.width != self.width);
            other.unwrap_or(&mut self.costs).learn(run);
            self.tuner.learn(outcome);
            self.follow_tuner();
        }
        if self.policy.max_wait.is_none() && self.policy.max_batch > 1 {
            let worth = Duration::try_from_secs_f64(self.costs.fixed_part(bytes_each) / 2.0);
            self.forecast.note_answers(outcome.served, worth.unwrap_or_default(), now);
        }
    }

    /// Takes out what no engine has yet of the matching requests: one connection's, or anyone's.
    pub fn withdraw(&mut self, connection: Option<u64>, matches: impl Fn(&T) -> bool) -> Vec<T> {
        let removed = self.remove(connection, |entry| matches(&entry.request));
        removed.into_iter().map(|(request, _)| request).collect()
    }

    /// Takes out a stream's request, unless some of it has run, and gives its place too.
    pub fn withdraw_stream(
        &mut self,
        connection: u64,
        stream: u64,
        is_older: impl Fn(&T) -> bool,
    ) -> Option<(T, Instant)> {
        let is_whole = |entry: &Entry<T>| entry.rows.as_ref().is_none_or(|rows| rows.start == 0);
        self.remove(Some(connection), |entry| {
            entry.stream == Some(stream) && is_whole(entry) && is_older(&entry.request)
        })
        .pop()
    }

    pub fn expire(&mut self, now: Instant) -> Vec<T> {
        if self.next_deadline.is_none_or(|deadline| deadline > now) {
            return Vec::new();
        }
        let expired = self.remove(None, |entry| entry.deadline.is_some_and(|at| at <= now));
        let entries = self.lanes().flat_map(|lane| &lane.entries);
        self.next_deadline = entries.filter_map(|entry| entry.deadline).min();
        expired.into_iter().map(|(request, _)| request).collect()
    }

    /// For each group, the batch that it would send, or else when it will have one.
    pub fn candidates<'a>(
        &'a self,
        shares: &'a Shares,
        situation: &'a Situation,
    ) -> impl Iterator<Item = Result<Candidate, Instant>> {
        self.groups.iter().enumerate().filter_map(move |(at, group)| {
            let (lane, rank) = group.first_lane(
                shares,
                |lane| situation.relieves(lane.priority, lane.since()),
                |_| true,
            )?;
            let Lane { connection, share, priority, is_suspect, ref entries } = group.lanes[lane];
            let bytes_each = entries[0].bytes_each;
            let Size { rows, limit, trial, is_enough } = self.size(group, &entries[0], situation);
            let reason = match is_enough {
                true => Ok(BatchReason::Enough),
                false => self.departure(group, &entries[0], rows, situation),
            };
            Some(reason.map(|reason| Candidate {
                group: at,
                lane,
                rank,
                connection,
                share,
                priority,
                is_suspect,
                reason,
                bytes_each,
                rows,
                limit,
                trial,
                leaves_none: group.rows <= rows,
                estimate: self.costs.estimate(bytes_each, rows.min(group.rows)),
            }))
        })
    }

    pub fn has_full_batch(&self, situation: &Situation) -> bool {
        self.groups.iter().any(|group| {
            let first = &group.lanes[0].entries[0];
            let room = self.costs.room(first.bytes_each, &self.limits(group, first, situation));
            group.rows >= room.rows
                || (group.rows + 1).saturating_mul(first.bytes_each) > BATCH_BYTES
        })
    }

    fn limits(&self, group: &Group<T>, first: &Entry<T>, situation: &Situation) -> Limits {
        let most = if group.class.is_some() { self.policy.max_batch } else { 1 };
        let fewest = if self.policy.split != Split::Never { 1 } else { first.len().min(most) };
        let budget = self.policy.budget().map(|budget| budget.as_secs_f64());
        // Where each who waits has one row for this batch, a cut only makes some wait for the next.
        let is_crowd =
            situation.may_wait && self.policy.is_elastic && group.rows == group.lanes.len();
        let slice = situation.slice.map(|it| if is_crowd { it * f64::from(LONG) } else { it });
        Limits { slice, budget, fewest, most }
    }

    /// Only a limit splits a request. The tuner does not.
    fn size(&self, group: &Group<T>, first: &Entry<T>, situation: &Situation) -> Size {
        let (bytes_each, limits) = (first.bytes_each, self.limits(group, first, situation));
        let room = self.costs.room(bytes_each, &limits);
        if let Some(rows) = self.large_piece(first, &limits).filter(|_| room.rows == limits.most) {
            return Size { rows, limit: room.seconds, trial: None, is_enough: false };
        }
        let is_tuned = self.policy.max_wait.is_none();
        let could_take = room.rows.min(group.rows);
        let best = (is_tuned && first.len() < could_take).then(|| {
            let spare = self.forecast.lull.as_secs_f64();
            self.costs.best_rows(bytes_each, group.rows, room.rows, spare).max(first.len())
        });
        let best = best.filter(|&best| best < could_take);
        // A limit that leaves no room to double the best batch may be what hides a better one.
        let is_limited = best.is_none_or(|best| 2 * best > room.rows && group.rows > room.rows);
        let of_limit = is_limited.then(|| self.costs.trial(bytes_each, &limits, &room)).flatten();
        let (trial, fits, mut wanted) = match (of_limit, best) {
            (Some((trial, rows)), _) => (Some(trial), rows, rows),
            (None, Some(best)) if self.costs.is_due(bytes_each, Trial::Larger(best)) => {
                (Some(Trial::Larger(best)), room.rows, LEAP * best)
            }
            (None, best) => (None, room.rows, best.unwrap_or(room.rows)),
        };
        let concurrency = self.concurrency(situation.cores);
        if is_tuned && concurrency > 1 {
            let coming = self.forecast.more_by(situation.now).map_or(0, |_| self.forecast.awaited);
            let even_part = (group.rows + self.running_rows + coming).div_ceil(concurrency);
            wanted = wanted.min(even_part.max(first.len()));
        }
        let is_enough = wanted < fits.min(group.rows);
        Size { rows: if is_enough { wanted } else { fits }, limit: room.seconds, trial, is_enough }
    }

    fn splits_by_time(&self) -> bool {
        matches!(self.policy.split, Split::ByTime | Split::ByTimeInBuckets)
    }

    /// The rows of a request with more than `max_batch` that may go at once.
    fn large_piece(&self, first: &Entry<T>, limits: &Limits) -> Option<usize> {
        let (bytes_each, fewest) = (first.bytes_each, limits.most);
        if first.len() <= fewest || !self.splits_by_time() || !self.costs.knows(bytes_each) {
            return None;
        }
        let most = first.len().min(BATCH_BYTES / bytes_each.max(1)).max(fewest);
        let seconds = limits.slice.into_iter().chain(limits.budget).fold(LONE_PIECE, f64::min);
        let time = |rows| self.costs.estimate(bytes_each, rows);
        let rows = Limits { fewest, most, ..*limits }.rows_within(seconds, &time);
        let rows = if self.policy.split == Split::ByTime { rows } else { 1 << rows.ilog2() };
        (rows > fewest).then_some(rows)
    }

    /// Why the group leaves now, or else when it will.
    fn departure(
        &self,
        group: &Group<T>,
        first: &Entry<T>,
        room: usize,
        &Situation { now, may_wait, .. }: &Situation,
    ) -> Result<BatchReason, Instant> {
        let Policy { max_batch, max_wait, .. } = self.policy;
        let expected = self.forecast.more_by(now).filter(|_| may_wait && self.groups.len() == 1);
        let would_wait = max_wait.map_or(expected.is_some(), |wait| !wait.is_zero());
        let longest = max_wait.into_iter().chain(self.policy.budget()).min();
        let due = |entry: &Entry<T>| {
            let waited = earliest(longest.map(|wait| entry.since + wait), expected).unwrap_or(now);
            // Half of a short timeout is kept for the run itself.
            match entry
                .deadline
                .map(|deadline| entry.since + deadline.duration_since(entry.since) / 2)
            {
                Some(at) if at < waited => (at, BatchReason::Deadline),
                _ => (waited, BatchReason::Waited),
            }
        };
        match (&group.class, &first.rows) {
            (None, None) => Ok(BatchReason::Unbatched),
            (None, Some(_)) => Ok(BatchReason::Empty),
            _ if room < max_batch && group.rows + usize::from(would_wait) > room => {
                Ok(BatchReason::Capped)
            }
            _ if group.rows >= max_batch || group.rows * first.bytes_each > BATCH_BYTES => {
                Ok(BatchReason::Full)
            }
            _ if !would_wait => Ok(BatchReason::Idle),
            _ if self.is_closed => Ok(BatchReason::Draining),
            _ => {
                let entries = group.lanes.iter().flat_map(|lane| &lane.entries);
                let (at, reason) = entries.map(due).min_by_key(|&(at, _)| at).unwrap_or(due(first));
                if at <= now { Ok(reason) } else { Err(at) }
            }
        }
    }

    /// Fills the batch in the order of the shares, which are charged row by row. After the first
    /// request, `may_join` has a say.
    pub fn take(
        &mut self,
        chosen: &Candidate,
        shares: &mut Shares,
        may_join: impl Fn(&Shares, &Lane<T>) -> bool,
        parts: &mut Vec<Part<T>>,
        payers: &mut Payers,
    ) -> Taken {
        self.forecast.note_batch();
        let left_other_shapes = self.groups.len() > 1;
        let group = &mut self.groups[chosen.group];
        let row_cost = chosen.estimate / chosen.rows.min(group.rows) as f64;
        let (mut next, mut taken, mut bytes_each) = (Some(chosen.lane), 0, chosen.bytes_each);
        while let Some(at) = next {
            let lane = &mut group.lanes[at];
            bytes_each = bytes_each.max(lane.entries[0].bytes_each);
            let part = match &mut lane.entries[0] {
                Entry { request, rows: Some(rows), .. }
                    if rows.len() > chosen.rows && self.policy.split != Split::Never =>
                {
                    let piece = rows.start..rows.start + chosen.rows;
                    rows.start = piece.end;
                    Part { request: request.clone(), rows: Some(piece) }
                }
                _ => {
                    let Some(Entry { request, rows, .. }) = lane.entries.pop_front() else { break };
                    self.len -= 1;
                    Part { request, rows }
                }
            };
            let rows = len(&part.rows);
            parts.push(part);
            (taken, group.rows) = (taken + rows, group.rows - rows);
            shares.charge(&lane.share, row_cost * rows as f64);
            match payers.last_mut() {
                Some((share, paid)) if *share == lane.share => *paid += rows,
                _ => payers.push((lane.share, rows)),
            }
            if lane.entries.is_empty() {
                let entries = group.lanes.swap_remove(at).entries;
                if self.spare_entries.len() < SPARES && entries.capacity() <= SPARES {
                    self.spare_entries.push(entries);
                }
            }
            let fits = |entry: &Entry<T>| {
                let rows = taken + entry.len();
                rows <= chosen.rows && rows * bytes_each.max(entry.bytes_each) <= BATCH_BYTES
            };
            let repays_padding = |entry: &Entry<T>| {
                let estimate = |bytes_each, rows| self.costs.estimate(bytes_each, rows);
                entry.bytes_each == bytes_each || self.policy.max_wait.is_some() || {
                    let together = estimate(bytes_each.max(entry.bytes_each), taken + entry.len());
                    let apart =
                        estimate(bytes_each, taken) + estimate(entry.bytes_each, entry.len());
                    together <= chosen.limit.map_or(apart, |limit| limit.min(apart))
                }
            };
            next = (taken < chosen.rows)
                .then(|| group.first_lane(shares, |_| false, repays_padding))
                .flatten()
                .map(|(at, _)| at)
                .filter(|&at| {
                    fits(&group.lanes[at].entries[0]) && may_join(shares, &group.lanes[at])
                });
        }
        self.running_rows += taken;
        let left_backlog = group.lanes.iter().any(|lane| lane.connection == chosen.connection);
        if group.lanes.is_empty() {
            self.spare_lanes = self.groups.swap_remove(chosen.group).lanes;
        }
        let trial =
            chosen.trial.filter(|&trial| !matches!(trial, Trial::Larger(usual) if taken <= usual));
        trial.into_iter().for_each(|trial| self.costs.note_trial(chosen.bytes_each, trial));
        let (reason, is_trial) = (chosen.reason, trial.is_some());
        Taken { reason, left_other_shapes, row_cost, left_backlog, bytes_each, is_trial }
    }

    fn remove(
        &mut self,
        connection: Option<u64>,
        matches: impl Fn(&Entry<T>) -> bool,
    ) -> Vec<(T, Instant)> {
        let mut removed = Vec::new();
        for Group { lanes, rows, .. } in &mut self.groups {
            for lane in
                lanes.iter_mut().filter(|lane| connection.is_none_or(|id| id == lane.connection))
            {
                lane.entries.retain(|entry| {
                    let goes = matches(entry);
                    if goes {
                        *rows -= entry.len();
                        removed.push((entry.request.clone(), entry.since));
                    }
                    !goes
                });
            }
            lanes.retain(|lane| !lane.entries.is_empty());
        }
        self.groups.retain(|group| !group.lanes.is_empty());
        self.len -= removed.len();
        removed
    }
}

impl<T> Group<T> {
    fn first_lane(
        &self,
        shares: &Shares,
        is_relieved: impl Fn(&Lane<T>) -> bool,
        is_eligible: impl Fn(&Entry<T>) -> bool,
    ) -> Option<(usize, Rank)> {
        let rank = |lane: &Lane<T>| match is_relieved(lane) {
            true => Rank::of_relief(lane.since()),
            false => Rank::new(shares, &lane.share, lane.priority, lane.since()),
        };
        let lanes = self.lanes.iter().enumerate().filter(|(_, lane)| is_eligible(&lane.entries[0]));
        rank::first(lanes.map(|(at, lane)| (at, rank(lane))), |&(_, rank)| rank)
    }
}

impl<T> Lane<T> {
    pub fn since(&self) -> Instant {
        self.entries[0].since
    }
}

impl<T> Entry<T> {
    fn len(&self) -> usize {
        len(&self.rows)
    }
}

fn len(rows: &Option<Range<usize>>) -> usize {
    rows.as_ref().map_or(1, Range::len).max(1)
}
