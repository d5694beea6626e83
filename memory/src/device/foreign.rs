//! Memory and streams that another library in this process owns.

use super::{Api, Gpu};
use crate::{Error, Runs};

impl Api {
    /// The GPU whose memory holds `address`.
    pub fn gpu_at(self, address: usize) -> Option<Gpu> {
        let gpus = self.gpus().ok()?;
        // Entering a GPU that the program does not use would take some of its memory.
        gpus.get(gpus.first()?.0.1.ordinal_at(address).ok()?).copied()
    }
}

impl Gpu {
    /// Tells the allocation that holds `address` from any that lay there before, which its address
    /// and even its IPC handle may not.
    pub fn allocation_id(self, address: usize) -> Result<u64, Error> {
        self.with(|device| device.allocation_id(address))
    }

    /// Makes later work in `stream` wait for the work that is now in `other`.
    ///
    /// # Safety
    /// Each must be a live stream of this GPU, or 0 for its default one.
    pub unsafe fn order_after(self, stream: usize, other: usize) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        self.with(|device| unsafe { device.order_after(stream, other) })
    }

    /// Queues a copy, whose offsets are addresses.
    ///
    /// # Safety
    /// `stream` is as for [`Gpu::order_after`], and the memory must allow the copy until it is done.
    pub unsafe fn copy_on(self, stream: usize, runs: Runs) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        self.with(|device| unsafe { device.copy(stream, runs) })
    }
}
