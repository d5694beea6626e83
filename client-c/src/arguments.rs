//! Checks what C passes in, and writes what it gets back.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;
use std::{ptr, slice};

use pillion::raw::{error, fail, limits};
use pillion::{Device, Error, Result};
use smallvec::SmallVec;

use crate::sanitizer;

pub type Shape = SmallVec<[usize; 5]>;

/// The first character of a C string. Only C can make a reference to one.
#[repr(transparent)]
pub struct Text(c_char);

impl Text {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the header asks for a string that ends in NUL.
        unsafe { CStr::from_ptr(ptr::from_ref(self).cast()) }.to_bytes()
    }

    pub fn path(&self) -> &Path {
        OsStr::from_bytes(self.bytes()).as_ref()
    }
}

pub fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| is_null(name))
}

#[cold]
pub fn is_null(name: &str) -> Error {
    error!(InvalidRequest, "`{name}` is NULL")
}

pub fn text<'a>(argument: Option<&'a Text>, name: &str) -> Result<&'a str> {
    str::from_utf8(required(argument, name)?.bytes())
        .map_err(|cause| error!(InvalidRequest, "`{name}` is not UTF-8: {cause}"))
}

pub fn optional_text<'a>(argument: Option<&'a Text>, name: &str) -> Result<Option<&'a str>> {
    argument.map(|given| text(Some(given), name)).transpose()
}

pub fn open_device(name: Option<&Text>) -> Result<Device> {
    Device::open(text(name, "device")?)
}

/// `None` for NULL.
pub fn optional_device(name: Option<&Text>) -> Result<Option<Device>> {
    optional_text(name, "device")?.map(Device::open).transpose()
}

/// `None` for no limit.
pub fn duration(seconds: f64) -> Result<Option<Duration>> {
    if seconds.is_nan() {
        fail!(InvalidRequest, "expected a number of seconds, got NaN");
    }
    Ok(Duration::try_from_secs_f64(seconds).ok())
}

pub fn item<'a, T>(items: &'a [T], index: usize, what: &str) -> Result<&'a T> {
    items.get(index).ok_or_else(|| {
        error!(InvalidRequest, "index {index} is out of range for {} {what}", items.len())
    })
}

/// Sending a descriptor that is not open would end the connection.
pub fn descriptor(fd: &c_int) -> Result<BorrowedFd<'_>> {
    // SAFETY: this only reads the flags of whatever the number names.
    if unsafe { libc::fcntl(*fd, libc::F_GETFD) } < 0 {
        fail!(InvalidRequest, "{fd} is not an open descriptor");
    }
    // SAFETY: it is open, and its owner is waiting for this call to return.
    Ok(unsafe { BorrowedFd::borrow_raw(*fd) })
}

/// # Safety
/// `start` must be null, or point to `len` values that stay as they are for `'a`.
pub unsafe fn array<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    required((!start.is_null()).then_some(()), name)?;
    if !start.is_aligned() || len > limits::REGION_BYTES / size_of::<T>() {
        fail!(InvalidRequest, "`{name}` cannot be {len} values at {start:p}");
    }
    // SAFETY: the caller's promise, and the checks above.
    let values = unsafe { slice::from_raw_parts(start, len) };
    sanitizer::report_read(values);
    Ok(values)
}

/// # Safety
/// `lengths` must be null, or point to `rank` values.
pub unsafe fn read_lengths<'a>(lengths: *const i64, rank: usize) -> Result<&'a [i64]> {
    if rank > limits::RANK {
        fail!(InvalidRequest, "a shape has at most {} axes, got {rank}", limits::RANK);
    }
    // SAFETY: the caller's promise.
    unsafe { array(lengths, rank, "shape") }
}

/// # Safety
/// `lengths` must be null, or point to `rank` values.
pub unsafe fn read_shape(lengths: *const i64, rank: usize) -> Result<Shape> {
    // SAFETY: the caller's promise.
    let lengths = unsafe { read_lengths(lengths, rank) }?;
    let shape = lengths.iter().map(|&length| usize::try_from(length).ok()).collect::<Option<_>>();
    shape.ok_or_else(|| error!(InvalidRequest, "expected lengths of 0 or more, got {lengths:?}"))
}

/// # Safety
/// `strings` and `sizes` must each be null, or have a valid entry for each element of `shape`.
pub unsafe fn read_strings<'a>(
    shape: &[usize],
    strings: *const *const c_char,
    sizes: *const usize,
) -> Result<Vec<&'a [u8]>> {
    let count = shape.iter().fold(1_usize, |count, &length| count.saturating_mul(length));
    let most = limits::STRINGS_PER_TENSOR;
    if count > most {
        fail!(InvalidRequest, "a tensor has at most {most} strings, got shape {shape:?}");
    }
    // SAFETY: the caller's promise.
    unsafe {
        let sizes = array(sizes, count, "sizes")?;
        let entries = array(strings, count, "strings")?.iter().zip(sizes);
        entries.map(|(&string, &size)| array(string.cast(), size, "strings[i]")).collect()
    }
}

/// The daemon parses the TOML, so the whole text can ride as one key and its value.
pub fn read_settings(settings: Option<&Text>) -> Result<Option<(String, String)>> {
    let settings = optional_text(settings, "settings")?.unwrap_or_default();
    match settings.split_once('=') {
        Some((first_key, rest)) => Ok(Some((first_key.into(), rest.into()))),
        None if settings.trim().is_empty() => Ok(None),
        None => fail!(InvalidRequest, "expected settings like \"max_batch = 8\", got {settings:?}"),
    }
}

/// For a function's one output, which is checked before any work is done.
pub fn give<T>(out: Option<&mut T>, make: impl FnOnce() -> Result<T>) -> Result<()> {
    let out = required(out, "out")?;
    *out = make()?;
    Ok(())
}

/// For one of several outputs, which the caller may not want.
pub fn offer<T>(out: Option<&mut T>, value: T) {
    if let Some(out) = out {
        *out = value;
    }
}

pub fn c_string(text: &str) -> CString {
    let whole = CString::new(text).or_else(|_| CString::new(text.replace('\0', "\u{fffd}")));
    whole.unwrap_or_default()
}
