//! How errors and panics leave the library.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use pillion::raw::fail;
use pillion::{Error, ErrorKind, Result};

use crate::arguments::{Text, c_string, required};
use crate::sanitizer;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    /// Whether it was set since the present callback began.
    static IS_FRESH: Cell<bool> = const { Cell::new(false) };
}

/// What became of a call.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum pillion_status {
    /// It succeeded.
    Ok = 0,
    /// An argument or the request is wrong, and would fail again.
    InvalidRequest = 1,
    /// No such model, file, named region, device or key.
    NotFound = 2,
    /// A limit was reached. It may work later.
    Overloaded = 3,
    /// The timeout passed first.
    DeadlineExceeded = 4,
    /// The caller cancelled it.
    Cancelled = 5,
    /// The daemon cannot be reached, is stopping, or has not compiled the model yet.
    Unavailable = 6,
    /// The socket or a file is not open to this user.
    PermissionDenied = 7,
    /// The model failed to load or to run.
    ModelError = 8,
    /// A bug in this library.
    Internal = 9,
}

/// A `pillion_status` from C, which may hold any number.
#[repr(transparent)]
pub struct StatusNumber(c_int);

impl StatusNumber {
    fn to_error(&self, message: &str) -> Error {
        let is_callers_fault = self.0 == pillion_status::InvalidRequest as c_int;
        let kind = if is_callers_fault { ErrorKind::InvalidRequest } else { ErrorKind::ModelError };
        Error::new(kind, message)
    }
}

/// Runs the body of an exported function.
pub fn guard(body: impl FnOnce() -> Result<()>) -> pillion_status {
    let _unobserved = sanitizer::Unobserved::begin();
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => pillion_status::Ok,
        Ok(Err(error)) => record_error(error),
        Err(panic) => record_panic(panic),
    }
}

/// Runs a provider's callback. An earlier failure's message was for another request, and is not used.
pub fn run_callback(callback: impl FnOnce() -> StatusNumber) -> Result<()> {
    IS_FRESH.set(false);
    let StatusNumber(number) = callback();
    if number == pillion_status::Ok as c_int {
        return Ok(());
    } else if !IS_FRESH.get() {
        fail!(ModelError, "its callback returned {number}; pillion_fail would give a message");
    }
    LAST_ERROR.with_borrow(|last| Err(StatusNumber(number).to_error(&last.to_string_lossy())))
}

fn status_of(kind: ErrorKind) -> pillion_status {
    match kind {
        ErrorKind::InvalidRequest => pillion_status::InvalidRequest,
        ErrorKind::NotFound => pillion_status::NotFound,
        ErrorKind::Overloaded => pillion_status::Overloaded,
        ErrorKind::DeadlineExceeded => pillion_status::DeadlineExceeded,
        ErrorKind::Cancelled => pillion_status::Cancelled,
        ErrorKind::Unavailable => pillion_status::Unavailable,
        ErrorKind::PermissionDenied => pillion_status::PermissionDenied,
        ErrorKind::ModelError => pillion_status::ModelError,
        _ => pillion_status::Internal,
    }
}

#[cold]
fn record(status: pillion_status, message: &str) -> pillion_status {
    // A thread that is ending has nowhere to keep it.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(message)));
    IS_FRESH.set(true);
    status
}

#[cold]
fn record_error(error: Error) -> pillion_status {
    record(status_of(error.kind()), error.message())
}

#[cold]
fn record_panic(panic: Box<dyn Any + Send>) -> pillion_status {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref().copied()).unwrap_or("a panic");
    record(pillion_status::Internal, &format!("a bug in libpillion: {text}"))
}

/// The library's release, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn pillion_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Why this thread's last failed call failed, or "". It is valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// For a callback to return. It makes `message` this thread's last error, and gives `status` if that
/// is PILLION_INVALID_REQUEST, which blames the caller, and else PILLION_MODEL_ERROR.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_fail(status: StatusNumber, message: Option<&Text>) -> pillion_status {
    guard(|| Err(status.to_error(&String::from_utf8_lossy(required(message, "message")?.bytes()))))
}

/// Such as "NotFound", or "Unknown" for a number that is no status.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_status_name(status: StatusNumber) -> *const c_char {
    let names = [
        c"Ok",
        c"InvalidRequest",
        c"NotFound",
        c"Overloaded",
        c"DeadlineExceeded",
        c"Cancelled",
        c"Unavailable",
        c"PermissionDenied",
        c"ModelError",
        c"Internal",
    ];
    names.get(status.0 as usize).unwrap_or(&c"Unknown").as_ptr()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guard(|| panic!("planted")), pillion_status::Internal);
        LAST_ERROR.with_borrow(|last| assert_eq!(&**last, c"a bug in libpillion: planted"));
    }
}
