//! How results cross into C.

use std::ffi::c_int;
use std::mem::MaybeUninit;

/// HIP and CUDA number these alike, where both have them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Error {
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    InvalidPitch = 12,
    InvalidDevicePointer = 17,
    InvalidDirection = 21,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidContext = 201,
    InvalidHandle = 400,
    IllegalState = 401,
    NotFound = 500,
    NotReady = 600,
    IllegalAddress = 700,
    AlreadyRegistered = 712,
    NotRegistered = 713,
    LaunchFailure = 719,
    NotSupported = 801,
    CaptureUnsupported = 900,
    CaptureInvalidated = 901,
    CaptureMerge = 902,
    CaptureUnmatched = 903,
    CaptureUnjoined = 904,
    CaptureIsolation = 905,
    CaptureImplicit = 906,
    CapturedEvent = 907,
    CaptureWrongThread = 908,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

pub type Status = c_int;

/// A pointer through which a C function returns a value.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub fn status(result: Result) -> Status {
    result.map_or_else(|error| error as Status, |()| 0)
}

pub fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or(Error::InvalidValue)?.write(value);
    Ok(())
}

/// Writes as much of `text` as fits, and a NUL.
///
/// # Safety
/// `buffer` is null, or has room for `room` bytes.
pub unsafe fn put_text(buffer: *mut u8, room: c_int, text: &str) -> Result {
    if buffer.is_null() || room <= 0 {
        return Err(Error::InvalidValue);
    }
    let length = text.len().min(room as usize - 1);
    // SAFETY: `length` is less than `room`.
    unsafe {
        buffer.copy_from(text.as_ptr(), length);
        buffer.add(length).write(0);
    }
    Ok(())
}
