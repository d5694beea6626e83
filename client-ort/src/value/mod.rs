//! `OrtValue`s: reading the program's, and making those that it gets.

mod allocator;
mod output;

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

use ort_sys::ONNXTensorElementDataType::{self, *};
use ort_sys::OrtAllocatorType::OrtDeviceAllocator;
use ort_sys::OrtMemType::OrtMemTypeDefault;
use ort_sys::{OrtMemoryInfo, OrtValue};
use pillion::raw::{self, Placement};
use pillion::{Client, DType, Device, Input, View};
use smallvec::{SmallVec, smallvec};

pub use self::output::{copied, on_device, on_host};
use crate::real::{self, Owned};
use crate::status::Result;

/// Up to this size, copying a tensor costs less than sharing it.
pub const SMALL_BYTES: usize = 4096;

const TYPES: [(ONNXTensorElementDataType, DType); 14] = [
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, DType::Float32),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, DType::Int64),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, DType::Int32),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16, DType::Int16),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8, DType::Int8),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64, DType::UInt64),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32, DType::UInt32),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16, DType::UInt16),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, DType::UInt8),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, DType::Bool),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, DType::Float16),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, DType::BFloat16),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, DType::Float64),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING, DType::Bytes),
];

pub type Value = Owned<OrtValue>;

/// Where a tensor lies.
#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    Host,
    /// With ONNX Runtime's name for that kind of memory, and the GPU's number.
    Gpu(&'static CStr, c_int),
}

impl Memory {
    /// `None` for a device that the daemon cannot reach.
    ///
    /// # Safety
    /// It must be live.
    pub unsafe fn of(info: *const OrtMemoryInfo) -> Result<Option<Self>> {
        // SAFETY: the caller's promise. The kind is read as a number, as there may be new ones.
        unsafe {
            let mut kind: c_int = 0;
            entry!(MemoryInfoGetDeviceType)(info, (&raw mut kind).cast());
            if kind == 0 {
                return Ok(Some(Self::Host));
            }
            Ok(match &*real::text(get!(MemoryInfoGetName(info))?) {
                "CudaPinned" | "HipPinned" => Some(Self::Host),
                "Cuda" => Some(Self::Gpu(c"Cuda", get!(MemoryInfoGetId(info))?)),
                "Hip" => Some(Self::Gpu(c"Hip", get!(MemoryInfoGetId(info))?)),
                _ => None,
            })
        }
    }

    pub fn describe(self) -> Result<Owned<OrtMemoryInfo>> {
        let (name, number) = if let Self::Gpu(name, at) = self { (name, at) } else { (c"Cpu", 0) };
        // SAFETY: the name is a C string.
        unsafe {
            create!(
                CreateMemoryInfo(name.as_ptr(), OrtDeviceAllocator, number, OrtMemTypeDefault),
                ReleaseMemoryInfo
            )
        }
    }
}

/// A dense tensor of the program's. It must not outlive its value.
pub struct Tensor {
    value: *mut OrtValue,
    pub dtype: DType,
    pub shape: SmallVec<[usize; 6]>,
    pub data: *mut u8,
    /// 0 for strings.
    pub size: usize,
    pub is_on_gpu: bool,
}

impl Tensor {
    /// `None` for any value that a shared model cannot take.
    ///
    /// # Safety
    /// It must be null, or live for as long as the result.
    pub unsafe fn of(value: *const OrtValue) -> Result<Option<Self>> {
        // SAFETY: the caller's promise. The type is read as a number, as there may be new ones.
        unsafe {
            if value.is_null() || get!(IsTensor(value))? == 0 || get!(HasValue(value))? == 0 {
                return Ok(None);
            }
            let info = create!(GetTensorTypeAndShape(value), ReleaseTensorTypeAndShapeInfo)?;
            let (info, mut element) = (info.as_ptr(), 0 as c_int);
            ort!(GetTensorElementType(info, (&raw mut element).cast()))?;
            let mut shape: SmallVec<[usize; 6]> = smallvec![0; get!(GetDimensionsCount(info))?];
            ort!(GetDimensions(info, shape.as_mut_ptr().cast(), shape.len()))?;
            let known = TYPES.iter().find(|&&(known, _)| known as c_int == element);
            let memory = Memory::of(get!(GetTensorMemoryInfo(value))?)?;
            let Some((&(_, dtype), memory)) = known.zip(memory) else { return Ok(None) };
            let value = value.cast_mut();
            let data = get!(GetTensorMutableData(value))?.cast();
            let size = shape.iter().product::<usize>() * dtype.size().unwrap_or(0);
            Ok(Some(Self { value, dtype, shape, data, size, is_on_gpu: memory != Memory::Host }))
        }
    }

    /// Empty unless it has numbers on the host.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the value is live and has this size, and a program leaves a run's inputs alone.
        unsafe { real::items(self.data, if self.is_on_gpu { 0 } else { self.size }) }
    }

    /// `None` on the host, and if it is empty.
    pub fn device(&self) -> pillion::Result<Option<Device>> {
        (self.is_on_gpu && self.size > 0).then(|| raw::device_at(self.data.addr())).transpose()
    }

    /// Where the daemon sees it with no copy, if it does.
    pub fn view(&self, client: &Client, device: Option<&Device>) -> pillion::Result<Option<View>> {
        if device.is_none() && self.size <= SMALL_BYTES {
            return Ok(None);
        }
        let Self { data: pointer, dtype, ref shape, .. } = *self;
        raw::locate(client, Placement { device, pointer, dtype, shape })
    }

    /// As an input that is copied.
    pub fn input(&self) -> Result<Input<'_>> {
        if self.dtype != DType::Bytes {
            return Ok(Input::bytes(self.dtype, &self.shape, self.bytes()));
        }
        let mut strings = Vec::new();
        for at in 0..self.shape.iter().product() {
            // SAFETY: the value is live, and the buffer has the length that it gave.
            unsafe {
                let mut text = vec![0_u8; get!(GetStringTensorElementLength(self.value, at))?];
                ort!(GetStringTensorElement(self.value, text.len(), at, text.as_mut_ptr().cast()))?;
                strings.push(text);
            }
        }
        Ok(Input::strings(&self.shape, strings))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let end = |tensor: &Self| tensor.data.addr() + tensor.size;
        self.data.addr() < end(other) && other.data.addr() < end(self)
    }

    fn write_strings(value: *mut OrtValue, strings: &[&[u8]]) -> Result {
        for (at, text) in strings.iter().enumerate() {
            let mut place = null_mut();
            // SAFETY: the value is live, and the place has the length that was asked for. Unlike
            // `FillStringTensor`, this keeps NULs.
            unsafe {
                ort!(GetResizedStringTensorElementBuffer(value, at, text.len(), &mut place))?;
                place.cast::<u8>().copy_from(text.as_ptr(), text.len());
            }
        }
        Ok(())
    }
}
