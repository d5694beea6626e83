//! Tensors as ONNX Runtime's C API holds them. The `ort` crate's own would need a Rust reference
//! to a client's memory, and its strings must be UTF-8.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use ort::sys::{self, ONNXTensorElementDataType as ElementType};
use pillion_memory::device::Gpu;
use pillion_memory::{Backing, Span};
use pillion_protocol::shape::Shape;
use pillion_protocol::{DType, Result, error, fail, strings};
use pillion_tensor::{Layout, Tensor};
use smallvec::SmallVec;

use super::{Session, check};

/// `call!(Function(arguments))` calls the API and checks its status.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check((ort::api().$function)($($argument),*))
    };
}

pub(super) use call;

/// Says where a tensor lies.
pub struct Memory(*mut sys::OrtMemoryInfo);

impl Memory {
    const ALLOCATOR: sys::OrtAllocatorType = sys::OrtAllocatorType::OrtDeviceAllocator;
    const KIND: sys::OrtMemType = sys::OrtMemType::OrtMemTypeDefault;

    pub fn host() -> Result<Self> {
        let mut info = ptr::null_mut();
        // SAFETY: `info` is a valid place for the result.
        unsafe { call!(CreateCpuMemoryInfo(Self::ALLOCATOR, Self::KIND, &mut info)) }?;
        Ok(Self(info))
    }

    pub fn cuda(gpu: Gpu) -> Result<Self> {
        let (mut info, ordinal) = (ptr::null_mut(), gpu.description().ordinal as i32);
        // SAFETY: the name is static, and `info` is a valid place for the result.
        unsafe {
            call!(CreateMemoryInfo(
                c"Cuda".as_ptr(),
                Self::ALLOCATOR,
                ordinal,
                Self::KIND,
                &mut info
            ))
        }?;
        Ok(Self(info))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: we made it, and values keep their own copies.
        unsafe { (ort::api().ReleaseMemoryInfo)(self.0) }
    }
}

pub struct Value {
    raw: *mut sys::OrtValue,
    /// Memory of ours that the value may point into.
    _borrowed: SmallVec<[Span; 3]>,
    /// Whose weights or allocator it may point into.
    _session: Option<Arc<Session>>,
}

// SAFETY: a value has no tie to a thread.
unsafe impl Send for Value {}
// SAFETY: once shared as a `Backing`, it is only dropped.
unsafe impl Sync for Value {}

impl Backing for Value {}

impl Value {
    /// Over the tensor's own memory, which must be there whenever the value is used. Byte strings
    /// are copied.
    pub fn of(tensor: &Tensor, memory: &Memory) -> Result<Self> {
        let Tensor { layout, data } = tensor;
        let shape: SmallVec<[i64; 6]> = layout.shape.iter().map(|&length| length as i64).collect();
        let (axes, rank, element) = (shape.as_ptr(), shape.len(), element_type(layout.dtype)?);
        let mut value = Self { raw: ptr::null_mut(), _borrowed: SmallVec::new(), _session: None };
        if layout.dtype == DType::Bytes {
            let mut allocator = ptr::null_mut();
            // SAFETY: `axes` has `rank` entries, and the default allocator lives for ever.
            unsafe {
                call!(GetAllocatorWithDefaultOptions(&mut allocator))?;
                call!(CreateTensorAsOrtValue(allocator, axes, rank, element, &mut value.raw))?;
            }
            value.write_strings(&strings::split(&data.to_vec(), layout.elements())?)?;
        } else {
            let (start, len, raw) = (data.as_ptr().cast(), data.len(), &mut value.raw);
            // SAFETY: `axes` has `rank` entries, and the call only notes the address.
            unsafe {
                call!(CreateTensorWithDataAsOrtValue(
                    memory.0, start, len, axes, rank, element, raw
                ))
            }?;
        }
        Ok(value)
    }

    /// # Safety
    /// `raw` must be an output of `session` for these `inputs`, which nothing else will release.
    pub(crate) unsafe fn adopt(
        raw: *mut sys::OrtValue,
        inputs: &[Tensor],
        session: Arc<Session>,
    ) -> Self {
        Self {
            raw,
            _borrowed: inputs.iter().map(|input| input.data.clone()).collect(),
            _session: Some(session),
        }
    }

    pub fn as_ptr(&self) -> *mut sys::OrtValue {
        self.raw
    }

    pub fn into_tensor(self) -> Result<Tensor> {
        let layout = self.layout()?;
        if layout.dtype == DType::Bytes {
            let encoded = self.read_strings(layout.elements())?;
            return Tensor::from_bytes(layout, &encoded);
        }
        let (mut start, len) = (ptr::null_mut(), layout.size()?);
        // SAFETY: the value is a tensor, as it has a layout.
        unsafe { call!(GetTensorMutableData(self.raw, &mut start)) }?;
        match NonNull::new(start.cast()) {
            Some(start) => {
                // SAFETY: a tensor of this layout has `len` bytes there while the value lives.
                Ok(Tensor { layout, data: unsafe { Span::from_raw(start, len, Arc::new(self)) } })
            }
            None => Tensor::from_bytes(layout, &[]),
        }
    }

    fn layout(&self) -> Result<Layout> {
        if self.raw.is_null() {
            fail!(ModelError, "ONNX Runtime left an output empty");
        }
        let (mut info, mut code, mut rank) = (ptr::null_mut(), 0_i32, 0);
        let mut axes = SmallVec::<[i64; 6]>::new();
        // SAFETY: `info` is used only between its making and its release, `axes` has room for
        // `rank` entries, and the element type is an `i32`, read as one since a newer library
        // has values that the enum lacks.
        unsafe {
            call!(GetTensorTypeAndShape(self.raw, &mut info))?;
            let read = call!(GetTensorElementType(info, (&raw mut code).cast()))
                .and_then(|()| call!(GetDimensionsCount(info, &mut rank)))
                .and_then(|()| {
                    axes.resize(rank, 0);
                    call!(GetDimensions(info, axes.as_mut_ptr(), rank))
                });
            (ort::api().ReleaseTensorTypeAndShapeInfo)(info);
            read?;
        }
        let dtype = pillion_onnx::dtype_of(code).ok_or_else(|| {
            error!(ModelError, "an output has ONNX type {code}, which is not served")
        })?;
        Ok(Layout { dtype, shape: axes.iter().map(|&length| length as usize).collect::<Shape>() })
    }

    fn write_strings(&self, strings: &[&[u8]]) -> Result<()> {
        for (index, string) in strings.iter().enumerate() {
            let mut buffer = ptr::null_mut();
            // SAFETY: the call checks `index`, and gives a buffer of the length asked for.
            unsafe {
                call!(GetResizedStringTensorElementBuffer(
                    self.raw,
                    index,
                    string.len(),
                    &mut buffer
                ))?;
                ptr::copy_nonoverlapping(string.as_ptr(), buffer.cast(), string.len());
            }
        }
        Ok(())
    }

    fn read_strings(&self, count: usize) -> Result<Vec<u8>> {
        let (mut encoded, mut string) = (Vec::new(), Vec::<u8>::new());
        for index in 0..count {
            let mut len = 0;
            // SAFETY: the calls check `index`, and `string` has room for `len` bytes.
            unsafe {
                call!(GetStringTensorElementLength(self.raw, index, &mut len))?;
                string.resize(len, 0);
                call!(GetStringTensorElement(self.raw, len, index, string.as_mut_ptr().cast()))?;
            }
            strings::push(&mut encoded, &string)?;
        }
        Ok(encoded)
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        // SAFETY: we own the value, and releasing null does nothing.
        unsafe { (ort::api().ReleaseValue)(self.raw) }
    }
}

fn element_type(dtype: DType) -> Result<ElementType> {
    Ok(match dtype {
        DType::Bool => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL,
        DType::UInt8 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
        DType::UInt16 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16,
        DType::UInt32 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32,
        DType::UInt64 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64,
        DType::Int8 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8,
        DType::Int16 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16,
        DType::Int32 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,
        DType::Int64 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,
        DType::Float16 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
        DType::BFloat16 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16,
        DType::Float32 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
        DType::Float64 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE,
        DType::Bytes => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING,
        _ => fail!(InvalidRequest, "ONNX Runtime takes no {dtype}"),
    })
}
