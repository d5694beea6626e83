//! The program's own ONNX Runtime.

use std::borrow::Cow;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::{ptr, slice};

use ort_sys::OrtApi;

/// The oldest release that has every entry which this library calls unasked.
pub const OLDEST_VERSION: u32 = 15;

/// Set before the program gets our table. An older release's is shorter than `OrtApi`, so it is
/// read one entry at a time, and never through a reference.
pub static TABLE: AtomicPtr<OrtApi> = AtomicPtr::new(ptr::null_mut());
/// The 22 of 1.22.0.
pub static VERSION: AtomicU32 = AtomicU32::new(0);

pub fn table() -> *const OrtApi {
    TABLE.load(Ordering::Acquire)
}

/// One of its functions.
macro_rules! entry {
    ($name:ident) => {
        (*$crate::real::table()).$name
    };
}

/// Calls one that gives a status.
macro_rules! ort {
    ($name:ident($($argument:expr),*)) => {
        $crate::status::check(entry!($name)($($argument),*))
    };
}

/// Calls one whose last parameter is the place for its result, and gives that.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut result = std::mem::MaybeUninit::zeroed();
        ort!($name($($argument,)* result.as_mut_ptr())).map(|()| result.assume_init())
    }};
}

/// [`get`] for a new object, with the function that releases it.
macro_rules! create {
    ($name:ident($($argument:expr),*), $release:ident) => {
        get!($name($($argument),*)).map(|made| $crate::real::Owned::new(made, entry!($release)))
    };
}

/// One of its objects, which is released on drop.
pub struct Owned<T> {
    pointer: *mut T,
    release: unsafe extern "system" fn(*mut T),
}

// SAFETY: none of ONNX Runtime's objects is tied to a thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: a shared reference gives only the pointer, whose every use is unsafe.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// The object must be the caller's, and of the kind that `release` takes.
    pub unsafe fn new(pointer: *mut T, release: unsafe extern "system" fn(*mut T)) -> Self {
        Self { pointer, release }
    }

    pub fn as_ptr(&self) -> *mut T {
        self.pointer
    }

    pub fn into_raw(self) -> *mut T {
        std::mem::ManuallyDrop::new(self).pointer
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the promise that `new` took.
        unsafe { (self.release)(self.pointer) }
    }
}

/// Null is empty.
///
/// # Safety
/// It must be null or a C string, which outlives the result.
pub unsafe fn text<'a>(text: *const c_char) -> Cow<'a, str> {
    // SAFETY: the caller's promise.
    if text.is_null() { "".into() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy() }
}

/// Null is empty.
///
/// # Safety
/// It must be null or have `count` items, which outlive the result.
pub unsafe fn items<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if first.is_null() || count == 0 { &[] } else { unsafe { slice::from_raw_parts(first, count) } }
}
