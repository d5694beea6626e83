//! The two ways to share device memory between processes: IPC handles, and virtual memory.

use std::ffi::c_int;

use stand_in_gpu::{AccessGrant, AllocationProperties, Error, IpcHandle, Out, Status, put};

use crate::call;

#[unsafe(no_mangle)]
pub extern "C" fn hipIpcGetMemHandle(handle: Out<IpcHandle>, address: usize) -> Status {
    call(|gpu| put(handle, gpu.ipc_handle(address)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipIpcOpenMemHandle(base: Out<usize>, handle: IpcHandle, flags: u32) -> Status {
    call(|gpu| put(base, gpu.ipc_open(handle, flags)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipIpcCloseMemHandle(base: usize) -> Status {
    call(|gpu| gpu.ipc_close(base, "hipIpcCloseMemHandle"))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemGetAllocationGranularity(
    bytes: Out<usize>,
    properties: Option<&AllocationProperties>,
    _option: u32,
) -> Status {
    call(|gpu| put(bytes, gpu.granularity(properties)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemCreate(
    handle: Out<usize>,
    bytes: usize,
    properties: Option<&AllocationProperties>,
    flags: u64,
) -> Status {
    call(|gpu| put(handle, gpu.create_handle(bytes, properties, flags)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemRelease(handle: usize) -> Status {
    call(|gpu| gpu.release_handle(handle))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemExportToShareableHandle(
    descriptor: Out<c_int>,
    handle: usize,
    handle_type: u32,
    flags: u64,
) -> Status {
    call(|gpu| put(descriptor, gpu.export_handle(handle, handle_type, flags)?))
}

/// `shared` points to the descriptor up to 7.0, and is the descriptor from 7.1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemImportFromShareableHandle(
    handle: Out<usize>,
    shared: usize,
    handle_type: u32,
) -> Status {
    call(|gpu| {
        let descriptor = match shared {
            0 => return Err(Error::InvalidValue),
            _ if !gpu.is_hip_before(7, 1) => shared,
            1..0x10000 => gpu.machine().violation("this release takes a pointer to the descriptor"),
            // SAFETY: in this release, the caller passes a pointer to an int.
            _ => unsafe { *(shared as *const c_int) as usize },
        };
        put(handle, gpu.import_handle(descriptor, handle_type)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemAddressReserve(
    base: Out<usize>,
    bytes: usize,
    alignment: usize,
    _hint: usize,
    flags: u64,
) -> Status {
    call(|gpu| put(base, gpu.reserve(bytes, alignment, flags)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemAddressFree(base: usize, bytes: usize) -> Status {
    call(|gpu| gpu.unreserve(base, bytes))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemMap(
    base: usize,
    bytes: usize,
    offset: usize,
    handle: usize,
    flags: u64,
) -> Status {
    call(|gpu| gpu.map(base, bytes, offset, handle, flags))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemUnmap(base: usize, bytes: usize) -> Status {
    call(|gpu| gpu.unmap(base, bytes, "hipMemUnmap"))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemSetAccess(
    base: usize,
    bytes: usize,
    grants: *const AccessGrant,
    count: usize,
) -> Status {
    // SAFETY: the caller's array has the length that it says.
    call(|gpu| unsafe { gpu.set_access(base, bytes, grants, count) })
}
