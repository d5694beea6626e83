//! Whether a model fits on a GPU.

use indicatif::HumanBytes;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, fail};
use pillion_tensor::memory_error;

/// Left free beside a program, for its tensors and for what the driver's libraries take.
pub const HEADROOM: usize = 64 << 20;

/// Fails unless `bytes` fit on `gpu` now. MIGraphX would take host memory instead, and run slowly.
pub fn check_room(gpu: Gpu, bytes: usize) -> Result<()> {
    let free = gpu.free_memory().map_err(memory_error)?;
    if free < bytes + HEADROOM {
        return no_room(gpu, bytes, free);
    }
    Ok(())
}

pub fn no_room<T>(gpu: Gpu, bytes: usize, free: usize) -> Result<T> {
    fail!(
        Overloaded,
        "the model needs {} on a GPU, and {gpu} has {} free; unload a model, or ask for fewer instances",
        HumanBytes((bytes + HEADROOM) as u64),
        HumanBytes(free as u64)
    )
}
