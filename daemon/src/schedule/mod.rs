//! One model's queue, which decides what runs together and when.
//!
//! It does no I/O and reads no clock: the caller brings the time, so tests run it on virtual time.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use pillion_protocol::BatchReason;
use smallvec::SmallVec;

/// No request joins a batch whose inputs it would take past this. Beyond it, gathering costs more
/// than batching saves.
pub const BATCH_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub max_batch: usize,
    pub max_wait: Duration,
}

/// Requests share a batch only if their classes are equal.
pub type Class = SmallVec<[usize; 12]>;

pub enum Work {
    /// Runs alone, and is never split.
    Whole,
    Rows {
        count: usize,
        bytes_each: usize,
        class: Class,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Urgency {
    pub priority: i32,
    pub arrived: Instant,
    pub deadline: Option<Instant>,
}

/// A request's share of a batch.
#[derive(Debug)]
pub struct Part<T> {
    pub request: T,
    /// `None` for [`Work::Whole`].
    pub rows: Option<Range<usize>>,
}

#[derive(Debug)]
pub struct Batch<T> {
    pub parts: Vec<Part<T>>,
    pub reason: BatchReason,
}

/// What a free engine should do.
#[derive(Debug)]
pub enum Step<T> {
    Run(Batch<T>),
    /// Fail these, and ask again.
    Expired(Vec<T>),
    /// Ask again then, or when a request arrives.
    WaitUntil(Instant),
    Idle,
    /// The queue is closed and empty.
    Stop,
}

struct Entry<T> {
    request: T,
    /// Those not yet handed out.
    rows: Option<Range<usize>>,
    bytes_each: usize,
    urgency: Urgency,
}

/// The entries of one class, most urgent first. Those of no class each run alone.
struct Group<T> {
    class: Option<Class>,
    entries: VecDeque<Entry<T>>,
}

pub struct Queue<T> {
    policy: Policy,
    /// None is empty.
    groups: Vec<Group<T>>,
    /// The buffer of the last group that emptied, for the next one.
    spare: VecDeque<Entry<T>>,
    /// No entry's deadline is earlier.
    next_deadline: Option<Instant>,
    is_closed: bool,
}

impl<T: Clone> Queue<T> {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            groups: Vec::new(),
            spare: VecDeque::new(),
            next_deadline: None,
            is_closed: false,
        }
    }

    pub fn len(&self) -> usize {
        self.groups.iter().map(|group| group.entries.len()).sum()
    }

    /// Gives the request back if the queue is closed.
    pub fn push(&mut self, request: T, work: Work, urgency: Urgency) -> Result<(), T> {
        if self.is_closed {
            return Err(request);
        }
        let (rows, bytes_each, class) = match work {
            Work::Whole => (None, 0, None),
            Work::Rows { count, bytes_each, class } => {
                (Some(0..count), bytes_each, (count > 0).then_some(class))
            }
        };
        let at = self.groups.iter().position(|group| group.class == class).unwrap_or_else(|| {
            self.groups.push(Group { class, entries: std::mem::take(&mut self.spare) });
            self.groups.len() - 1
        });
        let entries = &mut self.groups[at].entries;
        let place = entries.partition_point(|entry| entry.urgency.priority >= urgency.priority);
        entries.insert(place, Entry { request, rows, bytes_each, urgency });
        self.next_deadline = self.next_deadline.into_iter().chain(urgency.deadline).min();
        Ok(())
    }

    /// Takes no more requests, and lets those that it has leave without waiting.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    /// Takes out whatever has not yet been handed to an engine of the requests that `matches`.
    pub fn withdraw(&mut self, matches: impl Fn(&T) -> bool) -> Vec<T> {
        self.remove(|entry| matches(&entry.request))
    }

    pub fn next(&mut self, now: Instant) -> Step<T> {
        if self.next_deadline.is_some_and(|deadline| deadline <= now) {
            let expired = self.remove(|entry| entry.urgency.deadline.is_some_and(|at| at <= now));
            if !expired.is_empty() {
                return Step::Expired(expired);
            }
        }
        let mut wake: Option<Instant> = None;
        let ready = self.groups.iter().enumerate().filter_map(|(at, group)| {
            let (count, is_full) = group.next_batch(self.policy.max_batch);
            match self.departure(group, is_full, now) {
                Ok(reason) => Some((at, count, reason)),
                Err(due) => {
                    wake = Some(wake.map_or(due, |wake| wake.min(due)));
                    None
                }
            }
        });
        let most_urgent = ready.min_by_key(|&(at, ..)| {
            let Urgency { priority, arrived, .. } = self.groups[at].entries[0].urgency;
            (Reverse(priority), arrived)
        });
        match (most_urgent, wake) {
            (Some((at, count, reason)), _) => {
                Step::Run(Batch { parts: self.take(at, count), reason })
            }
            (None, Some(due)) => Step::WaitUntil(due),
            (None, None) if self.is_closed => Step::Stop,
            (None, None) => Step::Idle,
        }
    }

    /// Why the group leaves now, or else when it will.
    fn departure(
        &self,
        group: &Group<T>,
        is_full: bool,
        now: Instant,
    ) -> Result<BatchReason, Instant> {
        let max_wait = self.policy.max_wait;
        let due = |entry: &Entry<T>| {
            let Urgency { arrived, deadline, .. } = entry.urgency;
            // Half of a short timeout is kept for the run itself.
            match deadline.map(|deadline| deadline.duration_since(arrived) / 2) {
                Some(patience) if patience < max_wait => {
                    (arrived + patience, BatchReason::Deadline)
                }
                _ => (arrived + max_wait, BatchReason::Waited),
            }
        };
        let first = &group.entries[0];
        match (&group.class, &first.rows) {
            (None, None) => Ok(BatchReason::Unbatched),
            (None, Some(_)) => Ok(BatchReason::Empty),
            _ if is_full => Ok(BatchReason::Full),
            _ if max_wait.is_zero() => Ok(BatchReason::Idle),
            _ if self.is_closed => Ok(BatchReason::Draining),
            _ => {
                let earliest = group.entries.iter().map(due).min_by_key(|&(at, _)| at);
                let (at, reason) = earliest.unwrap_or_else(|| due(first));
                if at <= now { Ok(reason) } else { Err(at) }
            }
        }
    }

    fn take(&mut self, at: usize, count: usize) -> Vec<Part<T>> {
        let entries = &mut self.groups[at].entries;
        let first = &mut entries[0];
        if let Some(rows) = first.rows.as_mut().filter(|rows| rows.len() > self.policy.max_batch) {
            let piece = rows.start..rows.start + self.policy.max_batch;
            rows.start = piece.end;
            return vec![Part { request: first.request.clone(), rows: Some(piece) }];
        }
        let parts = entries
            .drain(..count)
            .map(|Entry { request, rows, .. }| Part { request, rows })
            .collect();
        if entries.is_empty() {
            self.spare = self.groups.swap_remove(at).entries;
        }
        parts
    }

    fn remove(&mut self, matches: impl Fn(&Entry<T>) -> bool) -> Vec<T> {
        let mut removed = Vec::new();
        for group in &mut self.groups {
            group.entries.retain(|entry| {
                let goes = matches(entry);
                removed.extend(goes.then(|| entry.request.clone()));
                !goes
            });
        }
        self.groups.retain(|group| !group.entries.is_empty());
        let entries = self.groups.iter().flat_map(|group| &group.entries);
        self.next_deadline = entries.filter_map(|entry| entry.urgency.deadline).min();
        removed
    }
}

impl<T> Group<T> {
    /// How many entries the next batch takes from the front, and whether it has no room for more.
    fn next_batch(&self, max_batch: usize) -> (usize, bool) {
        if self.class.is_none() {
            return (1, true);
        }
        let (mut rows, mut bytes) = (0, 0);
        for (count, entry) in self.entries.iter().enumerate() {
            let added = entry.rows.as_ref().map_or(0, Range::len);
            rows += added;
            bytes += added * entry.bytes_each;
            if rows > max_batch || bytes > BATCH_BYTES {
                return (count.max(1), true);
            }
        }
        (self.entries.len(), rows == max_batch)
    }
}
