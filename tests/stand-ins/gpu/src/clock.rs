//! A point in the work of several streams.

use std::collections::BTreeMap;

use crate::State;

/// How many pieces of each stream's work come before this point. It includes whatever those pieces
/// wait for in turn, so no chain of events ever needs following.
#[derive(Clone, Default)]
pub struct Clock(BTreeMap<usize, usize>);

impl Clock {
    pub fn count(&self, stream: usize) -> usize {
        self.0.get(&stream).copied().unwrap_or(0)
    }

    pub fn advance(&mut self, stream: usize, count: usize) {
        self.0.insert(stream, count.max(self.count(stream)));
    }

    pub fn join(&mut self, other: &Clock) {
        other.0.iter().for_each(|(&stream, &count)| self.advance(stream, count));
    }
}

impl State {
    /// A stream is forgotten only once it has finished.
    pub fn has_reached(&self, clock: &Clock) -> bool {
        let mut counts = clock.0.iter();
        counts.all(|(name, &count)| {
            self.streams.get(name).is_none_or(|stream| stream.finished >= count)
        })
    }
}
