use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use crate::device::{Dependents, Gpu};
use crate::{Error, Runs, check_range};

/// Keeps the memory of a [`Span`] alive.
pub trait Backing: Send + Sync {
    /// False once the memory has been taken away, after which it reads as zeros.
    fn is_intact(&self) -> bool {
        true
    }

    /// `None` for the host's memory.
    fn gpu(&self) -> Option<Gpu> {
        None
    }

    /// Present if it is an allocation of a GPU's driver.
    fn dependents(&self) -> Option<&Dependents> {
        None
    }

    /// Whether it is a shared mapping of ordinary pages, in a file that cannot shrink.
    fn is_sealed(&self) -> bool {
        false
    }

    /// Whether [`Backing::pin`] would start to pin it.
    fn would_pin(&self) -> bool {
        false
    }

    /// See [`Span::pin`].
    fn pin(self: Arc<Self>, _gpu: Gpu) -> bool {
        false
    }
}

/// Memory that the caller keeps.
struct Borrowed(Option<Gpu>);

impl Backing for Borrowed {
    fn gpu(&self) -> Option<Gpu> {
        self.0
    }
}

/// A checked run of bytes that another process may write at any moment.
///
/// It gives no reference to its bytes: they are copied out, or their address goes to an engine.
/// If they lie on a GPU, only a [`crate::device::Stream`] can copy them.
#[derive(Clone)]
pub struct Span {
    start: NonNull<u8>,
    len: usize,
    gpu: Option<Gpu>,
    backing: Arc<dyn Backing>,
}

// SAFETY: the backing is `Send` and `Sync`, and the bytes are only ever copied as plain bytes, of
// which every value is valid.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    /// # Safety
    /// The `len` bytes at `start` must be readable and writable while `backing` lives, on the GPU
    /// that it names if any.
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize, backing: Arc<dyn Backing>) -> Self {
        Self { start, len, gpu: backing.gpu(), backing }
    }

    /// # Safety
    /// The `len` bytes at `start`, on `gpu` or else on the host, must allow whatever is done with
    /// the span and its clones, for as long as that is done.
    pub unsafe fn borrowed(start: NonNull<u8>, len: usize, gpu: Option<Gpu>) -> Self {
        Self { start, len, gpu, backing: Arc::new(Borrowed(gpu)) }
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

    /// `None` for the host's memory.
    pub fn gpu(&self) -> Option<Gpu> {
        self.gpu
    }

    /// Whether `gpu` can copy straight from and to this host memory. If its region may be pinned
    /// and is not, that starts in the background.
    pub fn pin(&self, gpu: Gpu) -> bool {
        self.backing.clone().pin(gpu)
    }

    /// Those who are told before its memory is freed.
    pub fn dependents(&self) -> Option<&Dependents> {
        self.backing.dependents()
    }

    pub(crate) fn is_sealed(&self) -> bool {
        self.backing.is_sealed()
    }

    pub(crate) fn would_pin(&self) -> bool {
        self.backing.would_pin()
    }

    /// Whether no other span shares its backing.
    pub fn is_sole(&mut self) -> bool {
        Arc::get_mut(&mut self.backing).is_some()
    }

    /// Ask after the last access: memory can go in the middle of one.
    pub fn is_intact(&self) -> bool {
        self.backing.is_intact()
    }

    /// Whether both start at the same byte.
    pub fn is_at(&self, other: &Span) -> bool {
        (self.start, self.gpu) == (other.start, other.gpu)
    }

    pub fn overlaps(&self, other: &Span) -> bool {
        let (start, other_start) = (self.as_ptr().addr(), other.as_ptr().addr());
        self.gpu == other.gpu
            && start.max(other_start) < (start + self.len).min(other_start + other.len)
    }

    pub fn slice(&self, offset: usize, len: usize) -> Result<Span, Error> {
        check_range(offset, len, self.len)?;
        let start = self.start.map_addr(|start| start.saturating_add(offset));
        Ok(Span { start, len, gpu: self.gpu, backing: self.backing.clone() })
    }

    pub fn copy_from(&self, source: &Span, runs: Runs) -> Result<(), Error> {
        self.require_host()?;
        source.require_host()?;
        runs.check(self, source)?;
        for Runs { to, from, len, .. } in runs.each() {
            // SAFETY: `check` found the runs inside their spans, and `copy` allows overlap.
            unsafe { ptr::copy(source.as_ptr().add(from), self.as_ptr().add(to), len) };
        }
        Ok(())
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.require_host()?;
        check_range(offset, bytes.len(), self.len)?;
        // SAFETY: `check_range` found the run inside this span.
        unsafe { ptr::copy(bytes.as_ptr(), self.as_ptr().add(offset), bytes.len()) };
        Ok(())
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        self.require_host()?;
        check_range(offset, bytes.len(), self.len)?;
        // SAFETY: `check_range` found the run inside this span.
        unsafe { ptr::copy(self.as_ptr().add(offset), bytes.as_mut_ptr(), bytes.len()) };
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
            self.copy_from(self, Runs::one(filled, 0, step))?;
            filled += step;
        }
        Ok(())
    }

    /// # Panics
    /// If it lies on a GPU.
    pub fn to_vec(&self) -> Vec<u8> {
        self.require_host().expect("a tensor is fetched before it is read");
        let mut bytes = Vec::with_capacity(self.len);
        // SAFETY: the span is readable for `len` bytes, and the copy initialises as many of the
        // new vector's.
        unsafe {
            ptr::copy_nonoverlapping(self.as_ptr(), bytes.as_mut_ptr(), self.len);
            bytes.set_len(self.len);
        }
        bytes
    }

    fn require_host(&self) -> Result<(), Error> {
        if self.gpu.is_some() { Err(Error::OnDevice) } else { Ok(()) }
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:p}", self.len, self.start)
    }
}
