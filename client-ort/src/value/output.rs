//! Turns the daemon's outputs into the program's values.

use ort_sys::{ONNXTensorElementDataType, OrtAllocator};
use pillion::{AnyTensor, DType, DeviceTensor, raw};

use super::allocator::Lender;
use super::{Memory, SMALL_BYTES, TYPES, Tensor, Value};
use crate::status::{Result, Status};

/// A value over the tensor's own memory, unless it is small or has strings.
pub fn on_host(tensor: &AnyTensor) -> Result<Value> {
    let (dtype, shape, size) = (tensor.dtype(), tensor.shape(), raw::byte_len(tensor));
    if dtype == DType::Bytes {
        let value = allocate(default_allocator()?, dtype, shape)?;
        Tensor::write_strings(value.as_ptr(), &tensor.strings()?).map(|()| value)
    } else if size <= SMALL_BYTES {
        copied(dtype, shape, tensor.as_bytes())
    } else {
        let lender = Lender::new(Memory::Host, raw::pointer(tensor).cast(), size, tensor.clone())?;
        allocate(lender.as_allocator(), dtype, shape)
    }
}

pub fn on_device(tensor: DeviceTensor, memory: Memory) -> Result<Value> {
    let (dtype, shape, data) = (tensor.dtype(), tensor.shape(), tensor.as_ptr());
    let size = raw::size_of(dtype, shape)?;
    if size > 0 {
        let lender = Lender::new(memory, data, size, tensor.clone())?;
        return allocate(lender.as_allocator(), dtype, shape);
    }
    // An empty value would never ask its allocator for memory, and so would not keep it alive.
    let (element, axes, rank) = (element(dtype)?, shape.as_ptr().cast(), shape.len());
    let info = memory.describe()?;
    // SAFETY: the shape has that rank, and nothing lies behind the pointer.
    unsafe {
        let info = info.as_ptr();
        create!(CreateTensorWithDataAsOrtValue(info, data, 0, axes, rank, element), ReleaseValue)
    }
}

/// A value with numbers of its own.
pub fn copied(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Value> {
    assert_eq!(raw::size_of(dtype, shape)?, bytes.len());
    let value = allocate(default_allocator()?, dtype, shape)?;
    if !bytes.is_empty() {
        // SAFETY: the value is new, and has that many bytes.
        unsafe {
            let data = get!(GetTensorMutableData(value.as_ptr()))?;
            data.copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len());
        }
    }
    Ok(value)
}

impl Tensor {
    /// Fills a place on the host that the program gave for the output `name`.
    pub fn write(&self, name: &str, output: &AnyTensor) -> Result {
        let (expected, given) = ((output.dtype(), output.shape()), (self.dtype, &self.shape[..]));
        if expected != given {
            return Err(Status::invalid(format!(
                "output {name:?}: expected a place for {} {:?}, got {} {:?}",
                expected.0, expected.1, given.0, given.1
            )));
        }
        if self.dtype == DType::Bytes {
            return Self::write_strings(self.value, &output.strings()?);
        }
        if self.size > 0 {
            assert!(!self.is_on_gpu, "the daemon fills a place on a GPU");
            // SAFETY: both are on the host, and have this type and shape.
            unsafe { self.data.copy_from(raw::pointer(output), self.size) };
        }
        Ok(())
    }
}

fn allocate(allocator: *mut OrtAllocator, dtype: DType, shape: &[usize]) -> Result<Value> {
    let (element, axes, rank) = (element(dtype)?, shape.as_ptr().cast(), shape.len());
    // SAFETY: the allocator is live, and the shape has that rank.
    unsafe { create!(CreateTensorAsOrtValue(allocator, axes, rank, element), ReleaseValue) }
}

fn default_allocator() -> Result<*mut OrtAllocator> {
    // SAFETY: the call has no preconditions.
    unsafe { get!(GetAllocatorWithDefaultOptions()) }
}

fn element(dtype: DType) -> Result<ONNXTensorElementDataType> {
    let known = TYPES.iter().find(|&&(_, known)| known == dtype).map(|&(element, _)| element);
    known.ok_or_else(|| Status::failed(format!("ONNX has no type for {dtype}")))
}
