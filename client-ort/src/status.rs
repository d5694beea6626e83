//! Errors, as ONNX Runtime's own `OrtStatus`.

use std::ffi::CString;
use std::fmt;
use std::panic::{self, AssertUnwindSafe};

use ort_sys::{OrtErrorCode, OrtStatus, OrtStatusPtr};
use pillion::ErrorKind;

use crate::real::{self, Owned};

pub type Result<T = ()> = std::result::Result<T, Status>;

pub struct Status(Owned<OrtStatus>);

impl Status {
    pub fn new(code: OrtErrorCode, message: impl fmt::Display) -> Self {
        let message = CString::new(format!("pillion: {message}").replace('\0', "\\0"));
        // SAFETY: the message is a C string, which is copied, and the status is ours.
        unsafe {
            let status = entry!(CreateStatus)(code, message.unwrap_or_default().as_ptr());
            Self(Owned::new(status.0, entry!(ReleaseStatus)))
        }
    }

    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(OrtErrorCode::ORT_INVALID_ARGUMENT, message)
    }

    pub fn failed(message: impl fmt::Display) -> Self {
        Self::new(OrtErrorCode::ORT_FAIL, message)
    }

    pub fn into_raw(self) -> OrtStatusPtr {
        OrtStatusPtr(self.0.into_raw())
    }
}

impl From<pillion::Error> for Status {
    fn from(error: pillion::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidRequest => Self::invalid(error.message()),
            _ => Self::failed(error.message()),
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: the status is live, and holds its message.
        f.write_str(unsafe { real::text(entry!(GetErrorMessage)(self.0.as_ptr())) }.trim_end())
    }
}

/// # Safety
/// The status must be null or the caller's.
pub unsafe fn check(status: OrtStatusPtr) -> Result {
    if status.0.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    Err(Status(unsafe { Owned::new(status.0, entry!(ReleaseStatus)) }))
}

/// Runs the body of an entry. A panic would otherwise end the program.
pub fn catching(body: impl FnOnce() -> Result) -> OrtStatusPtr {
    panic::catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(Status::failed("a panic, which is a bug")))
        .map_or_else(Status::into_raw, |()| OrtStatusPtr::default())
}
