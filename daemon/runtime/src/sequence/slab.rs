//! Memory for state. On a GPU, small tensors share allocations, since making one stalls its loop.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pillion_memory::device::Gpu;
use pillion_memory::{ALIGNMENT, QuotaGuard, Span};
use pillion_protocol::Result;
use pillion_tensor::memory_error;

use crate::quota::{Account, Holding, Resource};

const CHUNK_BYTES: usize = 1 << 20;

/// A chunk is freed with the last of its slots, unless it is the newest.
#[derive(Default)]
pub struct Slab(Mutex<Chunks>);

#[derive(Default)]
struct Chunks {
    all: Vec<Weak<Chunk>>,
    newest: Option<Arc<Chunk>>,
}

struct Chunk {
    whole: Span,
    slot_bytes: usize,
    free_offsets: Mutex<Vec<usize>>,
}

struct Slot {
    chunk: Arc<Chunk>,
    offset: usize,
    _holding: Holding,
}

impl Slab {
    /// It counts against `account` while it lives. On a GPU, it holds what its last user left.
    pub fn take(&self, gpu: Option<Gpu>, len: usize, account: &Arc<Account>) -> Result<Span> {
        let Some(gpu) = gpu else { return account.allocate(len) };
        let is_small = len <= CHUNK_BYTES / 2;
        let slot_bytes = if is_small { len.next_power_of_two().max(ALIGNMENT) } else { len };
        let holding = account.hold(&[(Resource::DeviceBytes, slot_bytes)])?;
        if !is_small {
            return Ok(gpu.allocate(len).map_err(memory_error)?.guarded_by(holding));
        }
        let (chunk, offset) = self.0.lock().free_slot(gpu, slot_bytes)?;
        let slot = Slot { chunk, offset, _holding: holding };
        Ok(slot.chunk.whole.slice(offset, len).map_err(memory_error)?.guarded_by(slot))
    }
}

impl Chunks {
    fn free_slot(&mut self, gpu: Gpu, slot_bytes: usize) -> Result<(Arc<Chunk>, usize)> {
        let fits = |it: &Arc<Chunk>| (it.whole.gpu(), it.slot_bytes) == (Some(gpu), slot_bytes);
        let mut fitting = self.all.iter().filter_map(Weak::upgrade).filter(fits);
        let take = |chunk: Arc<Chunk>| {
            let offset = chunk.free_offsets.lock().pop()?;
            Some((chunk, offset))
        };
        if let Some(slot) = fitting.find_map(take) {
            return Ok(slot);
        }
        let whole = gpu.allocate(CHUNK_BYTES).map_err(memory_error)?;
        let free_offsets = Mutex::new((slot_bytes..CHUNK_BYTES).step_by(slot_bytes).collect());
        let chunk = self.newest.insert(Arc::new(Chunk { whole, slot_bytes, free_offsets }));
        self.all.retain(|chunk| chunk.strong_count() > 0);
        self.all.push(Arc::downgrade(chunk));
        Ok((chunk.clone(), 0))
    }
}

impl QuotaGuard for Slot {
    fn may_pin(&self, _: usize) -> bool {
        false
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.chunk.free_offsets.lock().push(self.offset);
    }
}
