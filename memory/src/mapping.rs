use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::device::pinning::Pin;
use crate::{Error, os_error};

/// Part of a file, mapped shared and writable.
pub(crate) struct Mapping {
    pub start: NonNull<u8>,
    pub len: usize,
    pub pin: Pin,
}

// SAFETY: a mapping belongs to the process, and any thread may remove it.
unsafe impl Send for Mapping {}
// SAFETY: a shared reference gives only the address and the length.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// `offset` must be a multiple of the page size.
    pub fn new(file: BorrowedFd<'_>, offset: usize, len: usize) -> Result<Self, Error> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe {
            mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, offset as u64)
        }
        .map_err(os_error("map the memory for reading and writing"))?;
        let start = NonNull::new(start.cast()).ok_or(Error::OutOfMemory(len))?;
        Ok(Self { start, len, pin: Pin::default() })
    }

    /// Its address, and the length of its whole pages.
    pub fn pages(&self) -> (usize, usize) {
        (
            self.start.as_ptr().expose_provenance(),
            self.len.next_multiple_of(rustix::param::page_size()),
        )
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (start, len) = self.pages();
        // SAFETY: every span into the mapping keeps it alive, so none is left.
        let unmap = move || _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(start), len) };
        self.pin.undo(start, len, unmap);
    }
}
