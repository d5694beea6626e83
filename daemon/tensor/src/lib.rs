//! Tensors inside the daemon: a checked type and shape over memory of that size, and copies of them.
//!
//! It may touch spans and a GPU's streams. It knows nothing of engines or requests.

mod copier;
pub mod copy;
mod left_out;
mod memory_limit;
mod padding;
mod pool;
pub mod signature;
pub mod values;
pub mod working_memory;

use std::fmt;
use std::ops::Range;

use pillion_memory::Span;
use pillion_protocol::shape::{self, Shape};
use pillion_protocol::{DType, Error, Result, error};

pub use self::copier::{Copier, HostCopies};
pub use self::left_out::LeftOut;
pub use self::memory_limit::check_memory;
pub use self::padding::{Lengths, PADDED_AXES, PaddedAxis, Padding, Trim};
pub use self::pool::Pool;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub dtype: DType,
    pub shape: Shape,
}

/// Dense and row-major.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub layout: Layout,
    pub data: Span,
}

/// Most models have no more inputs than this, and no more outputs.
pub type Few<T> = smallvec::SmallVec<[T; 4]>;

impl Layout {
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: Shape::from_slice(shape) }
    }

    /// Fails for byte strings, and for a shape that is over the limits.
    pub fn size(&self) -> Result<usize> {
        shape::checked_size(self.dtype, &self.shape)?
            .ok_or_else(|| error!(ModelError, "byte strings have no fixed size"))
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn rows(&self) -> Option<usize> {
        self.shape.first().copied()
    }

    pub fn with_axis(&self, axis: usize, length: usize) -> Self {
        let mut changed = self.clone();
        if let Some(slot) = changed.shape.get_mut(axis) {
            *slot = length;
        }
        changed
    }
}

/// The derived one would copy the shape an axis at a time.
impl Clone for Layout {
    fn clone(&self) -> Self {
        Self::new(self.dtype, &self.shape)
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

impl Tensor {
    pub fn zeros(layout: Layout) -> Result<Self> {
        Ok(Self { data: Span::private(layout.size()?).map_err(memory_error)?, layout })
    }

    pub fn from_bytes(layout: Layout, bytes: &[u8]) -> Result<Self> {
        shape::check_len(layout.dtype, &layout.shape, bytes.len())?;
        Ok(Self { layout, data: Span::private_from(bytes).map_err(memory_error)? })
    }

    /// A view of some of its first axis.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let start = self.end_of_rows(0, rows.start)?;
        let data = self.data.slice(start, self.end_of_rows(start, rows.len())? - start);
        Ok(Self { layout: self.layout.with_axis(0, rows.len()), data: data.map_err(memory_error)? })
    }

    /// Where so many rows end that start at byte `start`.
    fn end_of_rows(&self, start: usize, rows: usize) -> Result<usize> {
        let row = self.layout.with_axis(0, 1);
        if row.dtype != DType::Bytes {
            return Ok(start + rows * row.size()?);
        }
        (0..rows * row.elements()).try_fold(start, |at, _| {
            let mut length = [0; 4];
            self.data.read(at, &mut length).map_err(memory_error)?;
            Ok(at + length.len() + u32::from_le_bytes(length) as usize)
        })
    }
}

pub fn memory_error(cause: pillion_memory::Error) -> Error {
    use pillion_memory::Error::{Device, NoGpu, OutOfMemory, OverLimit, TooManyRegions};
    use pillion_memory::device::Cause;
    use rustix::io::Errno;

    if let pillion_memory::Error::Os { cause: os, .. } = &cause {
        match Errno::from_io_error(os) {
            Some(Errno::NOENT) => return error!(NotFound, "{cause}"),
            Some(Errno::ACCESS | Errno::PERM) => return error!(PermissionDenied, "{cause}"),
            Some(Errno::NOMEM | Errno::MFILE | Errno::NFILE) => {
                return error!(Overloaded, "{cause}");
            }
            _ => {}
        }
    }
    match cause {
        OutOfMemory(_) | OverLimit { .. } | TooManyRegions(_) => error!(Overloaded, "{cause}"),
        Device(failure) if failure.cause == Cause::OutOfMemory => {
            error!(Overloaded, "the GPU is out of memory: {failure}")
        }
        Device(failure) => error!(ModelError, "the GPU's driver: {failure}"),
        NoGpu { .. } => error!(NotFound, "{cause}"),
        _ => error!(InvalidRequest, "{cause}"),
    }
}

/// Puts what an error is about in front of its message.
pub fn about(subject: impl fmt::Display, error: Error) -> Error {
    Error::new(error.kind(), format!("{subject}: {}", error.message()))
}
