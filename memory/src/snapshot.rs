//! A private copy of shared pages, which a child of `fork` puts in their place.

use std::ops::Range;
use std::ptr;

use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

pub struct Snapshot {
    /// In rising order, and apart. Their copies lie end to end from `start`.
    pages: Vec<Range<usize>>,
    start: usize,
    len: usize,
}

fn pointer<T>(address: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(address)
}

impl Snapshot {
    /// `None` if there is nothing to copy, or no room.
    ///
    /// # Safety
    /// `ranges` must rise, and lie in mappings of whole pages that stay while this runs.
    pub unsafe fn take(ranges: impl Iterator<Item = Range<usize>>) -> Option<Self> {
        let (page, mut pages) = (rustix::param::page_size(), Vec::<Range<usize>>::new());
        for range in ranges {
            let (start, end) = (range.start / page * page, range.end.next_multiple_of(page));
            match pages.last_mut().filter(|last| start <= last.end) {
                Some(last) => last.end = end.max(last.end),
                None => pages.push(start..end),
            }
        }
        let (len, access) =
            (pages.iter().map(Range::len).sum(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) };
        let snapshot = Self { pages, start: start.ok()?.expose_provenance(), len };
        for (copy, range) in snapshot.copies() {
            // SAFETY: the caller's promise, and the new mapping has room for them all.
            unsafe {
                ptr::copy_nonoverlapping(pointer::<u8>(range.start), pointer(copy), range.len())
            };
        }
        Some(snapshot)
    }

    /// # Safety
    /// The pages must still be mapped, and no other thread may exist.
    pub unsafe fn install(self) {
        for (copy, range) in self.copies() {
            let (len, place) = (range.len(), pointer(range.start));
            // SAFETY: the caller's promise. The same bytes take the same addresses.
            let _ =
                unsafe { mm::mremap_fixed(pointer(copy), len, len, MremapFlags::MAYMOVE, place) };
        }
    }

    fn copies(&self) -> impl Iterator<Item = (usize, &Range<usize>)> {
        self.pages.iter().scan(self.start, |next, range| {
            Some((std::mem::replace(next, *next + range.len()), range))
        })
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        // SAFETY: the range is ours, or after `install` a gap that no other thread can have filled.
        let _ = unsafe { mm::munmap(pointer(self.start), self.len) };
    }
}
