//! The last error, and what errors are called.

use std::ffi::{CStr, c_char};

use stand_in_gpu::{Status, status};

use crate::{GPU, LAST_ERROR};

fn describe(error: Status) -> (&'static CStr, &'static CStr) {
    match error {
        0 => (c"hipSuccess", c"no error"),
        1 => (c"hipErrorInvalidValue", c"invalid argument"),
        2 => (c"hipErrorOutOfMemory", c"out of memory"),
        12 => (c"hipErrorInvalidPitchValue", c"invalid pitch argument"),
        17 => (c"hipErrorInvalidDevicePointer", c"invalid device pointer"),
        21 => (c"hipErrorInvalidMemcpyDirection", c"invalid copy direction"),
        100 => (c"hipErrorNoDevice", c"no ROCm-capable device is detected"),
        101 => (c"hipErrorInvalidDevice", c"invalid device ordinal"),
        201 => (c"hipErrorInvalidContext", c"invalid device context"),
        400 => (c"hipErrorInvalidHandle", c"invalid resource handle"),
        401 => (c"hipErrorIllegalState", c"not possible in this state"),
        500 => (c"hipErrorNotFound", c"not found"),
        600 => (c"hipErrorNotReady", c"device not ready"),
        700 => (c"hipErrorIllegalAddress", c"an illegal memory access was encountered"),
        712 => (c"hipErrorHostMemoryAlreadyRegistered", c"host memory is registered already"),
        713 => (c"hipErrorHostMemoryNotRegistered", c"host memory is not registered"),
        719 => (c"hipErrorLaunchFailure", c"unspecified launch failure"),
        801 => (c"hipErrorNotSupported", c"operation not supported"),
        900 => (c"hipErrorStreamCaptureUnsupported", c"not permitted during a capture"),
        901 => (c"hipErrorStreamCaptureInvalidated", c"the capture was invalidated"),
        902 => (c"hipErrorStreamCaptureMerge", c"two captures would merge"),
        903 => (c"hipErrorStreamCaptureUnmatched", c"the capture began on another stream"),
        904 => (c"hipErrorStreamCaptureUnjoined", c"the capture has unjoined work"),
        905 => (c"hipErrorStreamCaptureIsolation", c"a dependency would cross a capture"),
        906 => (c"hipErrorStreamCaptureImplicit", c"the null stream would join a capture"),
        907 => (c"hipErrorCapturedEvent", c"the event was recorded in a capture"),
        908 => (c"hipErrorStreamCaptureWrongThread", c"the capture began on another thread"),
        _ => (c"hipErrorUnknown", c"unknown error"),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetErrorName(error: Status) -> *const c_char {
    describe(error).0.as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetErrorString(error: Status) -> *const c_char {
    describe(error).1.as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn hipPeekAtLastError() -> Status {
    match status(GPU.enter()) {
        0 => LAST_ERROR.get(),
        lasting => lasting,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetLastError() -> Status {
    let error = hipPeekAtLastError();
    LAST_ERROR.set(0);
    error
}
