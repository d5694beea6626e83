//! Safe wrappers of Triton's C interface.

pub mod datatype;
mod entry;
mod model;
mod request;
mod statistics;
mod sys;

use std::ffi::CString;
use std::ptr;

use pillion::{Error, ErrorKind, Result};

pub use self::model::Model;
pub use self::request::{Input, Request, Response};
pub use self::statistics::{Statistics, Times, now};

pub fn inform(message: &str) {
    log(sys::LOG_INFO, message);
}

pub fn warn(message: &str) {
    log(sys::LOG_WARN, message);
}

fn log(level: u32, message: &str) {
    let message = c_string(message);
    // SAFETY: both strings outlive the call.
    _ = unsafe { sys::LogMessage(level, c"pillion".as_ptr(), 0, message.as_ptr()) };
}

/// For a failure that no caller can be told of.
fn warn_of(outcome: Result<()>) {
    if let Err(error) = outcome {
        warn(error.message());
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// The caller owns what this gives.
fn status_of(outcome: Result<(), &Error>) -> sys::Status {
    let Err(error) = outcome else { return ptr::null_mut() };
    let code = match error.kind() {
        ErrorKind::InvalidRequest => sys::ERROR_INVALID_ARG,
        ErrorKind::NotFound => sys::ERROR_NOT_FOUND,
        ErrorKind::Cancelled => sys::ERROR_CANCELLED,
        // As Triton answers for its own full queues and timeouts.
        ErrorKind::Unavailable | ErrorKind::Overloaded | ErrorKind::DeadlineExceeded => {
            sys::ERROR_UNAVAILABLE
        }
        _ => sys::ERROR_INTERNAL,
    };
    let message = c_string(&format!("pillion: {}", error.message()));
    // SAFETY: Triton copies the message.
    unsafe { sys::TRITONSERVER_ErrorNew(code, message.as_ptr()) }
}
