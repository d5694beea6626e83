//! The signature of `stand_in_launch`, by which the stand-in runtimes run a host function as a kernel.

use std::ffi::{c_char, c_int, c_void};

/// Device or pinned host memory that a kernel uses.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub pointer: *mut c_void,
    pub bytes: usize,
    pub is_written: bool,
}

/// Called on a stream's thread each time that the kernel runs, with a host address for each buffer:
/// once if it was queued, at each replay if it was captured, and never after a fault. Then it is
/// called one last time, on any thread and with `host` null, to release the context. Like any
/// kernel, it cannot call the runtime.
pub type Kernel = extern "C" fn(context: *mut c_void, host: *const *mut u8);

/// Queues `run` on a stream, or records it in a capture. An error releases the context too.
pub type Launch = unsafe extern "C" fn(
    stream: *mut c_void,
    name: *const c_char,
    buffers: *const Buffer,
    count: usize,
    run: Kernel,
    context: *mut c_void,
) -> c_int;
