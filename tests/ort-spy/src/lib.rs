//! Loaded in place of ONNX Runtime, it passes every call on to the real one at `ORT_SPY_LIBRARY`.
//!
//! While something listens at `ORT_SPY_SOCKET`, each run connects there and sends a line with its
//! inputs' addresses. It then waits for a byte, runs, and sends a line with its outputs' addresses.

use std::ffi::c_char;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{LazyLock, OnceLock};
use std::{env, ptr, slice};

use ort_sys::{OrtApi, OrtApiBase, OrtRunOptions, OrtSession, OrtStatusPtr, OrtValue};

static REAL_BASE: LazyLock<&OrtApiBase> = LazyLock::new(|| {
    // SAFETY: the variable names ONNX Runtime, which is never closed, and this is its entry point.
    unsafe {
        let library = libloading::Library::new(env::var_os("ORT_SPY_LIBRARY").unwrap()).unwrap();
        let entry = *library
            .get::<unsafe extern "system" fn() -> *const OrtApiBase>("OrtGetApiBase")
            .unwrap();
        std::mem::forget(library);
        &*entry()
    }
});
static BASE: LazyLock<OrtApiBase> =
    LazyLock::new(|| OrtApiBase { GetApi: get_api, GetVersionString: REAL_BASE.GetVersionString });
static REAL_API: OnceLock<&OrtApi> = OnceLock::new();
static API: OnceLock<OrtApi> = OnceLock::new();

#[unsafe(export_name = "OrtGetApiBase")]
extern "system" fn get_api_base() -> *const OrtApiBase {
    &*BASE
}

extern "system" fn get_api(version: u32) -> *const OrtApi {
    // SAFETY: the daemon asks for a version that the library has, and its table lives for ever.
    let real = REAL_API.get_or_init(|| unsafe { &*(REAL_BASE.GetApi)(version) });
    API.get_or_init(|| OrtApi { Run: run, ..**real })
}

unsafe extern "system" fn run(
    session: *mut OrtSession,
    options: *const OrtRunOptions,
    input_names: *const *const c_char,
    inputs: *const *const OrtValue,
    input_count: usize,
    output_names: *const *const c_char,
    output_count: usize,
    outputs: *mut *mut OrtValue,
) -> OrtStatusPtr {
    let real = REAL_API.get().unwrap();
    let mut test = UnixStream::connect(env::var_os("ORT_SPY_SOCKET").unwrap()).ok();
    // SAFETY: the arguments are those of a real `Run`, so each array has its stated length.
    unsafe {
        if let Some(test) = &mut test {
            report(test, real, slice::from_raw_parts(inputs, input_count));
            let _ = test.read(&mut [0]);
        }
        let status = (real.Run)(
            session,
            options,
            input_names,
            inputs,
            input_count,
            output_names,
            output_count,
            outputs,
        );
        if let Some(test) = test.as_mut().filter(|_| status.0.is_null()) {
            report(test, real, slice::from_raw_parts(outputs.cast(), output_count));
        }
        status
    }
}

unsafe fn report(test: &mut UnixStream, api: &OrtApi, values: &[*const OrtValue]) {
    let address = |value: &*const OrtValue| {
        let mut data = ptr::null_mut();
        // SAFETY: the value is a live tensor.
        let _ = unsafe { (api.GetTensorMutableData)(value.cast_mut(), &mut data) };
        data.addr().to_string()
    };
    let _ = writeln!(test, "{}", values.iter().map(address).collect::<Vec<_>>().join(" "));
}
