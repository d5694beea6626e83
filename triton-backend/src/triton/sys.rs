//! What we use of `tritonbackend.h` and `tritonserver.h`. The process that loads us defines it.

use std::ffi::{c_char, c_int, c_void};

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
    pub fn TRITONSERVER_ErrorCode(error: Status) -> u32;
    pub fn TRITONSERVER_ErrorMessage(error: Status) -> *const c_char;
    pub fn TRITONSERVER_LogMessage(
        level: u32,
        file: *const c_char,
        line: c_int,
        message: *const c_char,
    ) -> Status;
    pub fn TRITONSERVER_MessageNewFromSerializedJson(
        message: *mut *mut Message,
        json: *const c_char,
        size: usize,
    ) -> Status;
    pub fn TRITONSERVER_MessageSerializeToJson(
        message: *mut Message,
        json: *mut *const c_char,
        size: *mut usize,
    ) -> Status;
    pub fn TRITONSERVER_MessageDelete(message: *mut Message) -> Status;

    pub fn TRITONBACKEND_ApiVersion(major: *mut u32, minor: *mut u32) -> Status;
    pub fn TRITONBACKEND_BackendConfig(backend: *mut Backend, config: *mut *mut Message) -> Status;

    pub fn TRITONBACKEND_ModelBackend(model: *mut Model, backend: *mut *mut Backend) -> Status;
    pub fn TRITONBACKEND_ModelName(model: *mut Model, name: *mut *const c_char) -> Status;
    pub fn TRITONBACKEND_ModelVersion(model: *mut Model, version: *mut u64) -> Status;
    pub fn TRITONBACKEND_ModelRepository(
        model: *mut Model,
        artifact_type: *mut u32,
        location: *mut *const c_char,
    ) -> Status;
    pub fn TRITONBACKEND_ModelConfig(
        model: *mut Model,
        version: u32,
        config: *mut *mut Message,
    ) -> Status;
    pub fn TRITONBACKEND_ModelSetConfig(
        model: *mut Model,
        version: u32,
        config: *mut Message,
    ) -> Status;
    pub fn TRITONBACKEND_ModelAutoCompleteConfig(model: *mut Model, is_on: *mut bool) -> Status;
    pub fn TRITONBACKEND_ModelState(model: *mut Model, state: *mut *mut c_void) -> Status;
    pub fn TRITONBACKEND_ModelSetState(model: *mut Model, state: *mut c_void) -> Status;

    pub fn TRITONBACKEND_ModelInstanceModel(
        instance: *mut Instance,
        model: *mut *mut Model,
    ) -> Status;
    pub fn TRITONBACKEND_ModelInstanceState(
        instance: *mut Instance,
        state: *mut *mut c_void,
    ) -> Status;
    pub fn TRITONBACKEND_ModelInstanceSetState(
        instance: *mut Instance,
        state: *mut c_void,
    ) -> Status;
    pub fn TRITONBACKEND_ModelInstanceReportStatistics(
        instance: *mut Instance,
        request: *mut Request,
        success: bool,
        start_ns: u64,
        compute_start_ns: u64,
        compute_end_ns: u64,
        end_ns: u64,
    ) -> Status;
    pub fn TRITONBACKEND_ModelInstanceReportBatchStatistics(
        instance: *mut Instance,
        batch_size: u64,
        start_ns: u64,
        compute_start_ns: u64,
        compute_end_ns: u64,
        end_ns: u64,
    ) -> Status;

    pub fn TRITONBACKEND_InferenceRequestTimeoutMicroseconds(
        request: *mut Request,
        timeout: *mut u64,
    ) -> Status;
    pub fn TRITONBACKEND_RequestIsCancelled(
        request: *mut Request,
        is_cancelled: *mut bool,
    ) -> Status;
    pub fn TRITONBACKEND_RequestInputCount(request: *mut Request, count: *mut u32) -> Status;
    pub fn TRITONBACKEND_RequestInputByIndex(
        request: *mut Request,
        index: u32,
        input: *mut *mut Input,
    ) -> Status;
    pub fn TRITONBACKEND_RequestOutputCount(request: *mut Request, count: *mut u32) -> Status;
    pub fn TRITONBACKEND_RequestOutputName(
        request: *mut Request,
        index: u32,
        name: *mut *const c_char,
    ) -> Status;
    pub fn TRITONBACKEND_RequestOutputBufferProperties(
        request: *mut Request,
        name: *const c_char,
        size: *mut usize,
        memory_type: *mut u32,
        memory_id: *mut i64,
    ) -> Status;
    pub fn TRITONBACKEND_RequestRelease(request: *mut Request, flags: u32) -> Status;

    pub fn TRITONBACKEND_InputProperties(
        input: *mut Input,
        name: *mut *const c_char,
        datatype: *mut u32,
        shape: *mut *const i64,
        rank: *mut u32,
        size: *mut u64,
        buffer_count: *mut u32,
    ) -> Status;
    pub fn TRITONBACKEND_InputBuffer(
        input: *mut Input,
        index: u32,
        buffer: *mut *const c_void,
        size: *mut u64,
        memory_type: *mut u32,
        memory_id: *mut i64,
    ) -> Status;

    pub fn TRITONBACKEND_ResponseNew(response: *mut *mut Response, request: *mut Request)
    -> Status;
    pub fn TRITONBACKEND_ResponseSetIntParameter(
        response: *mut Response,
        name: *const c_char,
        value: i64,
    ) -> Status;
    pub fn TRITONBACKEND_ResponseOutput(
        response: *mut Response,
        output: *mut *mut Output,
        name: *const c_char,
        datatype: u32,
        shape: *const i64,
        rank: u32,
    ) -> Status;
    pub fn TRITONBACKEND_OutputBuffer(
        output: *mut Output,
        buffer: *mut *mut c_void,
        size: u64,
        memory_type: *mut u32,
        memory_id: *mut i64,
    ) -> Status;
    pub fn TRITONBACKEND_ResponseSend(response: *mut Response, flags: u32, error: Status)
    -> Status;
    pub fn TRITONBACKEND_ResponseFactoryNew(
        factory: *mut *mut Factory,
        request: *mut Request,
    ) -> Status;
    pub fn TRITONBACKEND_ResponseFactorySendFlags(factory: *mut Factory, flags: u32) -> Status;
    pub fn TRITONBACKEND_ResponseFactoryDelete(factory: *mut Factory) -> Status;
}
