use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::sync::Mutex;
use range_alloc::RangeAllocator;

use crate::{ALIGNMENT, Error, Region, Span, WORTH_MAPPING};

/// Pages are only taken when touched, so a roomy chunk costs nothing.
const SMALLEST_CHUNK: usize = 16 << 20;

struct Chunk {
    region: u64,
    span: Span,
    free: Mutex<RangeAllocator<usize>>,
}

/// Hands out blocks of a few sealed regions, so that steady work makes no new mapping.
pub struct Arena {
    chunks: Vec<Arc<Chunk>>,
    limit: usize,
}

/// What the peer must be told before it meets a block of a new region.
pub struct Growth {
    pub region: u64,
    pub size: usize,
    pub file: OwnedFd,
    /// Regions that were unused and too small, and are gone.
    pub retired: Vec<u64>,
}

/// Goes back to its arena when dropped.
pub struct Block {
    chunk: Arc<Chunk>,
    range: Range<usize>,
    span: Span,
}

impl Arena {
    /// `limit` bounds the total size of its regions.
    pub fn new(limit: usize) -> Self {
        Self { chunks: Vec::new(), limit }
    }

    /// `new_region_id` is called only when the arena grows. The block holds whatever its last
    /// user left.
    pub fn allocate(
        &mut self,
        len: usize,
        new_region_id: impl FnOnce() -> u64,
    ) -> Result<(Block, Option<Growth>), Error> {
        self.allocate_with(len, |span| Some((new_region_id(), span)))
    }

    /// `admit` gives each new region its id and the span to use it through, or else refuses it.
    pub fn allocate_with(
        &mut self,
        len: usize,
        admit: impl FnOnce(Span) -> Option<(u64, Span)>,
    ) -> Result<(Block, Option<Growth>), Error> {
        let over_limit = Error::OverLimit { size: len, limit: self.limit };
        if len > self.limit {
            return Err(over_limit);
        }
        if let Some(block) = self.chunks.iter().find_map(|chunk| Block::take(chunk, len)) {
            return Ok((block, None));
        }

        let is_used = |chunk: &Arc<Chunk>| !chunk.free.lock().is_empty();
        let (mut kept, unused): (Vec<_>, Vec<_>) = self.chunks.iter().cloned().partition(is_used);
        let held: usize = kept.iter().map(|chunk| chunk.span.len()).sum();
        // Doubling keeps the number of regions small. Twice the block leaves room for the next
        // result while this one is still held.
        let size = (2 * reserved(len)).max(held).max(SMALLEST_CHUNK).min(self.limit - held);
        if size < reserved(len) {
            return Err(over_limit);
        }
        let (file, span) = Region::create(size)?;
        let Some((region, span)) = admit(span) else { return Err(over_limit) };
        let chunk =
            Arc::new(Chunk { region, span, free: Mutex::new(RangeAllocator::new(0..size)) });
        let block = Block::take(&chunk, len).ok_or(over_limit)?;
        kept.push(chunk);
        self.chunks = kept;
        let retired = unused.iter().map(|chunk| chunk.region).collect();
        Ok((block, Some(Growth { region, size, file, retired })))
    }

    /// The whole of one of its regions.
    pub fn region(&self, id: u64) -> Option<&Span> {
        self.chunks.iter().find(|chunk| chunk.region == id).map(|chunk| &chunk.span)
    }
}

fn reserved(len: usize) -> usize {
    len.max(1).next_multiple_of(ALIGNMENT)
}

impl Block {
    fn take(chunk: &Arc<Chunk>, len: usize) -> Option<Self> {
        let alignment = if len < WORTH_MAPPING { ALIGNMENT } else { rustix::param::page_size() };
        let range = chunk.free.lock().allocate_range_aligned(reserved(len), alignment).ok()?;
        let span = chunk.span.slice(range.start, len).ok()?;
        Some(Self { chunk: chunk.clone(), range, span })
    }

    pub fn region(&self) -> u64 {
        self.chunk.region
    }

    pub fn offset(&self) -> usize {
        self.range.start
    }

    /// A clone of the span keeps the memory mapped, but does not keep the block reserved.
    pub fn span(&self) -> &Span {
        &self.span
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.chunk.free.lock().free_range(self.range.clone());
    }
}
