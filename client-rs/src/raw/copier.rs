//! Copies to and from the tensors of a provider on a GPU.

use std::ptr::NonNull;

use pillion_memory::device::Stream;
use pillion_memory::{Error as MemoryError, Runs, Span};
use pillion_protocol::{Result, error};

use crate::errors::device_error;
use crate::{BatchTensor, Device};

/// Each copy waits for all of this process's work on the GPU, and is complete when it returns.
pub struct Copier(Stream);

impl Copier {
    pub fn new(device: &Device) -> Result<Self> {
        Stream::new(device.0).map(Self).map_err(device_error)
    }

    /// The same values in this process's own memory on the GPU.
    pub fn duplicate(&mut self, tensor: &BatchTensor) -> Result<BatchTensor> {
        let span = self.0.gpu().allocate(tensor.size()).map_err(device_error)?;
        self.copy(&span, &tensor.span).map_err(device_error)?;
        Ok(BatchTensor { span, _lease: None, ..tensor.clone() })
    }

    /// # Safety
    /// `source` must have as many bytes as the tensor, on this GPU or else on the host.
    pub unsafe fn fill(
        &mut self,
        tensor: &BatchTensor,
        source: *const u8,
        is_on_device: bool,
    ) -> Result<()> {
        let start = NonNull::new(source.cast_mut());
        let start = start.ok_or_else(|| error!(InvalidRequest, "its address is null"))?;
        let gpu = is_on_device.then(|| self.0.gpu());
        // SAFETY: the caller's promise. It is only read, and not after the copy has returned.
        let source = unsafe { Span::borrowed(start, tensor.size(), gpu) };
        self.copy(&tensor.span, &source).map_err(device_error)
    }

    pub fn fetch(&mut self, tensor: &BatchTensor) -> Result<Vec<u8>> {
        self.fetch_span(&tensor.span)
    }

    /// # Safety
    /// `source` must have `len` bytes on this GPU.
    pub unsafe fn fetch_from(&mut self, source: *const u8, len: usize) -> Result<Vec<u8>> {
        let start = NonNull::new(source.cast_mut());
        let start = start.ok_or_else(|| error!(InvalidRequest, "its address is null"))?;
        // SAFETY: the caller's promise. It is only read, and not after the copy has returned.
        self.fetch_span(&unsafe { Span::borrowed(start, len, Some(self.0.gpu())) })
    }

    fn fetch_span(&mut self, span: &Span) -> Result<Vec<u8>> {
        let staged = self.0.gpu().allocate_pinned(span.len()).map_err(device_error)?;
        self.copy(&staged, span).map_err(device_error)?;
        Ok(staged.to_vec())
    }

    fn copy(&mut self, to: &Span, from: &Span) -> Result<(), MemoryError> {
        self.0.gpu().wait_for_all()?;
        let queued = self.0.copy(to, from, Runs::one(0, 0, from.len()));
        queued.and(self.0.wait())
    }
}
