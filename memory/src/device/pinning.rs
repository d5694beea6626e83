//! Pins a shared region once, in the background, so that a GPU can copy straight from it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::Gpu;
use super::service::{SERVICE, release};

static PINNED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// One mapping's state.
#[derive(Default)]
pub(crate) struct Pin {
    /// False once it has been asked for, or where it must not be.
    pub is_open: AtomicBool,
    by: OnceLock<Gpu>,
}

pub fn pinned_bytes() -> usize {
    PINNED_BYTES.load(Ordering::Relaxed)
}

pub(crate) fn pins_named() -> bool {
    SERVICE.get().is_some_and(|service| service.pins_named)
}

impl Pin {
    pub fn serves(&self, gpu: Gpu) -> bool {
        self.by.get().is_some_and(|by| by.description().api == gpu.description().api)
    }

    /// Whether the caller should now have [`Pin::attempt`] run. Over the limit, a later call may.
    pub fn claim(&self, len: usize) -> bool {
        let Some(service) = SERVICE.get() else { return false };
        let add = |held: usize| held.checked_add(len).filter(|&total| total <= service.pin_limit);
        if !self.is_open.swap(false, Ordering::Relaxed) {
            return false;
        }
        let has_room = PINNED_BYTES.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok();
        self.is_open.store(!has_room, Ordering::Relaxed);
        has_room
    }

    /// # Safety
    /// The range must stay mapped until [`Pin::undo`] says otherwise.
    pub unsafe fn attempt(&self, gpu: Gpu, start: usize, len: usize) {
        // SAFETY: the caller's promise.
        match gpu.with(|device| unsafe { device.pin(start, len) }) {
            Ok(()) => _ = self.by.set(gpu),
            Err(_) => _ = PINNED_BYTES.fetch_sub(len, Ordering::Relaxed),
        }
    }

    /// Calls `unmap` once the driver has let go of the range.
    pub fn undo(&mut self, start: usize, len: usize, unmap: impl FnOnce() + Send + 'static) {
        let Some(gpu) = self.by.take() else { return unmap() };
        release(move || {
            // SAFETY: `attempt` pinned it, and streams hold the spans that they use.
            let _ = gpu.with(|device| unsafe { device.unpin(start) });
            PINNED_BYTES.fetch_sub(len, Ordering::Relaxed);
            unmap();
        });
    }
}
