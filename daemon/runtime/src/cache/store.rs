//! The answers that are kept, by the hash of their requests.

use std::sync::Arc;

use lru::LruCache;
use pillion_protocol::Result;
use pillion_tensor::{Tensor, memory_error};

use crate::request::Request;

/// What each kept tensor takes beside its bytes, and each entry.
const OVERHEAD: usize = 512;

pub(super) struct Store {
    capacity: usize,
    /// The newest version of the model that has been seen.
    version: u64,
    /// Each with its outputs in the order asked for, in private memory.
    pub entries: LruCache<blake3::Hash, Arc<[Tensor]>>,
    pub bytes: usize,
}

impl Store {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, version: 0, entries: LruCache::unbounded(), bytes: 0 }
    }

    /// Empties it, if this version is newer than that of its answers.
    pub fn renew(&mut self, version: u64) {
        if version > self.version {
            *self = Self { version, ..Self::new(self.capacity) };
        }
    }

    pub fn keep(&mut self, key: blake3::Hash, version: u64, outputs: &Arc<[Tensor]>) {
        let size = size_of(outputs);
        if version != self.version || size > self.capacity {
            return;
        }
        self.bytes += size;
        self.bytes -= self.entries.put(key, outputs.clone()).map_or(0, |old| size_of(&old));
        while self.bytes > self.capacity
            && let Some((_, oldest)) = self.entries.pop_lru()
        {
            self.bytes -= size_of(&oldest);
        }
    }
}

/// Every list is preceded by its length, so no two requests give the hash the same bytes.
pub(super) fn key(version: u64, request: &Request, inputs: &[Tensor]) -> Result<blake3::Hash> {
    let (mut hasher, mut buffer) = (blake3::Hasher::new(), [0; 16 << 10]);
    let outputs = request.outputs.iter().map(|asked| asked.index);
    let head = [version as usize, request.outputs.len()].into_iter().chain(outputs);
    head.for_each(|number| _ = hasher.update(&number.to_le_bytes()));
    let parameters = request.parameters.as_deref().unwrap_or_default();
    hasher.update(&parameters.len().to_le_bytes()).update(parameters.as_bytes());
    for Tensor { layout, data } in inputs {
        let head = [layout.dtype as usize, data.len(), layout.shape.len()];
        head.iter()
            .chain(&layout.shape)
            .for_each(|number| _ = hasher.update(&number.to_le_bytes()));
        for start in (0..data.len()).step_by(buffer.len()) {
            let len = buffer.len().min(data.len() - start);
            data.read(start, &mut buffer[..len]).map_err(memory_error)?;
            hasher.update(&buffer[..len]);
        }
    }
    Ok(hasher.finalize())
}

fn size_of(outputs: &[Tensor]) -> usize {
    OVERHEAD + outputs.iter().map(|output| output.data.len() + OVERHEAD).sum::<usize>()
}
