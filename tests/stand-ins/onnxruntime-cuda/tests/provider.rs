//! Shows that the provider computes in place and checks its values. Build the stand-in driver first.

#[path = "../../migraphx/tests/contract/process.rs"]
mod process;

use std::ffi::{CStr, CString, c_void};
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;
use std::{env, mem};

use libloading::Library;
use ort_sys::{
    ONNXTensorElementDataType, OrtAllocatorType, OrtApi, OrtApiBase, OrtLoggingLevel, OrtMemType,
    OrtSession, OrtStatusPtr, OrtValue,
};
use process::{passes, repository, violates};

const RELEASE: &str = "7.1.1";
const A: [f32; 3] = [1., 2., 3.];

static API: LazyLock<&OrtApi> = LazyLock::new(|| {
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

fn check(status: OrtStatusPtr) -> Result<(), String> {
    // SAFETY: a status holds a message.
    let text = || unsafe { CStr::from_ptr((API.GetErrorMessage)(status.0)) };
    if status.0.is_null() { Ok(()) } else { Err(text().to_string_lossy().into_owned()) }
}

/// Calls a function of the API whose last argument is its result.
macro_rules! make {
    ($name:ident($($argument:expr),*)) => {{
        let mut result = null_mut();
        // SAFETY: the tests pass live objects, and never release any.
        check(unsafe { (API.$name)($($argument,)* &mut result) }).unwrap();
        result
    }};
}

/// A fourth argument would be the null stream.
fn driver(name: &str, [a, b, c]: [usize; 3]) {
    // SAFETY: these functions take only integers and pointers, all of which go in registers.
    unsafe {
        let library = Library::new("libcuda.so.1").unwrap();
        let function = library.get::<unsafe extern "C" fn(usize, usize, usize, usize) -> u32>(name);
        assert_eq!(function.unwrap()(a, b, c, 0), 0, "{name}");
        mem::forget(library);
    }
}

/// With no options, it is a CPU session.
fn open_pair(cuda: &[(&CStr, &CStr)]) -> Result<*mut OrtSession, String> {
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
        CString::new(format!("{}/.cache/fixtures/pair.onnx", repository().display())).unwrap();
    let options = make!(CloneSessionOptions(options));
    Ok(make!(CreateSession(environment, path.as_ptr(), options)))
}

fn row(memory: &CStr, device: i32, address: usize, length: i64) -> *mut OrtValue {
    let (allocator, kind) = (OrtAllocatorType::OrtDeviceAllocator, OrtMemType::OrtMemTypeDefault);
    let memory = make!(CreateMemoryInfo(memory.as_ptr(), allocator, device, kind));
    let (float, dims) =
        (ONNXTensorElementDataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, [1, length]);
    make!(CreateTensorWithDataAsOrtValue(memory, address as _, 12, dims.as_ptr(), 2, float))
}

/// A copy of `A` on the current device.
fn upload() -> usize {
    let mut address = 0;
    driver("cuMemAlloc_v2", [&raw mut address as usize, 12, 0]);
    driver("cuMemcpyAsync", [address, A.as_ptr() as usize, 12]);
    address
}

/// Input `b` is `A` in host memory. Returns where the second output is left.
fn run(
    session: *mut OrtSession,
    a: *mut OrtValue,
    sum: *mut OrtValue,
) -> Result<*mut c_void, String> {
    let inputs = [a.cast_const(), row(c"Cpu", 0, A.to_vec().leak().as_ptr() as usize, 3)];
    let mut outputs = [sum, null_mut()];
    let names = [c"a", c"b", c"sum", c"mixed"].map(CStr::as_ptr);
    let (names, fetched) = (names.as_ptr(), names[2..].as_ptr());
    // SAFETY: each array has two entries.
    check(unsafe {
        (API.Run)(session, null(), names, inputs.as_ptr(), 2, fetched, 2, outputs.as_mut_ptr())
    })?;
    Ok(make!(GetTensorMutableData(outputs[1])))
}

#[test]
fn device_values_are_used_in_place() {
    passes(RELEASE, |machine| {
        let session = open_pair(&[(c"device_id", c"1"), (c"use_tf32", c"0")]).unwrap();
        let [a, sum] = [upload(), upload()];
        let mixed = run(session, row(c"Cuda", 1, a, 3), row(c"Cuda", 1, sum, 3)).unwrap();
        // SAFETY: an output left to the run is in host memory.
        assert_eq!(unsafe { *mixed.cast::<[f32; 2]>() }, [19., -5.]);
        let mut values = [0f32; 3];
        driver("cuMemcpyAsync", [values.as_mut_ptr() as usize, sum, 12]);
        assert_eq!(values, [2., 4., 6.]);
        let event = &machine.events_at("run")[0];
        assert_eq!((event.device, event.pointers[0], event.pointers[2]), (Some(1), a, sum));

        assert!(run(session, row(c"Cuda", 1, a, 3), row(c"Cuda", 1, sum, 2)).is_err());
    });
}

#[test]
fn options_are_checked() {
    passes(RELEASE, |_| {
        assert!(open_pair(&[(c"device", c"0")]).unwrap_err().contains("Unknown provider option"));
        assert!(open_pair(&[(c"use_tf32", c"no")]).unwrap_err().contains("Failed to parse"));
        assert!(open_pair(&[(c"device_id", c"2")]).unwrap_err().contains("Invalid device"));
    });
}

#[test]
fn a_device_value_needs_a_session_on_its_device() {
    for (options, text) in [(&[][..], "CPU session"), (&[(c"device_id", c"0")], "another device")] {
        violates(RELEASE, text, |_| {
            let _ = run(open_pair(options).unwrap(), row(c"Cuda", 1, 0x1000, 3), null_mut());
        });
    }
}
