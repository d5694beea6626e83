//! The memory under a tensor, and where it goes back to.

use std::sync::Arc;

use pillion_memory::sync::Mutex;
use pillion_memory::{Block, Span};
use pillion_protocol::wire;

use crate::link::Claim;
use crate::live_buffers::{self, ForkEpoch};

/// One client's outputs that are no longer in use. They ride on its next message.
///
/// Its address also tells one client's memory from another's.
pub(crate) type Returns = Arc<Mutex<Vec<wire::Extent>>>;

pub(crate) struct Buffer {
    pub span: Span,
    home: Home,
    epoch: ForkEpoch,
}

pub(crate) enum Home {
    /// The client's arena.
    Arena(Returns, Block),
    /// A region that a daemon granted, under the client's id for it.
    Granted { returns: Returns, extent: wire::Extent, _region: Arc<Claim> },
    /// The heap, which the daemon cannot see.
    Private,
}

impl Buffer {
    pub fn new(span: Span, home: Home) -> Arc<Self> {
        let buffer = Arc::new(Self { span, home, epoch: ForkEpoch::now() });
        if buffer.is_shared() {
            live_buffers::insert(&buffer);
        }
        buffer
    }

    fn is_shared(&self) -> bool {
        !matches!(self.home, Home::Private) && !self.span.is_empty()
    }

    /// Where the daemon at the end of `connection` finds this memory, if it can.
    pub fn extent(&self, connection: &Returns) -> Option<wire::Extent> {
        let (owner, extent) = match &self.home {
            Home::Arena(owner, block) => {
                let size = self.span.len() as u64;
                (owner, wire::Extent::new(block.region(), block.offset() as u64, size))
            }
            Home::Granted { returns, extent, .. } => (returns, *extent),
            Home::Private => return None,
        };
        Arc::ptr_eq(owner, connection).then_some(extent)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.epoch.is_inherited() {
            return std::mem::forget(std::mem::replace(&mut self.home, Home::Private));
        }
        if self.is_shared() {
            live_buffers::remove(&self.span);
        }
        if let Home::Granted { returns, extent, .. } = &self.home {
            returns.lock().push(*extent);
        }
    }
}
