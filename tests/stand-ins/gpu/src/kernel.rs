//! Kernels: host functions that compute, and real code objects that do not.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;
use std::{ptr, slice};

use stand_in_machine::{Buffer, Kernel};

use crate::access::{Access, Rows};
use crate::operation::{Action, Operation};
use crate::pages::PAGE;
use crate::{Error, Gpu, Result};

/// The bytes that real GPU code is given.
#[derive(Clone, Copy)]
pub enum Arguments<'a> {
    /// Whatever looks like a device address is one, and must be valid.
    Packed(&'a [u8]),
    /// Padding may hold scraps of old pointers, so only those into live memory count.
    Padded(&'a [u8]),
}

/// The arguments of `stand_in_launch`. Dropping the last copy of it releases the context.
pub struct HostKernel(Operation);

struct Function {
    kernel: Kernel,
    context: usize,
}

impl Function {
    fn call(&self, host: *const *mut u8) {
        (self.kernel)(self.context as *mut c_void, host);
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        self.call(ptr::null());
    }
}

impl HostKernel {
    /// # Safety
    /// `name` is a C string, and `buffers` has `count` elements.
    pub unsafe fn new(
        name: *const c_char,
        buffers: *const Buffer,
        count: usize,
        kernel: Kernel,
        context: usize,
    ) -> HostKernel {
        // SAFETY: as the caller says.
        let (detail, buffers) = unsafe {
            let buffers = if count == 0 { &[] } else { slice::from_raw_parts(buffers, count) };
            (CStr::from_ptr(name).to_string_lossy().into_owned(), buffers)
        };
        let uses =
            buffers.iter().map(|it| (Rows::one(it.pointer as usize, it.bytes), it.is_written));
        let sizes: Vec<_> = buffers.iter().map(|buffer| buffer.bytes).collect();
        let function = Function { kernel, context };
        let run = Arc::new(move |accesses: &[Access]| {
            // An empty buffer has no access, and gets an address that is merely aligned.
            let mut starts = accesses.iter().map(|access| access.rows.start);
            let host =
                sizes.iter().map(|&bytes| if bytes == 0 { PAGE } else { starts.next().unwrap() });
            function.call(host.map(|address| address as *mut u8).collect::<Vec<_>>().as_ptr());
        });
        HostKernel(Operation { action: Action::Kernel(run), uses: uses.collect(), detail })
    }
}

impl Gpu {
    pub fn launch(&'static self, stream: usize, kernel: HostKernel) -> Result {
        self.submit(stream, kernel.0, Error::LaunchFailure)
    }

    /// Queues real GPU code, which is not run. Each pointer counts as a read of one byte.
    pub fn launch_code(&'static self, stream: usize, name: &str, arguments: Arguments) -> Result {
        let is_pointer = |&word: &usize| match arguments {
            Arguments::Packed(_) => self.addresses.contains(word) || self.is_pinned(word),
            Arguments::Padded(_) => self.address_range(word).is_ok(),
        };
        let (Arguments::Packed(bytes) | Arguments::Padded(bytes)) = arguments;
        let words = bytes.as_chunks().0.iter().map(|&word| usize::from_ne_bytes(word));
        let uses = words.filter(is_pointer).map(|word| (Rows::one(word, 1), false)).collect();
        let action = Action::Kernel(Arc::new(|_| {}));
        self.submit(
            stream,
            Operation { action, uses, detail: name.to_owned() },
            Error::LaunchFailure,
        )
    }
}
