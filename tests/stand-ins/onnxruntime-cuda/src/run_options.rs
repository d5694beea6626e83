//! Remembers which run options turn off the wait at the end of a run.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char};

use ort_sys::{OrtRunOptions, OrtStatusPtr};
use parking_lot::Mutex;

use crate::{REAL, check, status};

/// By the address of the real object.
static NOT_WAITING: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

pub fn waits(options: *const OrtRunOptions) -> bool {
    !NOT_WAITING.lock().contains(&options.addr())
}

pub unsafe extern "system" fn add_entry(
    options: *mut OrtRunOptions,
    key: *const c_char,
    value: *const c_char,
) -> OrtStatusPtr {
    // SAFETY: the arguments are those of the real call, so both texts are C strings.
    status(unsafe {
        check((REAL.AddRunConfigEntry)(options, key, value)).map(|()| {
            if CStr::from_ptr(key) == c"disable_synchronize_execution_providers" {
                match CStr::from_ptr(value) == c"0" {
                    true => NOT_WAITING.lock().remove(&options.addr()),
                    false => NOT_WAITING.lock().insert(options.addr()),
                };
            }
        })
    })
}

pub unsafe extern "system" fn release(options: *mut OrtRunOptions) {
    NOT_WAITING.lock().remove(&options.addr());
    // SAFETY: the argument is that of the real call.
    unsafe { (REAL.ReleaseRunOptions)(options) }
}
