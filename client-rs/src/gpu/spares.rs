//! Dropped buffers that are used again, where the driver would never take their memory back.
//!
//! They stay with their client, and count against its quota. The daemon could not give one to
//! another, since nothing takes back a descriptor that has been sent.

use pillion_memory::device::Gpu;
use pillion_memory::sync::Mutex;

use crate::DeviceBuffer;

const PAGE: usize = 4096;

#[derive(Default)]
pub(crate) struct Spares(Mutex<Vec<DeviceBuffer>>);

/// What to allocate for `size` bytes. With four steps to each doubling, near sizes share buffers.
pub(crate) fn capacity_for(size: usize) -> usize {
    let step = (1 << size.max(1).ilog2() >> 2).max(PAGE);
    size.checked_next_multiple_of(step).unwrap_or(size)
}

impl Spares {
    pub fn keep(&self, buffer: DeviceBuffer) {
        self.0.lock().push(buffer);
    }

    /// One that no view or request uses any more. It holds what its last user left.
    pub fn take(&self, gpu: Gpu, size: usize) -> Option<DeviceBuffer> {
        let mut spares = self.0.lock();
        let at = spares.iter_mut().position(|spare| {
            (spare.gpu, spare.capacity()) == (gpu, capacity_for(size))
                && spare.region.resize_if_sole(size)
        })?;
        Some(spares.swap_remove(at))
    }

    pub fn clear(&self) {
        let _spares = std::mem::take(&mut *self.0.lock());
    }
}

#[cfg(test)]
mod tests {
    use super::{PAGE, capacity_for};

    #[test]
    fn a_capacity_wastes_at_most_a_quarter_or_a_page() {
        for size in (0..40).flat_map(|bits| [-1, 0, 1].map(|more| (1_isize << bits) + more)) {
            let size = size.unsigned_abs();
            assert!((size..=size + PAGE.max(size / 4)).contains(&capacity_for(size)), "{size}");
        }
        assert_eq!([0, 1 << 30, usize::MAX].map(capacity_for), [0, 1 << 30, usize::MAX]);
    }
}
