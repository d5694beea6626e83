//! A careless caller of ONNX Runtime and the driver, which frees nothing.

use std::ffi::{CStr, CString};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, mem};

use libloading::Library;
use ort_sys::{
    ONNXTensorElementDataType, OrtAllocatorType, OrtApi, OrtApiBase, OrtLoggingLevel, OrtMemType,
    OrtSession, OrtStatusPtr, OrtValue,
};

use crate::process::repository;

pub const RELEASE: &str = "7.1.1";
pub const A: [f32; 3] = [1., 2., 3.];

pub static API: LazyLock<&OrtApi> = LazyLock::new(|| {
    let program = PathBuf::from(env::args().next().unwrap());
    // SAFETY: this is the stand-in, which is never closed, and its entry point.
    unsafe {
        let library = Library::new(program.with_file_name("libstand_in_onnxruntime_cuda.so"));
        let library = Box::leak(Box::new(library.unwrap()));
        let entry =
            library.get::<unsafe extern "system" fn() -> *const OrtApiBase>("OrtGetApiBase");
        &*((*entry.unwrap()()).GetApi)(ort_sys::ORT_API_VERSION)
    }
});

pub fn check(status: OrtStatusPtr) -> Result<(), String> {
    // SAFETY: a status holds a message.
    let text = || unsafe { CStr::from_ptr((API.GetErrorMessage)(status.0)) };
    if status.0.is_null() { Ok(()) } else { Err(text().to_string_lossy().into_owned()) }
}

/// Calls a function of the API whose last argument is its result.
macro_rules! make {
    ($name:ident($($argument:expr),*)) => {{
        let mut result = std::ptr::null_mut();
        // SAFETY: the tests pass live objects, and never release any.
        $crate::client::check(unsafe { ($crate::client::API.$name)($($argument,)* &mut result) }).unwrap();
        result
    }};
}
pub(crate) use make;

/// Further arguments are 0, such as the null stream.
pub fn try_driver(name: &str, arguments: &[usize]) -> u32 {
    let [a, b, c, d] = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
    // SAFETY: these functions take only integers and pointers, all of which go in registers.
    unsafe {
        let library = mem::ManuallyDrop::new(Library::new("libcuda.so.1").unwrap());
        let function = library.get::<unsafe extern "C" fn(usize, usize, usize, usize) -> u32>(name);
        function.unwrap()(a, b, c, d)
    }
}

pub fn driver(name: &str, arguments: &[usize]) {
    assert_eq!(try_driver(name, arguments), 0, "{name}");
}

/// For a function whose first argument is its result.
pub fn from_driver(name: &str, arguments: &[usize]) -> usize {
    let mut result = 0;
    driver(name, &[&[&raw mut result as usize], arguments].concat());
    result
}

/// With no options, it is a CPU session.
pub fn open(name: &str, cuda: &[(&CStr, &CStr)]) -> Result<*mut OrtSession, String> {
    let environment = make!(CreateEnv(OrtLoggingLevel::ORT_LOGGING_LEVEL_FATAL, c"test".as_ptr()));
    let (options, provider) = (make!(CreateSessionOptions()), make!(CreateCUDAProviderOptions()));
    let (keys, values): (Vec<_>, Vec<_>) =
        cuda.iter().map(|it| (it.0.as_ptr(), it.1.as_ptr())).unzip();
    // SAFETY: the objects are live, and the arrays have their stated length.
    unsafe {
        check((API.DisableTelemetryEvents)(environment))?;
        check((API.UpdateCUDAProviderOptions)(
            provider,
            keys.as_ptr(),
            values.as_ptr(),
            cuda.len(),
        ))?;
        if !cuda.is_empty() {
            check((API.SessionOptionsAppendExecutionProvider_CUDA_V2)(options, provider))?;
        }
    }
    let path =
        CString::new(format!("{}/.cache/fixtures/{name}.onnx", repository().display())).unwrap();
    let options = make!(CloneSessionOptions(options));
    Ok(make!(CreateSession(environment, path.as_ptr(), options)))
}

pub fn row(memory: &CStr, device: i32, address: usize, length: i64) -> *mut OrtValue {
    let float = ONNXTensorElementDataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
    value(memory, device, address, float, &[1, length])
}

pub fn value(
    memory: &CStr,
    device: i32,
    address: usize,
    element: ONNXTensorElementDataType,
    dims: &[i64],
) -> *mut OrtValue {
    let (allocator, kind) = (OrtAllocatorType::OrtDeviceAllocator, OrtMemType::OrtMemTypeDefault);
    let memory = make!(CreateMemoryInfo(memory.as_ptr(), allocator, device, kind));
    make!(CreateTensorWithDataAsOrtValue(
        memory,
        address as _,
        12,
        dims.as_ptr(),
        dims.len(),
        element
    ))
}

/// A copy of `A` on the current device.
pub fn upload() -> usize {
    let address = from_driver("cuMemAlloc_v2", &[12]);
    write(address, &A);
    address
}

pub fn write<T>(address: usize, values: &[T]) {
    driver("cuMemcpyAsync", &[address, values.as_ptr() as usize, size_of_val(values)]);
}

pub fn read(address: usize, stream: usize) -> [f32; 3] {
    let mut values = [0f32; 3];
    driver("cuMemcpyAsync", &[values.as_mut_ptr() as usize, address, 12, stream]);
    values
}
