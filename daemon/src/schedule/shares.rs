//! How much of a device each user, container, process and connection has had.
//!
//! It is start-time fair queueing at each level. A node's clock goes forward by the device time
//! that it uses, over its weight, and the sibling whose clock is furthest behind goes next. No clock
//! stays behind that of the sibling served last, so time spent idle earns nothing.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use slab::Slab;

use super::Owner;

const LEVELS: usize = 4;
/// Until then, a client that leaves and comes back still owes what it had used.
const REMEMBERED: Duration = Duration::from_secs(10);

/// How far each of an owner's nodes is ahead of its siblings, in weighted seconds.
pub type Lead = [f64; LEVELS];

/// An owner's nodes, and how fast their clocks go.
#[derive(Clone, Copy, PartialEq)]
pub struct Seat {
    nodes: [usize; LEVELS],
    rates: [f64; LEVELS],
}

struct Node {
    clock: f64,
    /// The clock of the child that was served last, when that began.
    floor: f64,
    used: Instant,
}

#[derive(Default)]
pub struct Shares {
    nodes: Slab<Node>,
    by_id: HashMap<u64, usize>,
    /// For the users.
    floor: f64,
    kept_at_last_sweep: usize,
}

impl Seat {
    /// Whether time that `other` uses counts against this seat in its race with `rival`.
    pub fn sides_with(&self, other: &Self, rival: &Self) -> bool {
        self.parting(rival).is_some_and(|level| self.nodes[level] == other.nodes[level])
    }

    fn parting(&self, other: &Self) -> Option<usize> {
        (0..LEVELS).find(|&level| self.nodes[level] != other.nodes[level])
    }
}

impl Shares {
    pub fn seat(&mut self, owner: &Owner, now: Instant) -> Seat {
        let nodes = owner.path.map(|id| {
            let new = || self.nodes.insert(Node { clock: 0.0, floor: 0.0, used: now });
            let at = *self.by_id.entry(id).or_insert_with(new);
            self.nodes[at].used = now;
            at
        });
        let rate = owner.weight.recip();
        Seat { nodes, rates: [owner.user_weight.recip(), rate, rate, rate] }
    }

    pub fn lead(&self, seat: &Seat) -> Lead {
        let mut floor = self.floor;
        seat.nodes.map(|at| {
            let node = &self.nodes[at];
            (node.clock - std::mem::replace(&mut floor, node.floor)).max(0.0)
        })
    }

    /// The device time that `seat` has had beyond its share, against `rival`.
    pub fn excess(&self, seat: &Seat, rival: &Seat) -> f64 {
        let parting = seat.parting(rival);
        parting.map_or(0.0, |at| (self.lead(seat)[at] - self.lead(rival)[at]) / seat.rates[at])
    }

    /// Brings up those who are behind `seat`, and have not been waiting.
    pub fn level_with(&mut self, seat: &Seat) {
        let clocks = seat.nodes.map(|at| self.nodes[at].clock);
        self.floor = self.floor.max(clocks[0]);
        for (&parent, &clock) in seat.nodes.iter().zip(&clocks[1..]) {
            let floor = &mut self.nodes[parent].floor;
            *floor = floor.max(clock);
        }
    }

    pub fn charge(&mut self, seat: &Seat, seconds: f64) {
        let mut floor = self.floor;
        for (&at, rate) in seat.nodes.iter().zip(seat.rates) {
            let node = &mut self.nodes[at];
            node.clock = node.clock.max(std::mem::replace(&mut floor, node.floor)) + seconds * rate;
        }
    }

    /// Changes an earlier charge by `seconds`.
    pub fn correct(&mut self, seat: &Seat, seconds: f64) {
        for (&at, rate) in seat.nodes.iter().zip(seat.rates) {
            self.nodes[at].clock += seconds * rate;
        }
    }

    pub fn needs_sweep(&self) -> bool {
        self.nodes.len() > 2 * self.kept_at_last_sweep + 256
    }

    /// Forgets those who have been away, except for `taken`.
    pub fn sweep(&mut self, taken: impl Iterator<Item = Seat>, now: Instant) {
        taken.flat_map(|seat| seat.nodes).for_each(|at| self.nodes[at].used = now);
        self.nodes.retain(|_, node| now.duration_since(node.used) < REMEMBERED);
        self.by_id.retain(|_, at| self.nodes.contains(*at));
        self.kept_at_last_sweep = self.nodes.len();
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.nodes.len()
    }
}
