//! Looks into values, and makes the host twins of those that are on a device.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, null_mut};
use std::slice;

use ort_sys::{
    ONNXTensorElementDataType, OrtMemoryInfo, OrtMemoryInfoDeviceType, OrtStatusPtr, OrtValue,
};
use stand_in_machine::Event;

use crate::{MACHINE, REAL, Result, check, pass, status};

pub struct Tensor {
    pub address: usize,
    pub dims: Vec<i64>,
    pub element: ONNXTensorElementDataType,
    /// The ordinal, unless the tensor is in host memory.
    pub device: Option<c_int>,
}

pub struct Twin {
    pub value: *mut OrtValue,
    data: *mut c_void,
    bytes: usize,
}

impl Twin {
    pub fn contents(&self) -> Vec<u8> {
        match self.bytes {
            0 => vec![],
            // SAFETY: the value is ours, and has that many bytes.
            bytes => unsafe { slice::from_raw_parts(self.data.cast(), bytes) }.to_vec(),
        }
    }
}

impl Drop for Twin {
    fn drop(&mut self) {
        // SAFETY: the value is ours, or null.
        unsafe { (REAL.ReleaseValue)(self.value) }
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
            let mut memory = ptr::null();
            check((REAL.GetTensorMemoryInfo)(value, &mut memory))?;
            Ok(Some(Tensor { address: data as usize, dims, element, device: device_of(memory)? }))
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
        self.elements() * size
    }

    pub fn elements(&self) -> usize {
        self.dims.iter().product::<i64>() as usize
    }

    /// A copy, since an output that passes an input through outlives the run.
    pub fn twin(&self, contents: &[u8]) -> Result<Twin> {
        assert_eq!(contents.len(), self.bytes());
        let mut twin = Twin { value: null_mut(), data: null_mut(), bytes: contents.len() };
        let (mut allocator, dims, rank) = (null_mut(), self.dims.as_ptr(), self.dims.len());
        // SAFETY: the twin has the size of the contents.
        unsafe {
            check((REAL.GetAllocatorWithDefaultOptions)(&mut allocator))?;
            let value = &mut twin.value;
            check((REAL.CreateTensorAsOrtValue)(allocator, dims, rank, self.element, value))?;
            check((REAL.GetTensorMutableData)(twin.value, &mut twin.data))?;
            if !contents.is_empty() {
                contents.as_ptr().copy_to(twin.data.cast(), contents.len());
            }
        }
        Ok(twin)
    }
}

pub unsafe extern "system" fn create_with_data(
    memory: *const OrtMemoryInfo,
    data: *mut c_void,
    bytes: usize,
    dims: *const i64,
    rank: usize,
    element: ONNXTensorElementDataType,
    out: *mut *mut OrtValue,
) -> OrtStatusPtr {
    // SAFETY: the arguments are those of the real call.
    let create = || unsafe {
        if device_of(memory)?.is_some() {
            pass(Event::new("create_value").bytes(bytes).pointers([data.addr()]))?;
        }
        check((REAL.CreateTensorWithDataAsOrtValue)(memory, data, bytes, dims, rank, element, out))
    };
    status(create())
}

unsafe fn device_of(memory: *const OrtMemoryInfo) -> Result<Option<c_int>> {
    let (mut name, mut ordinal) = (ptr::null(), 0);
    let mut kind = OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_CPU;
    // SAFETY: the memory's description is live, and so is its name.
    unsafe {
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
