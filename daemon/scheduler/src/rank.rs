//! Whose turn it is.

use std::cmp::Reverse;
use std::time::Instant;

use super::shares::{Lead, SharePath, Shares};

/// The lowest goes first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Rank {
    priority: Reverse<i64>,
    lead: Lead,
    pub since: Instant,
}

/// The state of the whole device, as one decision sees it.
#[derive(Clone, Copy)]
pub struct Situation {
    pub now: Instant,
    pub cores: usize,
    /// In seconds. `None` unless clients compete.
    pub slice: Option<f64>,
    /// Clients compete, and for one model only, so a batch may wait for those that it expects.
    pub may_wait: bool,
    /// The highest priority that is present, if a lower one is waiting.
    pub top: Option<i32>,
    /// When the oldest request below `top` came, if those have been passed over for long enough.
    pub relieved: Option<Instant>,
}

impl Rank {
    pub fn new(shares: &Shares, share: &SharePath, priority: i32, since: Instant) -> Self {
        Self { priority: Reverse(priority.into()), lead: shares.lead(share), since }
    }

    /// Before all others, and oldest first, so that the lowest priority gets its turn too.
    pub fn of_relief(since: Instant) -> Self {
        Self { priority: Reverse(i64::MAX), lead: Lead::default(), since }
    }

    pub fn is_relief(&self) -> bool {
        self.priority.0 == i64::MAX
    }
}

impl Situation {
    pub fn relieves(&self, priority: i32, since: Instant) -> bool {
        self.relieved == Some(since) && self.top.is_some_and(|top| priority < top)
    }
}

/// The item of the lowest rank.
pub fn first<T>(items: impl Iterator<Item = T>, rank: impl Fn(&T) -> Rank) -> Option<T> {
    items.reduce(|best, item| if rank(&item) < rank(&best) { item } else { best })
}
