//! A load passes several copies of the weights through the heap, which glibc would keep.

use std::time::Duration;

use parking_lot::Mutex;
use pillion_tensor::working_memory;

static LOADS: Mutex<usize> = Mutex::new(0);

/// While there is one, large allocations go back to the kernel as they are freed. Nothing can later
/// trim the top of another thread's arena.
pub struct EagerTrimming(());

impl EagerTrimming {
    pub fn begin() -> Self {
        let mut loads = LOADS.lock();
        *loads += 1;
        set_mmap_threshold(1 << 20);
        Self(())
    }
}

impl Drop for EagerTrimming {
    fn drop(&mut self) {
        let mut loads = LOADS.lock();
        *loads -= 1;
        if *loads == 0 {
            // The most that glibc reaches by itself.
            set_mmap_threshold(32 << 20);
        }
    }
}

pub fn return_freed_memory() {
    working_memory::trim(Duration::ZERO);
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

fn set_mmap_threshold(_bytes: i32) {
    #[cfg(target_env = "gnu")]
    // SAFETY: the calls have no preconditions.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, _bytes);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * _bytes);
    }
}
