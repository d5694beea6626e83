//! Allocating, pinning and copying.

use std::ffi::c_int;

use stand_in_gpu::{Error, Gpu, Out, Result, Rows, Status, put};

use crate::call;

const HOST_TO_HOST: u32 = 0;
const HOST_TO_DEVICE: u32 = 1;
const DEVICE_TO_HOST: u32 = 2;
const DEVICE_TO_DEVICE: u32 = 3;
pub const DEFAULT: u32 = 4;

const MEMORY_TYPE: u32 = 2;
const BUFFER_ID: u32 = 7;
const DEVICE_ORDINAL: u32 = 9;

#[repr(C)]
#[derive(Default)]
pub struct PointerAttributes {
    /// 0 for unknown memory, 1 for pinned, and 2 for a device's.
    kind: u32,
    ordinal: c_int,
    on_device: usize,
    on_host: usize,
    flags: [u32; 2],
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMalloc(address: Out<usize>, bytes: usize) -> Status {
    call(|gpu| put(address, if bytes == 0 { 0 } else { gpu.allocate(bytes)? }))
}

/// It takes memory from `hipHostMalloc` too, and MIGraphX relies on that.
#[unsafe(no_mangle)]
pub extern "C" fn hipFree(address: usize) -> Status {
    call(|gpu| match address {
        0 => Ok(()),
        _ if gpu.is_pinned(address) => gpu.free_host(address, "hipFree"),
        _ => gpu.free(address, "hipFree"),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipHostMalloc(address: Out<usize>, bytes: usize, _flags: u32) -> Status {
    call(|gpu| put(address, if bytes == 0 { 0 } else { gpu.allocate_host(bytes)? }))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipHostFree(address: usize) -> Status {
    call(|gpu| if address == 0 { Ok(()) } else { gpu.free_host(address, "hipHostFree") })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipHostRegister(address: usize, bytes: usize, flags: u32) -> Status {
    call(|gpu| gpu.pin(address, bytes, flags))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipHostUnregister(address: usize) -> Status {
    call(|gpu| gpu.unpin(address, "hipHostUnregister"))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipHostGetDevicePointer(
    on_device: Out<usize>,
    address: usize,
    flags: u32,
) -> Status {
    call(|gpu| match flags {
        0 => put(on_device, gpu.device_address_of(address)?),
        _ => Err(Error::InvalidValue),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemGetAddressRange(
    base: Out<usize>,
    bytes: Out<usize>,
    address: usize,
) -> Status {
    call(|gpu| {
        let range = gpu.address_range(address)?;
        if put(base, range.0).and(put(bytes, range.1)).is_err() {
            gpu.machine().violation("hipMemGetAddressRange crashes on a null pointer");
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipPointerGetAttribute(
    value: Out<u32>,
    attribute: u32,
    address: usize,
) -> Status {
    call(|gpu| match attribute {
        MEMORY_TYPE => put(value, gpu.memory_type(address)?),
        BUFFER_ID => put(value, gpu.buffer_id(address)?),
        DEVICE_ORDINAL => put(value, gpu.ordinal_at(address).ok_or(Error::InvalidValue)? as u32),
        _ => Err(Error::NotSupported),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipPointerGetAttributes(out: Out<PointerAttributes>, address: usize) -> Status {
    call(|gpu| {
        let unknown = PointerAttributes::default();
        let attributes = match (gpu.ordinal_at(address), gpu.device_address_of(address)) {
            (Some(ordinal), _) => {
                PointerAttributes { kind: 2, ordinal, on_device: address, ..unknown }
            }
            (None, Ok(on_device)) => {
                PointerAttributes { kind: 1, on_device, on_host: address, ..unknown }
            }
            (None, Err(_)) => unknown,
        };
        put(out, attributes)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemcpy(to: usize, from: usize, bytes: usize, kind: u32) -> Status {
    call(|gpu| {
        gpu.check_may_block("hipMemcpy");
        gpu.forbid_device_wait("hipMemcpy", Error::CaptureImplicit)?;
        // SAFETY: the caller vouches for its host memory.
        unsafe { copy(gpu, Rows::one(to, bytes), Rows::one(from, bytes), kind, 0) }?;
        let is_between_devices = gpu.ordinal_at(to).and(gpu.ordinal_at(from)).is_some();
        if is_between_devices { Ok(()) } else { gpu.wait_for_stream(0) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemcpyAsync(
    to: usize,
    from: usize,
    bytes: usize,
    kind: u32,
    stream: usize,
) -> Status {
    // SAFETY: the caller vouches for its host memory.
    call(|gpu| unsafe { copy(gpu, Rows::one(to, bytes), Rows::one(from, bytes), kind, stream) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemcpy2DAsync(
    to: usize,
    to_pitch: usize,
    from: usize,
    from_pitch: usize,
    width: usize,
    height: usize,
    kind: u32,
    stream: usize,
) -> Status {
    call(|gpu| {
        if height > 0 && width > to_pitch.min(from_pitch) {
            return Err(Error::InvalidPitch);
        }
        let rows = |start, pitch| Rows { start, pitch, width, height };
        // SAFETY: the caller vouches for its host memory.
        unsafe { copy(gpu, rows(to, to_pitch), rows(from, from_pitch), kind, stream) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemsetAsync(
    address: usize,
    value: c_int,
    bytes: usize,
    stream: usize,
) -> Status {
    call(|gpu| gpu.fill(address, value as u8, bytes, stream))
}

/// Pinned memory can pass for a device's, as when MIGraphX falls back on it, but not the reverse.
unsafe fn copy(gpu: &'static Gpu, to: Rows, from: Rows, kind: u32, stream: usize) -> Result {
    let said_to_be_on_host: &[Rows] = match kind {
        HOST_TO_HOST => &[to, from],
        HOST_TO_DEVICE => &[from],
        DEVICE_TO_HOST => &[to],
        DEVICE_TO_DEVICE | DEFAULT => &[],
        _ => return Err(Error::InvalidDirection),
    };
    if said_to_be_on_host.iter().any(|rows| gpu.ordinal_at(rows.start).is_some()) {
        gpu.machine()
            .violation(format!("a copy of kind {kind} has device memory for its host side"));
    }
    // SAFETY: the caller vouches for its host memory.
    unsafe { gpu.copy(to, from, stream) }
}
