//! What page tables can do for large tensors.

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::param::page_size;

use crate::mapping::Mapping;
use crate::sigbus::Guard;
use crate::{Backing, Span};

/// Shorter pieces can be copied sooner than they are mapped, by how much depending on the processor.
/// `make bench CASES=joining` shows it.
pub const WORTH_MAPPING: usize = 4 << 20;
const HUGE_PAGE: usize = 2 << 20;

/// A refusal can cost address space, and is likely to recur.
static WAS_REFUSED: AtomicBool = AtomicBool::new(false);

/// Its mappings keep their files alive.
struct Joined {
    // Dropped first: once the mapping is gone, its addresses can become another's.
    guard: Guard,
    _mapping: Mapping,
}

impl Backing for Joined {
    fn is_intact(&self) -> bool {
        !self.guard.has_tripped()
    }
}

impl Span {
    /// The very pages of `pieces`, mapped again one after another. `None` unless each is whole
    /// pages of a sealed region, though the last may end anywhere.
    pub fn side_by_side(pieces: &[Span]) -> Option<Span> {
        let (page, (_, others)) = (page_size(), pieces.split_last()?);
        let starts_a_page = |piece: &Span| {
            !piece.is_empty() && piece.is_sealed() && piece.as_ptr().addr().is_multiple_of(page)
        };
        let are_pages = pieces.iter().all(starts_a_page)
            && others.iter().all(|piece| piece.len().is_multiple_of(page));
        if !are_pages || WAS_REFUSED.load(Relaxed) {
            return None;
        }
        let len = pieces.iter().try_fold(0_usize, |len, piece| len.checked_add(piece.len()))?;
        let mapping = map_again(pieces, len.checked_next_multiple_of(page)?)?;
        let (start, guard) = (mapping.start, Guard::new(&mapping).ok()?);
        // One call costs less than a fault for every few pages, which older kernels are left with.
        // SAFETY: it changes no byte.
        let _ = unsafe { mm::madvise(start.as_ptr().cast(), len, Advice::LinuxPopulateRead) };
        // SAFETY: the mapping is that long, and the backing owns and guards it.
        Some(unsafe { Span::from_raw(start, len, Arc::new(Joined { guard, _mapping: mapping })) })
    }

    /// For private memory that will be used again and again.
    pub fn with_huge_pages(self) -> Span {
        let lead = self.as_ptr().align_offset(HUGE_PAGE);
        let len = self.len().saturating_sub(lead) / HUGE_PAGE * HUGE_PAGE;
        if len > 0 && self.gpu().is_none() {
            // SAFETY: the range lies inside the span, and the advice changes no byte.
            let _ =
                unsafe { mm::madvise(self.as_ptr().add(lead).cast(), len, Advice::LinuxHugepage) };
        }
        self
    }
}

fn map_again(pieces: &[Span], len: usize) -> Option<Mapping> {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the kernel picks the address, so nothing is replaced.
    let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), flags) };
    let (start, mut done) = (NonNull::new(start.ok()?)?, 0);
    for piece in pieces {
        let size = piece.len().next_multiple_of(page_size());
        let (from, to) = (piece.as_ptr().cast(), start.as_ptr().wrapping_byte_add(done));
        // SAFETY: an old size of 0 leaves the piece as it is, and only our reservation is replaced.
        if unsafe { mm::mremap_fixed(from, 0, size, MremapFlags::MAYMOVE, to) }.is_err() {
            WAS_REFUSED.store(true, Relaxed);
            // SAFETY: these are ours. The piece's own place may be unmapped, and another's by now.
            unsafe {
                let _ = mm::munmap(start.as_ptr(), done);
                let _ = mm::munmap(to.wrapping_byte_add(size), len - done - size);
            }
            return None;
        }
        done += size;
    }
    Some(Mapping { start: start.cast(), len, pin: Default::default() })
}
