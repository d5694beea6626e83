//! The two ways to share device memory between processes: IPC handles, and virtual memory.

use std::ffi::c_int;

use stand_in_gpu::{AccessGrant, AllocationProperties, IpcHandle, Out, Status, put};

use crate::{call, call_in_context};

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: usize) -> Status {
    call_in_context(|gpu| put(handle, gpu.ipc_handle(address)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcOpenMemHandle_v2(base: Out<usize>, handle: IpcHandle, flags: u32) -> Status {
    call_in_context(|gpu| put(base, gpu.ipc_open(handle, flags)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcCloseMemHandle(base: usize) -> Status {
    call_in_context(|gpu| gpu.ipc_close(base, "cuIpcCloseMemHandle"))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAllocationGranularity(
    bytes: Out<usize>,
    properties: Option<&AllocationProperties>,
    _option: u32,
) -> Status {
    call(|gpu| put(bytes, gpu.granularity(properties)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemCreate(
    handle: Out<usize>,
    bytes: usize,
    properties: Option<&AllocationProperties>,
    flags: u64,
) -> Status {
    call(|gpu| put(handle, gpu.create_handle(bytes, properties, flags)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRelease(handle: usize) -> Status {
    call(|gpu| gpu.release_handle(handle))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemExportToShareableHandle(
    descriptor: Out<c_int>,
    handle: usize,
    handle_type: u32,
    flags: u64,
) -> Status {
    call(|gpu| put(descriptor, gpu.export_handle(handle, handle_type, flags)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemImportFromShareableHandle(
    handle: Out<usize>,
    descriptor: usize,
    handle_type: u32,
) -> Status {
    call(|gpu| put(handle, gpu.import_handle(descriptor, handle_type)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAddressReserve(
    base: Out<usize>,
    bytes: usize,
    alignment: usize,
    _hint: usize,
    flags: u64,
) -> Status {
    call(|gpu| put(base, gpu.reserve(bytes, alignment, flags)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAddressFree(base: usize, bytes: usize) -> Status {
    call(|gpu| gpu.unreserve(base, bytes))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemMap(
    base: usize,
    bytes: usize,
    offset: usize,
    handle: usize,
    flags: u64,
) -> Status {
    call(|gpu| gpu.map(base, bytes, offset, handle, flags))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemUnmap(base: usize, bytes: usize) -> Status {
    call(|gpu| gpu.unmap(base, bytes, "cuMemUnmap"))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemSetAccess(
    base: usize,
    bytes: usize,
    grants: *const AccessGrant,
    count: usize,
) -> Status {
    // SAFETY: the caller's array has the length that it says.
    call(|gpu| unsafe { gpu.set_access(base, bytes, grants, count) })
}
