//! What we use of `tritonbackend.h` and `tritonserver.h`. The process that loads us defines it.

use std::ffi::{CStr, c_char, c_int, c_void};

use pillion::Result;
use pillion::raw::error;

macro_rules! opaque {
    ($($name:ident)*) => {$(
        #[repr(C)]
        pub struct $name([u8; 0]);
    )*};
}

opaque!(Backend Error Factory Input Instance Message Model Output Request Response);

/// Null for success.
pub type Status = *mut Error;

pub const API_MAJOR: u32 = 1;
pub const CONFIG_VERSION: u32 = 1;
pub const RELEASE_ALL: u32 = 1;
pub const RESPONSE_FINAL: u32 = 1;

pub const MEMORY_CPU: u32 = 0;
pub const MEMORY_GPU: u32 = 2;

pub const LOG_INFO: u32 = 0;
pub const LOG_WARN: u32 = 1;

pub const ERROR_INTERNAL: u32 = 1;
pub const ERROR_NOT_FOUND: u32 = 2;
pub const ERROR_INVALID_ARG: u32 = 3;
pub const ERROR_UNAVAILABLE: u32 = 4;
pub const ERROR_CANCELLED: u32 = 7;

unsafe extern "C" {
    pub fn TRITONSERVER_ErrorNew(code: u32, message: *const c_char) -> Status;
    pub fn TRITONSERVER_ErrorDelete(error: Status);
    fn TRITONSERVER_ErrorCode(error: Status) -> u32;
    fn TRITONSERVER_ErrorMessage(error: Status) -> *const c_char;
}

/// # Safety
/// `text` must be a C string.
pub unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// # Safety
/// `status` must be what a function of Triton's has just returned. This frees it.
unsafe fn check(status: Status) -> Result<()> {
    if status.is_null() {
        return Ok(());
    }
    // SAFETY: the error is ours, and its message is copied before it is deleted.
    unsafe {
        let message = string(TRITONSERVER_ErrorMessage(status));
        let code = TRITONSERVER_ErrorCode(status);
        TRITONSERVER_ErrorDelete(status);
        Err(match code {
            ERROR_INVALID_ARG => error!(InvalidRequest, "{message}"),
            ERROR_UNAVAILABLE => error!(Unavailable, "{message}"),
            _ => error!(ModelError, "{message}"),
        })
    }
}

/// Wraps each C function whose name is `prefix` and then `name` in one that checks its status.
macro_rules! api {
    ($prefix:literal $($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[allow(non_snake_case)]
        pub unsafe fn $name($($argument: $type),*) -> Result<()> {
            unsafe extern "C" {
                #[link_name = concat!($prefix, stringify!($name))]
                fn function($($argument: $type),*) -> Status;
            }
            // SAFETY: the caller keeps the rules of the C function.
            unsafe { check(function($($argument),*)) }
        }
    )*};
}

api! {
    "TRITONSERVER_"
    LogMessage(level: u32, file: *const c_char, line: c_int, message: *const c_char);
    MessageNewFromSerializedJson(message: *mut *mut Message, json: *const c_char, size: usize);
    MessageSerializeToJson(message: *mut Message, json: *mut *const c_char, size: *mut usize);
    MessageDelete(message: *mut Message);
}

api! {
    "TRITONBACKEND_"
    ApiVersion(major: *mut u32, minor: *mut u32);
    BackendConfig(backend: *mut Backend, config: *mut *mut Message);

    ModelBackend(model: *mut Model, backend: *mut *mut Backend);
    ModelName(model: *mut Model, name: *mut *const c_char);
    ModelVersion(model: *mut Model, version: *mut u64);
    ModelRepository(model: *mut Model, artifact_type: *mut u32, location: *mut *const c_char);
    ModelConfig(model: *mut Model, version: u32, config: *mut *mut Message);
    ModelSetConfig(model: *mut Model, version: u32, config: *mut Message);
    ModelAutoCompleteConfig(model: *mut Model, is_on: *mut bool);
    ModelState(model: *mut Model, state: *mut *mut c_void);
    ModelSetState(model: *mut Model, state: *mut c_void);

    ModelInstanceModel(instance: *mut Instance, model: *mut *mut Model);
    ModelInstanceState(instance: *mut Instance, state: *mut *mut c_void);
    ModelInstanceSetState(instance: *mut Instance, state: *mut c_void);
    ModelInstanceReportStatistics(
        instance: *mut Instance, request: *mut Request, success: bool, start_ns: u64,
        compute_start_ns: u64, compute_end_ns: u64, end_ns: u64
    );
    ModelInstanceReportBatchStatistics(
        instance: *mut Instance, batch_size: u64, start_ns: u64, compute_start_ns: u64,
        compute_end_ns: u64, end_ns: u64
    );

    InferenceRequestTimeoutMicroseconds(request: *mut Request, timeout: *mut u64);
    RequestIsCancelled(request: *mut Request, is_cancelled: *mut bool);
    RequestInputCount(request: *mut Request, count: *mut u32);
    RequestInputByIndex(request: *mut Request, index: u32, input: *mut *mut Input);
    RequestOutputCount(request: *mut Request, count: *mut u32);
    RequestOutputName(request: *mut Request, index: u32, name: *mut *const c_char);
    RequestOutputBufferProperties(
        request: *mut Request, name: *const c_char, size: *mut usize, memory_type: *mut u32,
        memory_id: *mut i64
    );
    RequestRelease(request: *mut Request, flags: u32);

    InputProperties(
        input: *mut Input, name: *mut *const c_char, datatype: *mut u32, shape: *mut *const i64,
        rank: *mut u32, size: *mut u64, buffer_count: *mut u32
    );
    InputBuffer(
        input: *mut Input, index: u32, buffer: *mut *const c_void, size: *mut u64,
        memory_type: *mut u32, memory_id: *mut i64
    );

    ResponseNew(response: *mut *mut Response, request: *mut Request);
    ResponseSetIntParameter(response: *mut Response, name: *const c_char, value: i64);
    ResponseOutput(
        response: *mut Response, output: *mut *mut Output, name: *const c_char, datatype: u32,
        shape: *const i64, rank: u32
    );
    OutputBuffer(
        output: *mut Output, buffer: *mut *mut c_void, size: u64, memory_type: *mut u32,
        memory_id: *mut i64
    );
    ResponseSend(response: *mut Response, flags: u32, error: Status);
    ResponseFactoryNew(factory: *mut *mut Factory, request: *mut Request);
    ResponseFactorySendFlags(factory: *mut Factory, flags: u32);
    ResponseFactoryDelete(factory: *mut Factory);
}
