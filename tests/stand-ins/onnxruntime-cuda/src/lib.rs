//! Loaded in place of ONNX Runtime, it passes calls on to the real one at `STAND_IN_ONNXRUNTIME`, and
//! adds a CUDA provider that computes on the CPU, as a kernel of the stand-in CUDA driver.
//!
//! The real library already makes values in "Cuda" memory, and never looks behind their pointers.
//!
//! | point | detail | |
//! | --- | --- | --- |
//! | `create_session` | the provider's options: `device_id=0 use_tf32=0` | |
//! | `create_value` | | for one in device memory; pointers: its address |
//! | `run` | `x=[1, 3]` | pointers: the inputs, then the outputs, with 0 for one left to the run |
//! | `garbage` | why a queued run's values cannot be computed | the outputs are filled with 0xff |

mod call;
mod driver;
mod hazards;
mod options;
mod run;
mod run_options;
mod scratch;
mod session;
mod tensor;

use std::ffi::{CString, c_char, c_int};
use std::sync::{LazyLock, OnceLock};
use std::{env, ptr};

use ort_sys::{OrtApi, OrtApiBase, OrtErrorCode, OrtStatusPtr};
use stand_in_machine::{Event, Machine};

type Result<T = ()> = std::result::Result<T, OrtStatusPtr>;

static MACHINE: LazyLock<Machine> = LazyLock::new(Machine::current);

static REAL_BASE: LazyLock<&OrtApiBase> = LazyLock::new(|| {
    let path = env::var_os("STAND_IN_ONNXRUNTIME").expect("STAND_IN_ONNXRUNTIME is not set");
    // SAFETY: the variable names ONNX Runtime, which is never closed, and this is its entry point.
    unsafe {
        let library = libloading::Library::new(path).unwrap();
        let entry = *library
            .get::<unsafe extern "system" fn() -> *const OrtApiBase>("OrtGetApiBase")
            .unwrap();
        std::mem::forget(library);
        &*entry()
    }
});
static BASE: LazyLock<OrtApiBase> =
    LazyLock::new(|| OrtApiBase { GetApi: get_api, GetVersionString: REAL_BASE.GetVersionString });
static REAL: LazyLock<&OrtApi> = LazyLock::new(|| {
    // SAFETY: the library has the version that we were built for, and its table lives for ever.
    unsafe { &*(REAL_BASE.GetApi)(ort_sys::ORT_API_VERSION) }
});

#[unsafe(export_name = "OrtGetApiBase")]
extern "system" fn get_api_base() -> *const OrtApiBase {
    &*BASE
}

extern "system" fn get_api(version: u32) -> *const OrtApi {
    static API: OnceLock<OrtApi> = OnceLock::new();
    if version > ort_sys::ORT_API_VERSION {
        return ptr::null();
    }
    API.get_or_init(|| OrtApi {
        GetAvailableProviders: get_providers,
        ReleaseAvailableProviders: release_providers,
        CreateCUDAProviderOptions: options::create,
        UpdateCUDAProviderOptions: options::update,
        GetCUDAProviderOptionsAsString: options::as_text,
        ReleaseCUDAProviderOptions: options::release,
        SessionOptionsAppendExecutionProvider_CUDA_V2: session::append_provider,
        CloneSessionOptions: session::clone_options,
        ReleaseSessionOptions: session::release_options,
        CreateSession: session::create_from_file,
        CreateSessionFromArray: session::create_from_array,
        CreateAllocator: session::create_allocator,
        ReleaseSession: session::release,
        CreateTensorWithDataAsOrtValue: tensor::create_with_data,
        AddRunConfigEntry: run_options::add_entry,
        ReleaseRunOptions: run_options::release,
        Run: run::run,
        ..**REAL
    })
}

type Providers = [*const c_char; 2];

unsafe extern "system" fn get_providers(
    names: *mut *mut *mut c_char,
    count: *mut c_int,
) -> OrtStatusPtr {
    let list: Providers = [c"CUDAExecutionProvider".as_ptr(), c"CPUExecutionProvider".as_ptr()];
    // SAFETY: both are places for results.
    unsafe { (*names, *count) = (Box::into_raw(Box::new(list)).cast(), list.len() as c_int) };
    status(Ok(()))
}

unsafe extern "system" fn release_providers(names: *mut *mut c_char, _: c_int) -> OrtStatusPtr {
    // SAFETY: the list came from `get_providers`.
    drop(unsafe { Box::from_raw(names.cast::<Providers>()) });
    status(Ok(()))
}

fn status(result: Result) -> OrtStatusPtr {
    result.err().unwrap_or(OrtStatusPtr(ptr::null_mut()))
}

fn check(status: OrtStatusPtr) -> Result {
    if status.0.is_null() { Ok(()) } else { Err(status) }
}

fn failure(text: impl Into<Vec<u8>>) -> OrtStatusPtr {
    let text = CString::new(text).unwrap();
    // SAFETY: the text is a C string, which is copied.
    unsafe { (REAL.CreateStatus)(OrtErrorCode::ORT_FAIL, text.as_ptr()) }
}

/// Logs the event, and fails if a test says so.
fn pass(event: Event) -> Result {
    MACHINE.pass(event).map_err(|_| failure("CUDA failure: injected"))
}
