//! One input or output of a batch.

use std::ffi::c_void;
use std::fmt;

use pillion_memory::Span;
use pillion_protocol::DType;
use pillion_protocol::shape::Shape;

use super::keeping::Lease;

/// Where a tensor of a batch lies, on the host or on a GPU. No later batch uses that memory while
/// this or a clone of it lives.
#[derive(Clone)]
pub struct BatchTensor {
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    pub(crate) span: Span,
    /// `None` in this process's own memory.
    pub(crate) _lease: Option<Lease>,
}

impl BatchTensor {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The address of its elements, in row-major order.
    pub fn as_ptr(&self) -> *mut c_void {
        self.span.as_ptr().cast()
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.span.len()
    }

    /// Whether its address is one on the provider's GPU.
    pub fn is_on_device(&self) -> bool {
        self.span.gpu().is_some()
    }
}

impl fmt::Debug for BatchTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BatchTensor({} {:?})", self.dtype, self.shape)
    }
}
