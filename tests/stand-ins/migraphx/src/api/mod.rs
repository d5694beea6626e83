//! The functions of migraphx.h. Raw pointers come in types that only a C caller can make.

/// Exports each function with `migraphx_` before its name, and its error turned into a status.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(export_name = concat!("migraphx_", stringify!($name)))]
        extern "C" fn $name($($argument: $kind),*) -> crate::error::Status {
            let call = || -> crate::error::Result { $body };
            call().map_or_else(|error| error.report(stringify!($name)), |()| 0)
        }
    )*};
}

mod arguments;
mod options;
mod programs;
mod shapes;

use std::ffi::{CStr, c_char};
use std::slice;

use crate::MACHINE;
use crate::error::{Error, Result};

/// Where a result goes.
#[repr(transparent)]
struct Out<T>(*mut T);

#[repr(transparent)]
struct Text(*const c_char);

/// An array whose length is the next argument.
#[repr(transparent)]
struct Array<T>(*const T);

impl<T> Out<T> {
    fn set(self, value: T) -> Result {
        self.set_each([value])
    }

    fn set_each(self, values: impl IntoIterator<Item = T>) -> Result {
        for (index, value) in values.into_iter().enumerate() {
            if self.0.is_null() {
                return Err(Error::null_pointer());
            }
            // SAFETY: the header asks for room for all of the function's results.
            unsafe { self.0.add(index).write(value) };
        }
        Ok(())
    }
}

impl Text {
    fn read(self) -> String {
        if self.0.is_null() {
            MACHINE.violation("a string is null");
        }
        // SAFETY: the header asks for a C string.
        unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned()
    }
}

impl<T> Array<T> {
    fn read(&self, length: usize) -> Result<&[T]> {
        match length {
            0 => Ok(&[]),
            _ if self.0.is_null() => Err(Error::null_pointer()),
            // SAFETY: the header asks for an array of this length.
            _ => Ok(unsafe { slice::from_raw_parts(self.0, length) }),
        }
    }
}

fn item<T>(items: &[T], index: usize) -> Result<&T> {
    items.get(index).ok_or_else(|| Error::new("api/api.cpp", "at", "vector::_M_range_check"))
}
