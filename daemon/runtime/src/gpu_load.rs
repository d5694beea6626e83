//! How busy and how full each GPU is, across all models.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pillion_engine::{HEADROOM, no_room};
use pillion_memory::device::Gpu;
use pillion_protocol::Result;
use pillion_tensor::memory_error;

/// More than any machine has. Beyond it, GPUs would share their counts.
const SLOTS: usize = 256;

static BATCHES: [AtomicUsize; SLOTS] = [const { AtomicUsize::new(0) }; SLOTS];
static RESERVED: [AtomicUsize; SLOTS] = [const { AtomicUsize::new(0) }; SLOTS];

/// Counts one batch as running on a GPU.
pub struct Busy(Gpu);

/// Memory that an instance is about to take, so that the next one is not placed as if it were free.
pub struct Reservation {
    pub gpu: Gpu,
    bytes: usize,
}

fn slot(gpu: Gpu) -> usize {
    gpu.description().ordinal % SLOTS
}

impl Busy {
    pub fn new(gpu: Gpu) -> Self {
        BATCHES[slot(gpu)].fetch_add(1, Relaxed);
        Self(gpu)
    }

    pub fn count(gpu: Gpu) -> usize {
        BATCHES[slot(gpu)].load(Relaxed)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        BATCHES[slot(self.0)].fetch_sub(1, Relaxed);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED[slot(self.gpu)].fetch_sub(self.bytes, Relaxed);
    }
}

/// A GPU for each instance of a model of `bytes`: spread out, and the emptiest first. With no
/// `count`, one on each that has room.
pub fn place(gpus: &[Gpu], count: Option<usize>, bytes: usize) -> Result<Vec<Reservation>> {
    let mut placed: Vec<Reservation> = Vec::new();
    while placed.len() < count.unwrap_or(gpus.len()) {
        let mut options = Vec::new();
        for &gpu in gpus {
            let reserved = RESERVED[slot(gpu)].load(Relaxed);
            let free = gpu.free_memory().map_err(memory_error)?.saturating_sub(reserved);
            let neighbours = placed.iter().filter(|it| it.gpu == gpu).count();
            options.push(((free < bytes + HEADROOM, neighbours, Reverse(free)), gpu));
        }
        let best = options.into_iter().min_by_key(|&(rank, _)| rank);
        let Some(((is_full, neighbours, Reverse(free)), gpu)) = best else { break };
        if count.is_none() && !placed.is_empty() && (is_full || neighbours > 0) {
            break;
        }
        if is_full {
            return no_room(gpu, bytes, free);
        }
        RESERVED[slot(gpu)].fetch_add(bytes, Relaxed);
        placed.push(Reservation { gpu, bytes });
    }
    Ok(placed)
}
