//! Spans of this process's own heap.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::Arc;

use crate::{ALIGNMENT, Backing, Error, Runs, Span};

/// Up to this size, glibc's `malloc` has a cache for each thread, which its `calloc` passes by.
const SMALL_BYTES: usize = 1024 - ALIGNMENT;

struct Allocation {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: the pointer is only used to free the allocation, which any thread may do.
unsafe impl Send for Allocation {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl Sync for Allocation {}

impl Backing for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `Span::private` allocated `start` with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
    }
}

impl Span {
    /// Zeroed memory that no other process can reach.
    pub fn private(len: usize) -> Result<Span, Error> {
        // Aligning by hand leaves the allocator its fast paths, fresh zero pages among them.
        let layout = Layout::array::<u8>(len.saturating_add(ALIGNMENT))
            .map_err(|_| Error::OutOfMemory(len))?;
        let is_small = len <= SMALL_BYTES;
        let allocate = if is_small { alloc::alloc } else { alloc::alloc_zeroed };
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { allocate(layout) }).ok_or(Error::OutOfMemory(len))?;
        let backing = Arc::new(Allocation { start, layout });
        // SAFETY: the allocation has `ALIGNMENT` bytes to spare, and `backing` owns it.
        unsafe {
            let aligned = start.add(start.align_offset(ALIGNMENT));
            aligned.write_bytes(0, if is_small { len } else { 0 });
            Ok(Span::from_raw(aligned, len, backing))
        }
    }

    pub fn private_from(bytes: &[u8]) -> Result<Span, Error> {
        let span = Span::private(bytes.len())?;
        span.write(0, bytes)?;
        Ok(span)
    }

    pub fn to_private(&self) -> Result<Span, Error> {
        let span = Span::private(self.len())?;
        span.copy_from(self, Runs::one(0, 0, self.len()))?;
        Ok(span)
    }
}
