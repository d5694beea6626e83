//! How much of a device each user, container, process and connection has had.
//!
//! It is start-time fair queueing at each level. A node's clock goes forward by the device time
//! that it uses, over its weight, and the sibling whose clock is furthest behind goes next. No clock
//! stays behind that of the sibling served last, so time spent idle earns nothing.
//!
//! A batch is charged its estimate when it starts, so that the next choice knows of it, and is
//! corrected when it ends.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use slab::Slab;

use super::Owner;

const LEVELS: usize = 4;
/// Until then, a client that leaves and comes back still owes what it had used.
const REMEMBERED: Duration = Duration::from_secs(10);
/// Use of the device fades over about this many seconds of its time.
const LATELY: f64 = 1.0;
/// Backlogged siblings differ by less than this, however their turns fall.
const FAR_LESS: f64 = 0.5;

/// How far each of an owner's nodes is ahead of its siblings, in weighted seconds.
pub type Lead = [f64; LEVELS];

/// An owner's nodes, and how fast their clocks go.
#[derive(Clone, Copy, PartialEq)]
pub struct SharePath {
    nodes: [usize; LEVELS],
    rates: [f64; LEVELS],
}

struct Node {
    clock: f64,
    /// The clock of the child that was served last, when that began.
    floor: f64,
    /// How far it may stay behind its siblings, since that much of a charge was given back.
    refund: f64,
    used: Instant,
    /// Its recent time over its weight, in the unit of [`Shares::inflation`].
    usage: f64,
    /// The greatest `usage` among its children.
    busiest: f64,
}

#[derive(Default)]
pub struct Shares {
    nodes: Slab<Node>,
    by_id: HashMap<u64, usize>,
    /// For the users.
    floor: f64,
    busiest: f64,
    /// A second now counts as `1 + inflation`, which fades all earlier use without touching it.
    inflation: f64,
    kept_at_last_sweep: usize,
}

impl SharePath {
    /// Whether time that `other` uses counts against this share in its race with `rival`.
    pub fn sides_with(&self, other: &Self, rival: &Self) -> bool {
        self.parting(rival).is_some_and(|level| self.nodes[level] == other.nodes[level])
    }

    fn parting(&self, other: &Self) -> Option<usize> {
        (0..LEVELS).find(|&level| self.nodes[level] != other.nodes[level])
    }
}

impl Shares {
    pub fn path_of(&mut self, owner: &Owner, now: Instant) -> SharePath {
        let nodes = owner.path.map(|id| {
            let node =
                Node { clock: 0.0, floor: 0.0, refund: 0.0, used: now, usage: 0.0, busiest: 0.0 };
            let new = || self.nodes.insert(node);
            let at = *self.by_id.entry(id).or_insert_with(new);
            self.nodes[at].used = now;
            at
        });
        let rate = owner.weight.recip();
        SharePath { nodes, rates: [owner.user_weight.recip(), rate, rate, rate] }
    }

    pub fn lead(&self, share: &SharePath) -> Lead {
        let mut floor = self.floor;
        share.nodes.map(|at| {
            let node = &self.nodes[at];
            (node.clock - std::mem::replace(&mut floor, node.floor)).max(0.0)
        })
    }

    /// The device time that `share` has had beyond its share, against `rival`.
    pub fn excess(&self, share: &SharePath, rival: &SharePath) -> f64 {
        let parting = share.parting(rival);
        parting.map_or(0.0, |at| (self.lead(share)[at] - self.lead(rival)[at]) / share.rates[at])
    }

    /// Brings up those who are behind `share`, and have not been waiting.
    pub fn level_with(&mut self, share: &SharePath) {
        let clocks = share.nodes.map(|at| self.nodes[at].clock);
        self.floor = self.floor.max(clocks[0]);
        for (&parent, &clock) in share.nodes.iter().zip(&clocks[1..]) {
            let floor = &mut self.nodes[parent].floor;
            *floor = floor.max(clock);
        }
    }

    pub fn charge(&mut self, share: &SharePath, seconds: f64) {
        let mut floor = self.floor;
        for (&at, rate) in share.nodes.iter().zip(share.rates) {
            let node = &mut self.nodes[at];
            let least = std::mem::replace(&mut floor, node.floor);
            node.clock = node.clock.max(least - node.refund) + seconds * rate;
            node.refund = (least - node.clock).max(0.0);
        }
    }

    /// Changes an earlier charge by `seconds`.
    pub fn correct(&mut self, share: &SharePath, seconds: f64) {
        for (&at, rate) in share.nodes.iter().zip(share.rates) {
            let node = &mut self.nodes[at];
            node.clock += seconds * rate;
            node.refund -= seconds.min(0.0) * rate;
        }
    }

    /// For [`Shares::is_below_share`]. The clocks cannot tell that, as idle time earns nothing.
    pub fn note_use(&mut self, share: &SharePath, seconds: f64) {
        let unit = 1.0 + self.inflation;
        self.inflation += unit * seconds / LATELY;
        let mut child: f64 = 0.0;
        for (&at, rate) in share.nodes.iter().zip(share.rates).rev() {
            let node = &mut self.nodes[at];
            node.usage += unit * seconds * rate;
            node.busiest = node.busiest.max(std::mem::replace(&mut child, node.usage));
        }
        self.busiest = self.busiest.max(child);
        if self.inflation > 1e30 {
            let unit = std::mem::take(&mut self.inflation);
            self.busiest /= unit;
            for (_, node) in &mut self.nodes {
                (node.usage, node.busiest) = (node.usage / unit, node.busiest / unit);
            }
        }
    }

    /// Whether, at some level, it has lately had far less for its weight than a sibling has.
    pub fn is_below_share(&self, share: &SharePath) -> bool {
        let mut busiest = self.busiest;
        share.nodes.iter().any(|&at| {
            let node = &self.nodes[at];
            node.usage < FAR_LESS * std::mem::replace(&mut busiest, node.busiest)
        })
    }

    /// As [`Shares::is_below_share`], against `rival` alone.
    pub fn has_used_far_less(&self, share: &SharePath, rival: &SharePath) -> bool {
        let usage = |path: &SharePath, at: usize| self.nodes[path.nodes[at]].usage;
        share.parting(rival).is_some_and(|at| usage(share, at) < FAR_LESS * usage(rival, at))
    }

    /// The seconds that `share` must be charged to draw level with `rival`.
    pub fn time_to_catch_up(&self, share: &SharePath, rival: &SharePath) -> f64 {
        let clock = |path: &SharePath, at: usize| self.nodes[path.nodes[at]].clock;
        let gap = |at| (clock(rival, at) - clock(share, at)) / share.rates[at];
        share.parting(rival).map_or(f64::NEG_INFINITY, gap)
    }

    pub fn needs_sweep(&self) -> bool {
        self.nodes.len() > 2 * self.kept_at_last_sweep + 256
    }

    /// Forgets those who have been away, except for `taken`.
    pub fn sweep(&mut self, taken: impl Iterator<Item = SharePath>, now: Instant) {
        taken.flat_map(|share| share.nodes).for_each(|at| self.nodes[at].used = now);
        self.nodes.retain(|_, node| now.duration_since(node.used) < REMEMBERED);
        self.by_id.retain(|_, at| self.nodes.contains(*at));
        self.kept_at_last_sweep = self.nodes.len();
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.nodes.len()
    }
}
