//! The memory that requests have lent to the daemon.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use pillion_protocol::wire::Extent;
use smallvec::SmallVec;

use crate::input::Held;
use crate::link::{Claim, Link};
use crate::response::Outputs;
use crate::sequence::SequenceId;

/// What the daemon may touch until it sends a request's last reply.
#[derive(Default)]
pub(crate) struct Loan {
    pub inputs: Vec<Held>,
    /// One for each output that was asked for by name, in that order.
    pub destinations: Vec<Option<Held>>,
    /// Where all of those lie, the destinations last.
    pub extents: SmallVec<[Extent; 4]>,
    pub bytes_copied: u64,
    /// Whether any of those is a copy of memory that the daemon cannot open.
    pub is_staged: bool,
    /// Whether some destinations are of a guessed size.
    pub may_move: bool,
    /// A request that is held may outlive its `Model`.
    pub _model: Option<Arc<Claim>>,
    /// Likewise.
    pub sequence: Option<Arc<SequenceId>>,
    /// For a prepared call, whose every run shares the loan.
    pub kept: Option<Kept>,
    /// What each of its responses has, if every output has a destination.
    pub bound_outputs: Option<Arc<Outputs>>,
}

/// The daemon keeps a prepared call for as long as this lives.
pub(crate) struct Kept {
    pub link: Weak<Link>,
    pub id: u64,
}

/// The extents that the daemon may still write, by region and offset, with their ends and requests.
#[derive(Default)]
pub(crate) struct Writes(BTreeMap<(u64, u64), (u64, u64)>);

impl Loan {
    pub fn held(&self) -> impl Iterator<Item = &Held> {
        self.inputs.iter().chain(self.destinations.iter().flatten())
    }

    /// 0 outside any sequence.
    pub fn sequence_id(&self) -> u64 {
        self.sequence.as_ref().map_or(0, |sequence| sequence.id)
    }

    fn written(&self) -> impl Iterator<Item = &Extent> {
        self.extents.iter().skip(self.inputs.len()).filter(|extent| extent.size() > 0)
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        if let Some(link) = Link::if_own(&self.link) {
            link.outbox.lock().forget_call(self.id);
        }
    }
}

impl Writes {
    pub fn add(&mut self, id: u64, loan: &Loan) {
        self.0.extend(loan.written().map(|extent| {
            ((extent.region(), extent.offset()), (extent.offset() + extent.size(), id))
        }));
    }

    pub fn remove(&mut self, loan: &Loan) {
        loan.written().for_each(|extent| _ = self.0.remove(&(extent.region(), extent.offset())));
    }

    /// A request that may still write some of the memory of `loan`.
    pub fn writer_of(&self, loan: &Loan) -> Option<u64> {
        if self.0.is_empty() {
            return None;
        }
        loan.extents.iter().filter(|extent| extent.size() > 0).find_map(|extent| {
            let (region, start) = (extent.region(), extent.offset());
            let (_, &(end, id)) =
                self.0.range((region, 0)..(region, start + extent.size())).next_back()?;
            (end > start).then_some(id)
        })
    }
}
