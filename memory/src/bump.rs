//! Room for one batch's tensors, which is all given back at once.

use crate::{ALIGNMENT, Span};

const SMALLEST_REGION: usize = 1 << 20;

/// Hands out its newest region from the front. Once that holds a whole batch, it needs no other.
#[derive(Default)]
pub struct Bump {
    /// By id, the oldest first.
    regions: Vec<(u64, Span)>,
    /// Of the newest.
    used: usize,
}

impl Bump {
    /// Fails with the size of the region to add. The span holds whatever its last user left.
    pub fn take(&mut self, len: usize) -> Result<Span, usize> {
        let span = self.regions.last().and_then(|(_, span)| span.slice(self.used, len).ok());
        let had = self.regions.last().map_or(0, |(_, span)| span.len());
        let span = span.ok_or_else(|| {
            (self.used + len).max(2 * had).max(1).next_multiple_of(SMALLEST_REGION)
        })?;
        self.used += len.next_multiple_of(ALIGNMENT);
        Ok(span)
    }

    pub fn add(&mut self, region: u64, span: Span) {
        self.regions.push((region, span));
        self.used = 0;
    }

    pub fn is_empty(&self) -> bool {
        self.regions.is_empty()
    }

    /// Gives up the one region that [`Bump::reset`] has left.
    pub fn pop(&mut self) -> Option<(u64, Span)> {
        self.regions.pop()
    }

    /// Takes everything back, and gives the regions that it has outgrown.
    pub fn reset(&mut self) -> impl Iterator<Item = u64> {
        self.used = 0;
        self.regions.drain(..self.regions.len().saturating_sub(1)).map(|(region, _)| region)
    }
}
