//! Devices, and their primary contexts.

use std::ffi::c_int;

use stand_in_gpu::{Error, Out, Status, put, put_text, status};

use crate::{call, call_in_context};

/// A device's primary context is this plus its ordinal.
const FIRST_CONTEXT: usize = 0xc000;

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> Status {
    status(put(version, 12040))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: Out<c_int>) -> Status {
    call(|gpu| put(count, gpu.count()))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) -> Status {
    call(|gpu| gpu.spec(ordinal).and_then(|_| put(device, ordinal)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetName(buffer: *mut u8, room: c_int, ordinal: c_int) -> Status {
    call(|gpu| {
        gpu.spec(ordinal)?;
        // SAFETY: the caller's buffer has the room that it says.
        unsafe { put_text(buffer, room, "Stand-in NVIDIA GPU") }
    })
}

/// Unlike HIP's, its letters are capitals.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetPCIBusId(
    buffer: *mut u8,
    room: c_int,
    ordinal: c_int,
) -> Status {
    // SAFETY: the caller's buffer has the room that it says.
    call(|gpu| unsafe { put_text(buffer, room, &gpu.spec(ordinal)?.pci.to_uppercase()) })
}

/// The compute capability is 9.0, unless the GPU's `arch` is like "sm_86".
#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, ordinal: c_int) -> Status {
    call(|gpu| {
        let digits = gpu.spec(ordinal)?.arch.strip_prefix("sm_");
        let capability = digits.and_then(|digits| digits.parse().ok()).unwrap_or(90);
        match attribute {
            18 => put(value, gpu.spec(ordinal)?.is_integrated.into()),
            75 => put(value, capability / 10),
            76 => put(value, capability % 10),
            // Virtual memory, and sharing it by descriptor.
            102 | 103 => put(value, gpu.machine().spec().has_virtual_memory.into()),
            _ => Err(Error::InvalidValue),
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, ordinal: c_int) -> Status {
    call(|gpu| put(bytes, gpu.spec(ordinal)?.memory))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(context: Out<usize>, ordinal: c_int) -> Status {
    call(|gpu| gpu.spec(ordinal).and_then(|_| put(context, FIRST_CONTEXT + ordinal as usize)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxSetFlags_v2(ordinal: c_int, flags: u32) -> Status {
    call(|gpu| gpu.set_flags(ordinal, flags))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: usize) -> Status {
    let ordinal = (context != 0).then(|| context.wrapping_sub(FIRST_CONTEXT) as c_int);
    call(|gpu| gpu.set_current(ordinal).map_err(|_| Error::InvalidContext))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetCurrent(context: Out<usize>) -> Status {
    call(|gpu| put(context, gpu.current_ordinal().map_or(0, |it| FIRST_CONTEXT + it as usize)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize() -> Status {
    call_in_context(|gpu| gpu.wait_for_current_device("cuCtxSynchronize"))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Status {
    call(|gpu| gpu.memory().and_then(|memory| put(free, memory.0).and(put(total, memory.1))))
}
