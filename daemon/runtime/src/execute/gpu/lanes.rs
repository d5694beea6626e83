//! The streams that a GPU's replays go on, whichever model they are of.
//!
//! None has the default priority. Under ROCm it would share a hardware queue with the streams of
//! instances and of MIGraphX's programs, and wait behind their plain runs.

use std::sync::Arc;

use pillion_gpu::{Priority, Stream};
use pillion_memory::device::Gpu;
use pillion_protocol::Result;
use pillion_tensor::memory_error;

/// Beside the one of high priority. ROCm has four hardware queues for each priority.
const ORDINARY: usize = 2;
/// One batch runs and one waits. What is queued can no longer be joined or passed.
const DEPTH: usize = 2;

/// The last has high priority.
pub struct Lanes(Vec<Arc<Stream>>);

impl Lanes {
    pub fn new(gpu: Gpu) -> Result<Self> {
        let ordinary = (0..ORDINARY).map(|_| Stream::with_priority(gpu, Priority::Lowest));
        let all = ordinary.chain([Stream::with_priority(gpu, Priority::Highest)]);
        all.collect::<Result<_, _>>().map(Self).map_err(memory_error)
    }

    /// `depth` counts the batches in a stream.
    pub fn have_room(&self, depth: impl Fn(&Arc<Stream>) -> usize) -> bool {
        self.0.iter().any(|lane| depth(lane) < DEPTH)
    }

    /// `behind` has a batch that this one must wait for anyway.
    pub fn choose(
        &self,
        is_urgent: bool,
        behind: Option<&Arc<Stream>>,
        depth: impl Fn(&Arc<Stream>) -> usize,
    ) -> Arc<Stream> {
        let cost = |&(at, lane): &(usize, &Arc<Stream>)| {
            let is_other = !behind.is_some_and(|stream| Arc::ptr_eq(stream, lane));
            (depth(lane) >= DEPTH, (at == ORDINARY) != is_urgent, is_other, depth(lane))
        };
        self.0.iter().enumerate().min_by_key(cost).map_or(&self.0[0], |(_, lane)| lane).clone()
    }
}
