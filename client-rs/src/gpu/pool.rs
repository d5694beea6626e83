//! Blocks of a few allocations on GPUs, so that steady work allocates nothing there.
//!
//! The program's kernels may still be using a block when it is dropped. So a chunk serves the
//! requests of one stream only, which they follow.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use pillion_memory::ALIGNMENT;
use pillion_memory::sync::Mutex;
use pillion_protocol::{DType, Result, error};
use range_alloc::RangeAllocator;

use crate::errors::device_error;
use crate::link::Link;
use crate::live_buffers::ForkEpoch;
use crate::{Client, Device, DeviceBuffer, View};

/// The unit in which drivers allocate.
const SMALLEST_CHUNK: usize = 2 << 20;
/// Chunks double up to this size, which keeps the number of regions small.
const LARGEST_STEP: usize = 64 << 20;
/// Empty chunks beyond this go back to the driver.
const KEPT_UNUSED: usize = 256 << 20;

#[derive(Default)]
pub(crate) struct Pool(Mutex<Vec<Arc<Chunk>>>);

struct Chunk {
    buffer: DeviceBuffer,
    /// `None` if only the library and the daemon use it.
    stream: Option<usize>,
    free: Mutex<RangeAllocator<usize>>,
    /// How many of its blocks were dropped that work in another stream may have been using.
    unordered_drops: AtomicUsize,
    /// How many of those the GPU has been waited for since.
    awaited_drops: AtomicUsize,
    link: Weak<Link>,
    epoch: ForkEpoch,
}

/// Goes back to its pool when dropped, with no call to the driver.
pub(crate) struct Block {
    chunk: Arc<Chunk>,
    start: usize,
    len: AtomicUsize,
    is_unordered: AtomicBool,
}

impl Pool {
    /// The block holds whatever its last user left, who is done once `stream` has come this far.
    #[cold]
    pub fn allocate(
        link: &Arc<Link>,
        device: &Device,
        stream: Option<usize>,
        len: usize,
    ) -> Result<Arc<Block>> {
        link.check_open()?;
        let (len, mut held) = (reserved(len), 0);
        let found = link.pool.0.lock().iter().find_map(|chunk| {
            if (chunk.buffer.gpu, chunk.stream) != (device.0, stream) || chunk.is_lost() {
                return None;
            }
            held += chunk.buffer.size();
            Block::take(chunk, len)
        });
        let block = match found {
            Some(block) => block,
            None => {
                let size = len.max(held.min(LARGEST_STEP)).next_multiple_of(SMALLEST_CHUNK);
                let mut buffer = Client { link: link.clone() }.allocate_on(device, size)?;
                buffer.is_open_to_kernels = stream.is_some();
                let chunk = Arc::new(Chunk {
                    buffer,
                    stream,
                    free: Mutex::new(RangeAllocator::new(0..size)),
                    unordered_drops: 0.into(),
                    awaited_drops: 0.into(),
                    link: Arc::downgrade(link),
                    epoch: link.epoch,
                });
                let block = Block::take(&chunk, len);
                link.pool.0.lock().push(chunk);
                block
                    .ok_or_else(|| error!(Overloaded, "no room for {len} bytes on {}", device.0))?
            }
        };
        link.pool.trim();
        block.chunk.await_other_streams()?;
        Ok(Arc::new(block))
    }

    /// The region that holds `address`, and its offset there.
    #[cfg(feature = "raw")]
    pub fn find(&self, device: &Device, address: usize) -> Option<(crate::Region, usize)> {
        self.0.lock().iter().find_map(|chunk| {
            let buffer = &chunk.buffer;
            let offset = address.checked_sub(buffer.as_ptr().addr())?;
            (buffer.gpu == device.0 && offset < buffer.size())
                .then(|| (buffer.region.clone(), offset))
        })
    }

    /// Each chunk goes with its last block.
    pub fn clear(&self) {
        let _chunks = std::mem::take(&mut *self.0.lock());
    }

    #[cold]
    fn trim(&self) {
        let mut room = KEPT_UNUSED;
        let mut is_spare = |chunk: &Arc<Chunk>| {
            if Arc::strong_count(chunk) > 1 {
                return false;
            }
            let left = room.checked_sub(chunk.buffer.size()).filter(|_| !chunk.is_lost());
            room = left.unwrap_or(room);
            left.is_none()
        };
        // Dropping them waits for the GPU, so the lock is given up first.
        let mut spare = Vec::new();
        self.0.lock().retain(|chunk| {
            let goes = is_spare(chunk);
            spare.extend(goes.then(|| chunk.clone()));
            !goes
        });
    }
}

fn reserved(len: usize) -> usize {
    len.max(1).next_multiple_of(ALIGNMENT)
}

impl Chunk {
    fn is_lost(&self) -> bool {
        self.buffer.region.check_not_lost().is_err()
    }

    fn await_other_streams(&self) -> Result<()> {
        let drops = self.unordered_drops.load(Relaxed);
        if self.awaited_drops.load(Relaxed) < drops {
            self.buffer.gpu.wait_for_all().map_err(device_error)?;
            self.awaited_drops.fetch_max(drops, Relaxed);
        }
        Ok(())
    }
}

impl Block {
    fn take(chunk: &Arc<Chunk>, len: usize) -> Option<Self> {
        let start = chunk.free.lock().allocate_range_aligned(len, ALIGNMENT).ok()?.start;
        Some(Self { chunk: chunk.clone(), start, len: len.into(), is_unordered: false.into() })
    }

    pub fn device(&self) -> Device {
        Device(self.chunk.buffer.gpu)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.chunk.buffer.as_ptr().cast::<u8>().wrapping_add(self.start)
    }

    pub fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// It keeps the block reserved.
    pub fn view(self: &Arc<Self>, dtype: DType, shape: &[usize]) -> Result<View> {
        Ok(self.chunk.buffer.view(self.start, dtype, shape)?.wrap(Box::new(self.clone()), None))
    }

    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        self.chunk.buffer.write(self.start, bytes)
    }

    pub fn read(&self, len: usize) -> Result<Vec<u8>> {
        self.chunk.buffer.read(self.start, len)
    }

    /// Gives back all but its first `len` bytes.
    pub fn truncate(&self, len: usize) {
        let before = self.len.fetch_min(reserved(len), Relaxed);
        if reserved(len) < before {
            self.chunk.free.lock().free_range(self.start + reserved(len)..self.start + before);
        }
    }

    /// `None` for a stream that is not known.
    pub fn note_use_in(&self, stream: Option<usize>) {
        self.is_unordered.fetch_or(stream != self.chunk.stream, Relaxed);
    }

    /// Drops it, and then what its pool has too much of. This may call the driver.
    pub fn release(self: Arc<Self>) {
        let link = Link::if_own(&self.chunk.link);
        if Arc::into_inner(self).is_some() {
            link.into_iter().for_each(|link| link.pool.trim());
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let (chunk, len) = (&self.chunk, *self.len.get_mut());
        // After a fork, a thread that is gone may hold the lock.
        if !chunk.epoch.is_inherited() {
            chunk.unordered_drops.fetch_add((*self.is_unordered.get_mut()).into(), Relaxed);
            chunk.free.lock().free_range(self.start..self.start + len);
        }
    }
}
