use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use pillion_protocol::shape::Shape;
use pillion_protocol::{DType, Result};

use super::pool::Block;
use crate::{Device, View};

/// An output that stayed on a GPU. A clone shares its memory, which is used again once the last
/// clone is gone and the stream that its request followed has done the work that it has then.
#[derive(Clone)]
pub struct DeviceTensor(Arc<Owner>);

struct Owner {
    /// `None` only while it is being dropped.
    block: Option<Arc<Block>>,
    dtype: DType,
    shape: Shape,
    size: usize,
}

impl DeviceTensor {
    /// `size` must be what the type and shape give, and must fit in the block.
    pub(super) fn new(block: Arc<Block>, dtype: DType, shape: Shape, size: usize) -> Self {
        Self(Arc::new(Owner { block: Some(block), dtype, shape, size }))
    }

    /// The GPU that it lies on.
    pub fn device(&self) -> Device {
        self.block().device()
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The length of each axis. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// Its address on the device, for the program's own kernels, while it lives.
    pub fn as_ptr(&self) -> *mut c_void {
        self.block().as_ptr().cast()
    }

    /// Copies it from the device, and waits for that.
    pub fn read(&self) -> Result<Vec<u8>> {
        self.block().read(self.0.size)
    }

    /// Says that work in `stream`, or with `None` in any, may outlast it. Unless its request
    /// followed that stream, its memory is then used again only after a wait for the whole GPU.
    pub fn note_use_in(&self, stream: Option<*mut c_void>) {
        self.block().note_use_in(stream.map(<*mut c_void>::addr));
    }

    pub(crate) fn view(&self) -> View {
        self.block().view(self.dtype(), self.shape()).expect("it fits in its block")
    }

    #[cfg(feature = "raw")]
    pub(crate) fn write(&self, bytes: &[u8]) -> Result<()> {
        pillion_protocol::shape::check_len(self.dtype(), self.shape(), bytes.len())?;
        self.block().write(bytes)
    }

    fn block(&self) -> &Arc<Block> {
        self.0.block.as_ref().expect("it is not being dropped")
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.block.take().into_iter().for_each(Block::release);
    }
}

impl fmt::Debug for DeviceTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceTensor({} {:?} on {})", self.dtype(), self.shape(), self.device().0)
    }
}
