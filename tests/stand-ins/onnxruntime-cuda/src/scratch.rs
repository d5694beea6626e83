//! The memory that a session's kernels use beside their inputs and outputs.

use stand_in_machine::Buffer;

use crate::Result;
use crate::driver::{Memory, Stream};

const ARENA_BYTES: usize = 4096;
/// The one byte in the host buffer, until a run gives that back.
pub const FRESH: u8 = 1;

pub struct Scratch {
    /// Every run writes it, so the driver notices two that nothing orders.
    arena: Memory,
    /// What the arena has grown by, which it never gives back.
    extensions: Vec<Memory>,
    /// The constant ones of `Gemm` and `Attention`. Here, every model uses them.
    ones: Option<Memory>,
    host_buffer: Option<Memory>,
}

impl Scratch {
    pub fn new(stream: &Stream, has_host_buffer: bool) -> Result<Scratch> {
        let host_buffer = has_host_buffer.then(|| stream.allocate_pinned(1)).transpose()?;
        Ok(Scratch {
            arena: stream.allocate(ARENA_BYTES)?,
            extensions: vec![],
            ones: None,
            host_buffer,
        })
    }

    /// For a run on so many elements. Ones that are too few are freed, whichever graph names them.
    /// The arena comes first.
    pub fn buffers(&mut self, stream: &Stream, elements: usize) -> Result<[Buffer; 2]> {
        let ones = match self.ones.take().filter(|ones| ones.bytes() >= elements) {
            Some(ones) => ones,
            None => stream.allocate(elements.max(1))?,
        };
        Ok([self.arena.buffer(true), self.ones.insert(ones).buffer(false)])
    }

    /// The second run of some shapes takes one block for all that the first took in pieces.
    pub fn reserve_pattern(&mut self, stream: &Stream, elements: usize) -> Result {
        if self.extensions.last().map_or(0, Memory::bytes) < elements {
            self.extensions.push(stream.allocate(elements.next_power_of_two())?);
        }
        Ok(())
    }

    /// Copies the host buffer, if there is one, to the start of the arena. As with pageable memory,
    /// the buffer is read before this returns, unless the copy is captured.
    pub fn upload_host_buffer(&mut self, stream: &Stream) -> Result {
        let Some(buffer) = &self.host_buffer else { return Ok(()) };
        // SAFETY: it is host memory of ours, with one byte.
        let write = |value| unsafe { (buffer.address as *mut u8).write_volatile(value) };
        write(FRESH);
        stream.copy(&self.arena, buffer)?;
        if !stream.is_capturing()? {
            stream.wait()?;
        }
        write(!FRESH);
        Ok(())
    }
}
