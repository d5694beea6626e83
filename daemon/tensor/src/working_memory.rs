//! Large blocks of host memory that runs of all models take in turn. Faulting in new pages can take
//! as long as the run does, so a block is kept for the next, until it has been unused for a while.

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use parking_lot::Mutex;
use pillion_memory::{Backing, Span};
use pillion_protocol::{Result, error, fail};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::memory_limit::check_memory;

/// Less than this is better left to `malloc`.
pub const SMALLEST_BLOCK: usize = 64 << 10;
const KEPT: Duration = Duration::from_secs(10);
const MOST_BLOCKS: usize = 256;
/// The daemon's limit is looked at once for so many new bytes.
const CHECKED_BYTES: usize = 16 << 20;

static CACHE: Mutex<Cache> = Mutex::new(Cache {
    free: Vec::new(),
    in_use: 0,
    peak: 0,
    limit: usize::MAX,
    unchecked: 0,
    is_watched: false,
});

struct Cache {
    /// Each with the time at which it came back, the oldest first.
    free: Vec<(Pages, Instant)>,
    in_use: usize,
    /// Of `in_use`, since nothing was last free.
    peak: usize,
    limit: usize,
    unchecked: usize,
    /// A thread gives back what has been unused.
    is_watched: bool,
}

/// It holds what its last user left, and is aligned to a page.
pub struct Block {
    pages: ManuallyDrop<Pages>,
    is_kept: bool,
}

struct Pages(NonNull<u8>, usize);

// SAFETY: it owns its mapping, which any thread may use or remove.
unsafe impl Send for Pages {}
// SAFETY: a shared reference gives only the address.
unsafe impl Sync for Pages {}

impl Backing for Block {}

impl Block {
    /// Unless it `is_kept`, it goes back to the kernel when it is dropped.
    pub fn take(len: usize, is_kept: bool) -> Result<Self> {
        let mut cache = CACHE.lock();
        let free = cache.free.iter().map(|(pages, _)| pages.1).enumerate().rev();
        let fitting = free.filter(|&(_, size)| len <= size && size / 2 <= len);
        let pages = match fitting.min_by_key(|&(_, size)| size) {
            Some((at, _)) => cache.free.remove(at).0,
            None => cache.map(len)?,
        };
        cache.in_use += pages.1;
        cache.peak = cache.peak.max(cache.in_use);
        Ok(Self { pages: ManuallyDrop::new(pages), is_kept })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.pages.0
    }

    pub fn span(len: usize) -> Result<Span> {
        let block = Self::take(len, true)?;
        // SAFETY: it has at least `len` bytes, for as long as the span holds it.
        Ok(unsafe { Span::from_raw(block.start(), len, Arc::new(block)) })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let pages = unsafe { ManuallyDrop::take(&mut self.pages) };
        let mut cache = CACHE.lock();
        cache.in_use -= pages.1;
        if self.is_kept && !cache.is_watched {
            let watcher = std::thread::Builder::new().name("trimmer".into()).spawn(trim_when_idle);
            cache.is_watched = watcher.is_ok();
        }
        let surplus = (self.is_kept && cache.is_watched).then(|| {
            let oldest = (cache.free.len() == MOST_BLOCKS).then(|| cache.free.remove(0));
            cache.free.push((pages, Instant::now()));
            oldest
        });
        drop((cache, surplus));
    }
}

impl Cache {
    fn map(&mut self, len: usize) -> Result<Pages> {
        let no_memory = || error!(Overloaded, "the system has no {len} bytes of memory to give");
        // Room to spare, for requests that grow a little at a time.
        let step = (len.checked_next_power_of_two().ok_or_else(no_memory)? / 16).max(4096);
        let size = len.next_multiple_of(step);
        if self.in_use.saturating_add(size) > self.limit {
            fail!(Overloaded, "it needs more than {} of memory", ByteSize(self.limit as u64));
        }
        let mut free: usize = self.free.iter().map(|(pages, _)| pages.1).sum();
        while free > self.peak.max(self.in_use.saturating_add(size)) {
            free -= self.free.remove(0).0.1;
        }
        let mut room = usize::MAX;
        self.unchecked = self.unchecked.saturating_add(size);
        if self.unchecked >= CHECKED_BYTES {
            room = check_memory(len).or_else(|_| {
                self.free.clear();
                check_memory(len)
            })?;
            self.unchecked = 0;
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced, and no advice changes a byte.
        unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), size, access, MapFlags::PRIVATE);
            let start = start.map_err(|_| no_memory())?;
            let _ = mm::madvise(start, len, Advice::LinuxHugepage);
            // The next check counts only the pages that are there.
            if len > room / 8 {
                let _ = mm::madvise(start, len, Advice::LinuxPopulateWrite);
            }
            Ok(Pages(NonNull::new(start.cast()).ok_or_else(no_memory)?, size))
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: it is our own mapping, and nothing refers to it any more.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), self.1) };
    }
}

/// For a process whose runs must leave most of the memory to others.
pub fn limit_growth(bytes: usize) {
    let mut cache = CACHE.lock();
    cache.limit = cache.in_use.saturating_add(bytes);
}

/// Gives back the blocks that have been unused for `time`.
pub fn trim(time: Duration) {
    let mut cache = CACHE.lock();
    let unused: Vec<_> = cache.free.extract_if(.., |(_, since)| since.elapsed() >= time).collect();
    if cache.free.is_empty() {
        cache.peak = cache.in_use;
    }
    drop((cache, unused));
}

fn trim_when_idle() {
    loop {
        std::thread::sleep(KEPT / 4);
        trim(KEPT);
        let mut cache = CACHE.lock();
        if cache.free.is_empty() {
            return cache.is_watched = false;
        }
    }
}
