use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use crate::{Error, check_range};

/// Keeps the memory of a [`Span`] alive.
pub trait Backing: Send + Sync {
    /// False once the memory has been taken away, after which it reads as zeros.
    fn is_intact(&self) -> bool {
        true
    }
}

/// A checked run of bytes that another process may write at any moment.
///
/// It gives no reference to its bytes: they are copied out, or their address goes to an engine.
#[derive(Clone)]
pub struct Span {
    start: NonNull<u8>,
    len: usize,
    backing: Arc<dyn Backing>,
}

// SAFETY: the backing is `Send` and `Sync`, and the bytes are only ever copied as plain bytes, of
// which every value is valid.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    /// # Safety
    /// The `len` bytes at `start` must be initialised, readable and writable while `backing` lives.
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize, backing: Arc<dyn Backing>) -> Self {
        Self { start, len, backing }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Ask after the last access: memory can go in the middle of one.
    pub fn is_intact(&self) -> bool {
        self.backing.is_intact()
    }

    pub fn overlaps(&self, other: &Span) -> bool {
        let (start, other_start) = (self.as_ptr().addr(), other.as_ptr().addr());
        start.max(other_start) < (start + self.len).min(other_start + other.len)
    }

    pub fn slice(&self, offset: usize, len: usize) -> Result<Span, Error> {
        check_range(offset, len, self.len)?;
        // SAFETY: `check_range` found `offset` inside this span.
        let start = unsafe { self.start.add(offset) };
        Ok(Span { start, len, backing: self.backing.clone() })
    }

    /// Copies `len` bytes from `source` at `from` to this span at `to`.
    pub fn copy_from(
        &self,
        to: usize,
        source: &Span,
        from: usize,
        len: usize,
    ) -> Result<(), Error> {
        check_range(to, len, self.len)?;
        check_range(from, len, source.len)?;
        // SAFETY: `check_range` found both runs inside their spans, and `copy` allows overlap.
        unsafe { ptr::copy(source.as_ptr().add(from), self.as_ptr().add(to), len) };
        Ok(())
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        check_range(offset, bytes.len(), self.len)?;
        // SAFETY: `check_range` found the run inside this span.
        unsafe { ptr::copy(bytes.as_ptr(), self.as_ptr().add(offset), bytes.len()) };
        Ok(())
    }

    /// Repeats `element` over the whole span, whose length must be a multiple of its length.
    pub fn fill(&self, element: &[u8]) -> Result<(), Error> {
        if self.is_empty() {
            return Ok(());
        }
        self.write(0, element)?;
        let mut filled = element.len();
        while 0 < filled && filled < self.len {
            let step = filled.min(self.len - filled);
            self.copy_from(filled, self, 0, step)?;
            filled += step;
        }
        Ok(())
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len);
        // SAFETY: the span is readable for `len` bytes, and the copy initialises as many of the
        // new vector's.
        unsafe {
            ptr::copy_nonoverlapping(self.as_ptr(), bytes.as_mut_ptr(), self.len);
            bytes.set_len(self.len);
        }
        bytes
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:p}", self.len, self.start)
    }
}
