//! Allocating, pinning and copying.

use stand_in_gpu::{Error, Gpu, Out, Result, Rows, Status, put};

use crate::{call, call_in_context};

const HOST: u32 = 1;
const DEVICE: u32 = 2;
pub const UNIFIED: u32 = 4;

const MEMORY_TYPE: u32 = 2;
const BUFFER_ID: u32 = 7;
const DEVICE_ORDINAL: u32 = 9;

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2d {
    pub from: Side,
    pub to: Side,
    pub width: usize,
    pub height: usize,
}

#[repr(C)]
#[derive(Default)]
pub struct Side {
    pub x: usize,
    pub y: usize,
    pub kind: u32,
    pub on_host: usize,
    pub on_device: usize,
    pub array: usize,
    pub pitch: usize,
}

impl Copy2d {
    fn rows(&self, gpu: &Gpu, side: &Side) -> Result<Rows> {
        let origin = match side.kind {
            HOST if gpu.ordinal_at(side.on_host).is_none() => side.on_host,
            DEVICE | UNIFIED => side.on_device,
            _ => return Err(Error::InvalidValue),
        };
        if side.x + self.width > side.pitch || side.pitch > i32::MAX as usize {
            return Err(Error::InvalidValue);
        }
        let start = origin + side.y * side.pitch + side.x;
        Ok(Rows { start, pitch: side.pitch, width: self.width, height: self.height })
    }
}

fn nonzero(bytes: usize) -> Result<usize> {
    if bytes == 0 { Err(Error::InvalidValue) } else { Ok(bytes) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: Out<usize>, bytes: usize) -> Status {
    call_in_context(|gpu| put(address, gpu.allocate(nonzero(bytes)?)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: usize) -> Status {
    call_in_context(|gpu| if address == 0 { Ok(()) } else { gpu.free(address, "cuMemFree") })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostAlloc(address: Out<usize>, bytes: usize, _flags: u32) -> Status {
    call_in_context(|gpu| put(address, gpu.allocate_host(nonzero(bytes)?)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeHost(address: usize) -> Status {
    call_in_context(
        |gpu| if address == 0 { Ok(()) } else { gpu.free_host(address, "cuMemFreeHost") },
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostRegister_v2(address: usize, bytes: usize, flags: u32) -> Status {
    call_in_context(|gpu| gpu.pin(address, bytes, flags))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostUnregister(address: usize) -> Status {
    call_in_context(|gpu| gpu.unpin(address, "cuMemHostUnregister"))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostGetDevicePointer_v2(
    on_device: Out<usize>,
    address: usize,
    _flags: u32,
) -> Status {
    call_in_context(|gpu| put(on_device, gpu.device_address_of(address)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuPointerGetAttribute(value: Out<u32>, attribute: u32, address: usize) -> Status {
    if attribute == DEVICE_ORDINAL {
        return call(|gpu| put(value, gpu.ordinal_at(address).ok_or(Error::InvalidValue)? as u32));
    }
    call_in_context(|gpu| match attribute {
        MEMORY_TYPE => put(value, gpu.memory_type(address)?),
        // The real one writes 64 bits.
        BUFFER_ID => put(value, gpu.buffer_id(address)?),
        _ => Err(Error::NotSupported),
    })
}

/// Either result may be left out.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAddressRange_v2(
    base: Out<usize>,
    bytes: Out<usize>,
    address: usize,
) -> Status {
    call_in_context(|gpu| {
        let range = gpu.address_range(address)?;
        let _ = (put(base, range.0), put(bytes, range.1));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyAsync(
    to: usize,
    from: usize,
    bytes: usize,
    stream: usize,
) -> Status {
    // SAFETY: the caller vouches for its host memory.
    call_in_context(|gpu| unsafe { gpu.copy(Rows::one(to, bytes), Rows::one(from, bytes), stream) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpy2DAsync_v2(copy: Option<&Copy2d>, stream: usize) -> Status {
    call_in_context(|gpu| {
        let copy = copy.ok_or(Error::InvalidValue)?;
        let (to, from) = (copy.rows(gpu, &copy.to)?, copy.rows(gpu, &copy.from)?);
        // SAFETY: the caller vouches for its host memory.
        unsafe { gpu.copy(to, from, stream) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8Async(
    address: usize,
    value: u8,
    bytes: usize,
    stream: usize,
) -> Status {
    call_in_context(|gpu| gpu.fill(address, value, bytes, stream))
}
