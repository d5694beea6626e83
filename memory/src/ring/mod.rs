//! A queue of frames from one process to another, in memory that either may write at any moment.
//!
//! Each side keeps its own position, and reads the memory only through atomics. So a peer that
//! breaks the rules can garble its own frames, and nothing else.
//!
//! The layout is part of the wire protocol. `OfferRings` passes a sealed memfd of 66,048 zero bytes: the
//! ring to the daemon, and then the ring from it. The daemon accepts by setting the first one's
//! attention. A ring is made of little-endian 64-bit words:
//!
//! | byte | written by | holds |
//! | --- | --- | --- |
//! | 0 | both | the reader's attention: 0 not reading, 1 asleep, 2 woken, 3 polling |
//! | 128 | the reader | the number of lines that it has ever read |
//! | 256 | the writer | 512 lines, each of a header word and 56 bytes of a frame |
//!
//! A frame has no descriptor, and starts on a new line. Its further headers are 0, and its first is
//! written last:
//!
//! | bits | hold |
//! | --- | --- |
//! | 0 to 15 | the frame's length |
//! | 16 to 31 | 1 on the first lap of the ring, 2 on the second, and so on by turns |
//! | 32 to 63 | the number of frames that the writer has sent through the socket, modulo 2³² |
//!
//! - A reader takes a frame once it has read that many from the socket, and before it reads more. So the
//!   writer may choose either way for each frame.
//! - To sleep, a reader sets its attention to 1, makes a full fence, and looks at the ring again. Only
//!   then does it wait on the socket.
//! - After writing, the writer makes a full fence. If it can swap the attention from 1 to 2, it sends a
//!   frame through the socket, such as an empty `Return`. That one wake-up serves all later frames.
//! - A reader at 3 may be slow to look at its socket. An empty frame in the ring tells it to.

#[cfg(test)]
mod tests;

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{self, AtomicU64};

use crate::{Error, Span};

/// The size of the region that holds a connection's two rings.
pub const RINGS_BYTES: usize = 2 * RING_BYTES;
/// A longer frame must go another way.
pub const FRAME_BYTES: usize = 4096;

const RING_BYTES: usize = 8 * (FIRST_LINE + Shared::LINES * LINE_WORDS);
/// These three are two cache lines apart, since processors fetch lines in pairs.
const ATTENTION: usize = 0;
const LINES_READ: usize = 16;
const FIRST_LINE: usize = 32;
/// The first word of a line is a header or 0, so old bytes never look like a new header.
const LINE_WORDS: usize = 8;
const LINE_BYTES: usize = 8 * (LINE_WORDS - 1);

/// The reader needs waking.
const ASLEEP: u64 = 1;
/// The writer has woken it, and it will look at the ring before it sleeps again.
const WOKEN: u64 = 2;
/// It looks at the ring, and perhaps not at the socket.
const POLLING: u64 = 3;

/// One ring's memory, or a model checker's.
pub trait Words {
    /// A power of two.
    const LINES: usize;

    fn load(&self, at: usize, order: Ordering) -> u64;
    fn store(&self, at: usize, value: u64, order: Ordering);
    fn replace(&self, at: usize, old: u64, new: u64) -> bool;
    fn fence();
}

pub struct Shared(Span);

pub struct Writer<W = Shared> {
    words: W,
    lines_written: u64,
    /// As last seen.
    lines_read: u64,
}

pub struct Reader<W = Shared> {
    words: W,
    lines_read: u64,
    /// As the writer knows it.
    lines_freed: u64,
}

/// The next frame in a ring.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub len: usize,
    /// The writer's own number, which goes with the frame.
    pub tag: u32,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the ring holds more than it has room for")]
pub struct Overrun;

/// The client's ends of the rings in `region`.
pub fn of_client(region: &Span) -> Result<(Writer, Reader), Error> {
    Ok((Writer::new(Shared::new(region, 0)?), Reader::new(Shared::new(region, 1)?)))
}

pub fn of_daemon(region: &Span) -> Result<(Writer, Reader), Error> {
    Ok((Writer::new(Shared::new(region, 1)?), Reader::new(Shared::new(region, 0)?)))
}

impl Shared {
    fn new(region: &Span, index: usize) -> Result<Self, Error> {
        let span = region.slice(index * RING_BYTES, RING_BYTES)?;
        assert!(span.gpu().is_none() && span.as_ptr().cast::<AtomicU64>().is_aligned());
        Ok(Self(span))
    }

    #[inline]
    fn word(&self, at: usize) -> &AtomicU64 {
        assert!(at < RING_BYTES / 8);
        // SAFETY: `new` found the span aligned and on the host, the word lies inside it, and an
        // atomic may be written by others while it is borrowed.
        unsafe { &*self.0.as_ptr().cast::<AtomicU64>().add(at) }
    }
}

impl Words for Shared {
    const LINES: usize = 512;

    #[inline]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    #[inline]
    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.word(at).store(value, order);
    }

    #[inline]
    fn replace(&self, at: usize, old: u64, new: u64) -> bool {
        self.word(at).compare_exchange(old, new, Relaxed, Relaxed).is_ok()
    }

    #[inline]
    fn fence() {
        atomic::fence(SeqCst);
    }
}

impl<W: Words> Writer<W> {
    fn new(words: W) -> Self {
        Self { words, lines_written: 0, lines_read: 0 }
    }

    /// Whether the reader has ever taken up the ring.
    pub fn is_accepted(&self) -> bool {
        self.words.load(ATTENTION, Relaxed) != 0
    }

    /// Whether the reader is likely to find a frame without being woken.
    pub fn is_awake(&self) -> bool {
        matches!(self.words.load(ATTENTION, Relaxed), WOKEN | POLLING)
    }

    pub fn is_polled(&self) -> bool {
        self.words.load(ATTENTION, Relaxed) == POLLING
    }

    /// Gives whether there was room. [`Writer::must_wake`] follows, if the frame matters.
    pub fn push(&mut self, frame: &[u8], tag: u32) -> bool {
        let end = self.lines_written + lines_for(frame.len());
        let has_room = |lines_read: u64| end.wrapping_sub(lines_read) <= W::LINES as u64;
        if !has_room(self.lines_read) {
            self.lines_read = self.words.load(LINES_READ, Acquire);
        }
        if frame.len() > FRAME_BYTES || !has_room(self.lines_read) {
            return false;
        }
        for (line, bytes) in (self.lines_written..).zip(frame.chunks(LINE_BYTES)) {
            let (start, (whole, rest)) = (start_of::<W>(line), bytes.as_chunks());
            if line != self.lines_written {
                self.words.store(start, 0, Relaxed);
            }
            for (at, &word) in (start + 1..).zip(whole) {
                self.words.store(at, u64::from_le_bytes(word), Relaxed);
            }
            if !rest.is_empty() {
                let word = rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
                self.words.store(start + 1 + whole.len(), word, Relaxed);
            }
        }
        let header = u64::from(tag) << 32 | lap::<W>(self.lines_written) << 16 | frame.len() as u64;
        self.words.store(start_of::<W>(self.lines_written), header, Release);
        self.lines_written = end;
        true
    }

    /// Whether the reader may sleep through what has been pushed. If so, the caller must wake it.
    pub fn must_wake(&self) -> bool {
        W::fence();
        self.words.load(ATTENTION, Relaxed) == ASLEEP
            && self.words.replace(ATTENTION, ASLEEP, WOKEN)
    }
}

impl<W: Words> Reader<W> {
    fn new(words: W) -> Self {
        Self { words, lines_read: 0, lines_freed: 0 }
    }

    pub fn peek(&self) -> Option<Record> {
        let header = self.words.load(start_of::<W>(self.lines_read), Acquire);
        let record = Record { len: header as u16 as usize, tag: (header >> 32) as u32 };
        (header >> 16 & 0xffff == lap::<W>(self.lines_read)).then_some(record)
    }

    /// Copies the frame that [`Reader::peek`] found to the start of `buffer`, and moves past it.
    pub fn pop<'a>(
        &mut self,
        record: Record,
        buffer: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], Overrun> {
        self.copy(record, buffer).inspect(|_| self.skip(record))
    }

    /// After [`Reader::copy`] has succeeded.
    pub fn skip(&mut self, record: Record) {
        self.lines_read += lines_for(record.len);
    }

    /// [`Reader::pop`], which leaves the frame in the ring.
    pub fn copy<'a>(
        &self,
        Record { len, .. }: Record,
        buffer: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], Overrun> {
        let end = self.lines_read + lines_for(len);
        if len > FRAME_BYTES || end - self.lines_freed > W::LINES as u64 {
            return Err(Overrun);
        }
        let padded = len.next_multiple_of(8);
        if buffer.len() < padded {
            buffer.resize(padded, 0);
        }
        for (line, bytes) in (self.lines_read..).zip(buffer[..padded].chunks_mut(LINE_BYTES)) {
            for (at, word) in (start_of::<W>(line) + 1..).zip(bytes.as_chunks_mut().0) {
                *word = self.words.load(at, Relaxed).to_le_bytes();
            }
        }
        Ok(&buffer[..len])
    }

    /// Gives the writer the room of what has been popped. Until then, there is at most one ring's
    /// worth to pop, so no writer can keep its reader from others.
    pub fn free(&mut self) {
        if std::mem::replace(&mut self.lines_freed, self.lines_read) != self.lines_read {
            self.words.store(LINES_READ, self.lines_read, Release);
        }
    }

    /// Spares the writer from waking this side, until [`Reader::park`].
    pub fn watch(&self) {
        if self.words.load(ATTENTION, Relaxed) != POLLING {
            self.words.store(ATTENTION, POLLING, Relaxed);
        }
    }

    /// The writer wakes this side for any frame that the next [`Reader::peek`] misses.
    pub fn park(&self) {
        self.words.store(ATTENTION, ASLEEP, Relaxed);
        W::fence();
    }
}

fn lines_for(len: usize) -> u64 {
    len.div_ceil(LINE_BYTES).max(1) as u64
}

fn start_of<W: Words>(line: u64) -> usize {
    FIRST_LINE + line as usize % W::LINES * LINE_WORDS
}

/// 1 and 2 by turns.
fn lap<W: Words>(line: u64) -> u64 {
    1 + line / W::LINES as u64 % 2
}
