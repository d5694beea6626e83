//! Memory that a provider's function keeps after it has returned, which no later batch may use.
//!
//! A child of `fork` shares that memory and cannot be watched, so a fork counts as keeping all of it.

use std::mem;
use std::sync::{Arc, Weak};

use pillion_memory::{Bump, Span};

use crate::live_buffers;

/// After inputs were kept, so many batches get copies, and twice as many for each that still is.
const COPIED_BATCHES: u64 = 32;
const KEPT_OUTPUT_REGIONS: usize = 16;
const KEPT_OUTPUT_BYTES: usize = 256 << 20;

/// Each tensor that lies in shared memory holds a clone.
pub(crate) type Lease = Arc<()>;

/// Inputs that are kept cost the daemon their region, which is dearer than a copy. So a function
/// that keeps them is given copies for a while, and its regions grow as the logarithm of its calls.
#[derive(Default)]
pub(super) struct InputLoans {
    lease: Lease,
    /// [`live_buffers::children`] at the start of a loan, until its end.
    children: Option<u32>,
    kept: Vec<Weak<()>>,
    copies_left: u64,
}

/// Room for outputs on one device. A generator's variable holds each part until the next is made,
/// so a region that is kept is only set aside, and then takes turns with another.
#[derive(Default)]
pub(super) struct OutputRoom {
    pub bump: Bump,
    /// For what `bump` gives out.
    pub lease: Lease,
    /// The oldest first.
    kept: Vec<(u64, Span, Lease)>,
    children: u32,
}

impl InputLoans {
    /// `None` if this batch is to get copies.
    pub fn lend(&mut self) -> Option<&Lease> {
        if self.copies_left > 0 {
            self.copies_left -= 1;
            return None;
        }
        self.children = Some(live_buffers::children());
        Some(&self.lease)
    }

    /// Gives whether the inputs were kept. The batch itself must have been dropped.
    pub fn recall(&mut self) -> bool {
        let Some(children) = self.children.take() else { return false };
        let is_kept = is_held(&mut self.lease) || children != live_buffers::children();
        if is_kept {
            self.kept.retain(|lease| lease.strong_count() > 0);
            self.copies_left = COPIED_BATCHES << self.kept.len();
            self.kept.push(Arc::downgrade(&mem::take(&mut self.lease)));
        }
        is_kept
    }
}

impl OutputRoom {
    /// Whether so much is kept that further tensors which might be should lie elsewhere.
    pub fn is_crowded(&self) -> bool {
        let bytes: usize = self.kept.iter().map(|(_, span, _)| span.len()).sum();
        self.kept.len() >= KEPT_OUTPUT_REGIONS || bytes >= KEPT_OUTPUT_BYTES
    }

    /// Takes back all that is not kept, and gives the regions to release.
    pub fn reset(&mut self) -> Vec<u64> {
        let mut spent: Vec<_> = self.bump.reset().collect();
        let children = live_buffers::children();
        let has_forked = mem::replace(&mut self.children, children) != children;
        if has_forked || is_held(&mut self.lease) {
            let lease = mem::take(&mut self.lease);
            self.kept.extend(self.bump.pop().map(|(region, span)| (region, span, lease)));
        }
        let most = if has_forked { 0 } else { KEPT_OUTPUT_REGIONS };
        let excess = self.kept.len().saturating_sub(most);
        spent.extend(self.kept.drain(..excess).map(|(region, ..)| region));
        for (region, span, _) in self.kept.extract_if(.., |(.., lease)| !is_held(lease)) {
            match self.bump.is_empty() {
                true => self.bump.add(region, span),
                false => spent.push(region),
            }
        }
        spent
    }
}

/// Unlike a count, this orders the last holder's use before ours.
fn is_held(lease: &mut Lease) -> bool {
    Arc::get_mut(lease).is_none()
}
