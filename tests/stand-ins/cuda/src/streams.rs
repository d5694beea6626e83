//! Streams, events, and the kernels that tests queue.

use std::ffi::{c_char, c_int};

use stand_in_gpu::{Error, HostKernel, Out, Status, put, status};
use stand_in_machine::{Buffer, Kernel};

use crate::call_in_context;

const INTERPROCESS: u32 = 4;

pub type Callback = extern "C" fn(stream: usize, status: Status, context: usize);

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreate(stream: Out<usize>, flags: u32) -> Status {
    call_in_context(|gpu| put(stream, gpu.create_stream(flags, 0)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreateWithPriority(
    stream: Out<usize>,
    flags: u32,
    priority: c_int,
) -> Status {
    call_in_context(|gpu| put(stream, gpu.create_stream(flags, priority)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetStreamPriorityRange(least: Out<c_int>, greatest: Out<c_int>) -> Status {
    call_in_context(|gpu| gpu.priority_range(least, greatest))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWriteValue32_v2(
    stream: usize,
    address: usize,
    value: u32,
    flags: u32,
) -> Status {
    call_in_context(|gpu| match flags {
        0 => gpu.signal(stream, address, value),
        _ => Err(Error::NotSupported),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32) -> Status {
    call_in_context(|gpu| match flags {
        0 => gpu.order_after_event(stream, event),
        _ => Err(Error::NotSupported),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamDestroy_v2(stream: usize) -> Status {
    call_in_context(|gpu| gpu.destroy_stream(stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: usize) -> Status {
    call_in_context(|gpu| gpu.wait_for_stream(stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamQuery(stream: usize) -> Status {
    call_in_context(|gpu| gpu.query_stream(stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamAddCallback(
    stream: usize,
    callback: Option<Callback>,
    context: usize,
    flags: u32,
) -> Status {
    call_in_context(|gpu| {
        let callback = callback.filter(|_| flags == 0).ok_or(Error::InvalidValue)?;
        gpu.add_callback(stream, move |health| callback(stream, status(health), context))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventCreate(event: Out<usize>, flags: u32) -> Status {
    call_in_context(|gpu| match flags {
        ..INTERPROCESS => put(event, gpu.create_event()?),
        _ => Err(Error::NotSupported),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: usize, stream: usize) -> Status {
    call_in_context(|gpu| gpu.record_event(event, stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: usize) -> Status {
    call_in_context(|gpu| gpu.wait_for_event(event))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventQuery(event: usize) -> Status {
    call_in_context(|gpu| gpu.query_event(event))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventDestroy_v2(event: usize) -> Status {
    call_in_context(|gpu| gpu.destroy_event(event))
}

/// See [`stand_in_machine::Launch`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in_launch(
    stream: usize,
    name: *const c_char,
    buffers: *const Buffer,
    count: usize,
    run: Kernel,
    context: usize,
) -> Status {
    // SAFETY: the caller passes a C string, and an array of the length that it says.
    let kernel = unsafe { HostKernel::new(name, buffers, count, run, context) };
    call_in_context(|gpu| gpu.launch(stream, kernel))
}
