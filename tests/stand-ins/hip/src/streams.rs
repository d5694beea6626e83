//! Streams and events.

use std::ffi::c_int;

use stand_in_gpu::{Error, Out, Status, put};

use crate::call;

const INTERPROCESS: u32 = 4;

pub type Callback = extern "C" fn(stream: usize, status: Status, context: usize);

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamCreateWithFlags(stream: Out<usize>, flags: u32) -> Status {
    call(|gpu| put(stream, gpu.create_stream(flags, 0)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamCreateWithPriority(
    stream: Out<usize>,
    flags: u32,
    priority: c_int,
) -> Status {
    call(|gpu| put(stream, gpu.create_stream(flags, priority)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceGetStreamPriorityRange(
    least: Out<c_int>,
    greatest: Out<c_int>,
) -> Status {
    call(|gpu| gpu.priority_range(least, greatest))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamWriteValue32(
    stream: usize,
    address: usize,
    value: u32,
    flags: u32,
) -> Status {
    call(|gpu| match flags {
        0 => gpu.signal(stream, address, value),
        _ => Err(Error::NotSupported),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamDestroy(stream: usize) -> Status {
    call(|gpu| gpu.destroy_stream(stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamSynchronize(stream: usize) -> Status {
    call(|gpu| gpu.wait_for_stream(stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamQuery(stream: usize) -> Status {
    call(|gpu| gpu.query_stream(stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamWaitEvent(stream: usize, event: usize, flags: u32) -> Status {
    call(
        |gpu| {
            if flags == 0 { gpu.order_after_event(stream, event) } else { Err(Error::InvalidValue) }
        },
    )
}

/// The callback is always told of success, even after a fault.
#[unsafe(no_mangle)]
pub extern "C" fn hipStreamAddCallback(
    stream: usize,
    callback: Option<Callback>,
    context: usize,
    flags: u32,
) -> Status {
    call(|gpu| {
        let callback = callback.filter(|_| flags == 0).ok_or(Error::InvalidValue)?;
        gpu.add_callback(stream, move |_| callback(stream, 0, context))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventCreate(event: Out<usize>) -> Status {
    hipEventCreateWithFlags(event, 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventCreateWithFlags(event: Out<usize>, flags: u32) -> Status {
    call(|gpu| {
        if flags & INTERPROCESS != 0 {
            gpu.machine().violation("with an IPC event, a dead peer can hang this process");
        }
        put(event, gpu.create_event()?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventRecord(event: usize, stream: usize) -> Status {
    call(|gpu| gpu.record_event(event, stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventSynchronize(event: usize) -> Status {
    call(|gpu| gpu.wait_for_event(event))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventQuery(event: usize) -> Status {
    call(|gpu| gpu.query_event(event))
}

/// MIGraphX times kernels to choose among them. Here they all take as long.
#[unsafe(no_mangle)]
pub extern "C" fn hipEventElapsedTime(milliseconds: Out<f32>, start: usize, stop: usize) -> Status {
    call(|gpu| {
        gpu.query_event(start).and(gpu.query_event(stop)).and_then(|()| put(milliseconds, 1.0))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventDestroy(event: usize) -> Status {
    call(|gpu| gpu.destroy_event(event))
}
