//! Looks into values, and makes the host twins of those that are on a device.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, null_mut};

use ort_sys::{
    ONNXTensorElementDataType, OrtAllocatorType, OrtMemType, OrtMemoryInfoDeviceType, OrtValue,
};

use crate::{MACHINE, REAL, Result, check};

pub struct Tensor {
    pub data: *mut c_void,
    pub dims: Vec<i64>,
    element: ONNXTensorElementDataType,
    /// The ordinal, unless the tensor is in host memory.
    pub device: Option<c_int>,
}

pub struct Twin(pub *mut OrtValue);

impl Drop for Twin {
    fn drop(&mut self) {
        // SAFETY: the value is ours, or null.
        unsafe { (REAL.ReleaseValue)(self.0) }
    }
}

impl Tensor {
    /// # Safety
    /// The value must be live, or null.
    pub unsafe fn of(value: *const OrtValue) -> Result<Option<Tensor>> {
        let (mut is_tensor, mut info, mut rank, mut data) = (0, null_mut(), 0, null_mut());
        let mut element = ONNXTensorElementDataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
        // SAFETY: the caller's promise, and `dims` has room for the rank.
        unsafe {
            if value.is_null()
                || check((REAL.IsTensor)(value, &mut is_tensor)).map(|()| is_tensor)? == 0
            {
                return Ok(None);
            }
            check((REAL.GetTensorTypeAndShape)(value, &mut info))?;
            check((REAL.GetTensorElementType)(info, &mut element))?;
            check((REAL.GetDimensionsCount)(info, &mut rank))?;
            let mut dims = vec![0; rank];
            check((REAL.GetDimensions)(info, dims.as_mut_ptr(), rank))?;
            (REAL.ReleaseTensorTypeAndShapeInfo)(info);
            check((REAL.GetTensorMutableData)(value.cast_mut(), &mut data))?;
            Ok(Some(Tensor { data, dims, element, device: device_of(value)? }))
        }
    }

    pub fn bytes(&self) -> usize {
        // By ONNX's numbers for the types.
        let size = match self.element as i32 {
            2 | 3 | 9 | 17..=20 => 1,
            4 | 5 | 10 | 16 => 2,
            1 | 6 | 12 => 4,
            7 | 11 | 13 => 8,
            _ => MACHINE.violation(format!("a {:?} is on the device", self.element)),
        };
        self.dims.iter().product::<i64>() as usize * size
    }

    /// A copy, since an output that passes an input through outlives the kernel.
    ///
    /// # Safety
    /// `host` must point to the tensor's bytes.
    pub unsafe fn copy_from(&self, host: *const u8) -> Result<Twin> {
        let (mut allocator, mut twin, mut data) = (null_mut(), Twin(null_mut()), null_mut());
        let (dims, rank) = (self.dims.as_ptr(), self.dims.len());
        // SAFETY: the caller's promise, and the twin has the same size.
        unsafe {
            check((REAL.GetAllocatorWithDefaultOptions)(&mut allocator))?;
            check((REAL.CreateTensorAsOrtValue)(allocator, dims, rank, self.element, &mut twin.0))?;
            check((REAL.GetTensorMutableData)(twin.0, &mut data))?;
            if self.bytes() > 0 {
                host.copy_to(data.cast(), self.bytes());
            }
        }
        Ok(twin)
    }

    /// # Safety
    /// `host` must point to the tensor's bytes for as long as the twin lives.
    pub unsafe fn view_at(&self, host: *mut u8) -> Result<Twin> {
        let (mut memory, mut twin) = (null_mut(), Twin(null_mut()));
        let allocator = OrtAllocatorType::OrtDeviceAllocator;
        // SAFETY: the caller's promise. The value keeps its own copy of the memory's description.
        unsafe {
            check((REAL.CreateCpuMemoryInfo)(
                allocator,
                OrtMemType::OrtMemTypeDefault,
                &mut memory,
            ))?;
            let status = (REAL.CreateTensorWithDataAsOrtValue)(
                memory,
                host.cast(),
                self.bytes(),
                self.dims.as_ptr(),
                self.dims.len(),
                self.element,
                &mut twin.0,
            );
            (REAL.ReleaseMemoryInfo)(memory);
            check(status).map(|()| twin)
        }
    }
}

unsafe fn device_of(tensor: *const OrtValue) -> Result<Option<c_int>> {
    let (mut memory, mut name, mut ordinal) = (ptr::null(), ptr::null(), 0);
    let mut kind = OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_CPU;
    // SAFETY: the tensor is live, and so are its memory's description and name.
    unsafe {
        check((REAL.GetTensorMemoryInfo)(tensor, &mut memory))?;
        check((REAL.MemoryInfoGetName)(memory, &mut name))?;
        check((REAL.MemoryInfoGetId)(memory, &mut ordinal))?;
        (REAL.MemoryInfoGetDeviceType)(memory, &mut kind);
        match CStr::from_ptr(name) {
            name if name == c"Cuda" => Ok(Some(ordinal)),
            name if name == c"CudaPinned" => Ok(None),
            _ if matches!(kind, OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_CPU) => Ok(None),
            name => {
                MACHINE.violation(format!("a value is in {name:?} memory, which is not CUDA's"))
            }
        }
    }
}
