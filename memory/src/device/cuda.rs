//! NVIDIA GPUs, through the CUDA driver, in the primary context that other libraries use too.

use std::ffi::{CStr, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::*;

use super::driver::{self, Callback, Cause, Device, Failure, Opened, Outcome, Raw, pointer, text};
use super::{Description, IPC_HANDLE_BYTES, Runs, Version};

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

struct Cuda {
    device: CUdevice,
    /// It takes device memory, so it is made only for a device that is used.
    context: OnceLock<Raw>,
}

/// `call!(function(arguments))` calls the driver and checks its status.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check($function($($argument),*), stringify!($function))
    };
}

/// The same, for a function whose first argument receives its result.
macro_rules! make {
    ($function:ident($($argument:expr),*)) => {{
        let mut made = std::mem::zeroed();
        call!($function(&mut made $(, $argument)*)).map(|()| made)
    }};
}

pub(super) fn open() -> Result<Vec<Opened>, String> {
    // SAFETY: a library of this name is the CUDA driver.
    if !unsafe { is_culib_present() } {
        return Err("found no libcuda.so.1; install NVIDIA's driver".into());
    }
    // SAFETY: the driver is there, and the count goes to a valid place.
    let count = unsafe { call!(cuInit(0)).and_then(|()| make!(cuDeviceGetCount())) };
    count
        .and_then(|count| (0..count).map(describe).collect())
        .map_err(|failure| failure.to_string())
}

fn describe(ordinal: i32) -> Outcome<Opened> {
    use CUdevice_attribute::*;
    let (mut name, mut address) = ([0; 256], [0; 32]);
    // SAFETY: each call gets a valid place of the size that it is told.
    unsafe {
        let (device, version) =
            (make!(cuDeviceGet(ordinal))?, make!(cuDriverGetVersion())?.unsigned_abs());
        call!(cuDeviceGetName(name.as_mut_ptr(), 256, device))?;
        call!(cuDeviceGetPCIBusId(address.as_mut_ptr(), 32, device))?;
        let major =
            make!(cuDeviceGetAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))?;
        let minor =
            make!(cuDeviceGetAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))?;
        let description = Description {
            api: super::Api::Cuda,
            runtime: Version(version / 1000, version % 1000 / 10, 0),
            ordinal: ordinal as usize,
            pci: text(&address).to_ascii_lowercase(),
            name: text(&name),
            architecture: format!("sm_{major}{minor}"),
            compute_units: None,
            memory: make!(cuDeviceTotalMem_v2(device))?,
            is_integrated: make!(cuDeviceGetAttribute(CU_DEVICE_ATTRIBUTE_INTEGRATED, device))?
                != 0,
        };
        Ok((description, Box::new(Cuda { device, context: OnceLock::new() })))
    }
}

pub fn check(status: CUresult, call: &'static str) -> Outcome {
    use CUresult::*;
    let cause = match status {
        CUDA_SUCCESS => return Ok(()),
        CUDA_ERROR_OUT_OF_MEMORY => Cause::OutOfMemory,
        CUDA_ERROR_INVALID_CONTEXT => Cause::InvalidContext,
        CUDA_ERROR_NOT_SUPPORTED => Cause::NotSupported,
        CUDA_ERROR_ECC_UNCORRECTABLE
        | CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_LAUNCH_TIMEOUT
        | CUDA_ERROR_ASSERT
        | CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUDA_ERROR_MISALIGNED_ADDRESS
        | CUDA_ERROR_INVALID_ADDRESS_SPACE
        | CUDA_ERROR_INVALID_PC
        | CUDA_ERROR_LAUNCH_FAILED => Cause::Fault,
        _ => Cause::Other,
    };
    let mut name = ptr::null();
    // SAFETY: the call gives a static name, or leaves null.
    let name = unsafe {
        cuGetErrorName(status, &mut name);
        name.as_ref().map(|name| CStr::from_ptr(name).to_string_lossy().into_owned())
    };
    Err(Failure { call, name: name.unwrap_or_else(|| format!("error {}", status as u32)), cause })
}

impl Cuda {
    fn location(&self) -> CUmemLocation {
        CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: self.device }
    }

    fn shareable(&self) -> CUmemAllocationProp {
        CUmemAllocationProp {
            type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: DESCRIPTOR,
            location: self.location(),
            win32HandleMetaData: ptr::null_mut(),
            // SAFETY: the flags are plain numbers.
            allocFlags: unsafe { std::mem::zeroed() },
        }
    }
}

fn attribute(which: CUpointer_attribute, address: Raw) -> Outcome<u64> {
    let mut value = 0_u64;
    // SAFETY: those asked for here have at most 64 bits, the lowest first.
    unsafe { call!(cuPointerGetAttribute((&raw mut value).cast(), which, address as u64)) }?;
    Ok(value)
}

unsafe extern "C" fn on_stream(_: CUstream, status: CUresult, argument: *mut c_void) {
    // SAFETY: `call_after` lent the argument for this one call.
    unsafe { driver::run_callback(argument, status as u32) }
}

// SAFETY: for every block here, results go to valid places of the right type, and the rest is the
// promise of the trait's caller.
#[allow(clippy::undocumented_unsafe_blocks)]
impl Device for Cuda {
    fn enter(&self) -> Outcome<Option<Raw>> {
        let context = match self.context.get() {
            Some(&context) => context,
            None => {
                let context = unsafe { make!(cuDevicePrimaryCtxRetain(self.device)) }?;
                *self.context.get_or_init(|| context.expose_provenance())
            }
        };
        let previous = unsafe { make!(cuCtxGetCurrent()) }?.expose_provenance();
        if previous == context {
            return Ok(None);
        }
        unsafe { call!(cuCtxSetCurrent(pointer(context))) }.map(|()| Some(previous))
    }

    unsafe fn leave(&self, previous: Raw) {
        unsafe { cuCtxSetCurrent(pointer(previous)) };
    }

    fn free_memory(&self) -> Outcome<usize> {
        unsafe { make!(cuMemGetInfo_v2(&mut 0)) }
    }

    fn wait_for_all(&self) -> Outcome {
        unsafe { call!(cuCtxSynchronize()) }
    }

    fn allocate(&self, len: usize) -> Outcome<Raw> {
        unsafe { make!(cuMemAlloc_v2(len)) }.map(|start| start as Raw)
    }

    unsafe fn free(&self, start: Raw) -> Outcome {
        unsafe { call!(cuMemFree_v2(start as u64)) }
    }

    fn allocation_at(&self, address: Raw) -> Outcome<(Raw, usize)> {
        let mut len = 0;
        unsafe { make!(cuMemGetAddressRange_v2(&mut len, address as u64)) }
            .map(|start| (start as Raw, len))
    }

    fn allocation_id(&self, address: Raw) -> Outcome<u64> {
        attribute(CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID, address)
    }

    fn ordinal_at(&self, address: Raw) -> Outcome<usize> {
        attribute(CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
            .map(|ordinal| ordinal as usize)
    }

    fn allocate_pinned(&self, len: usize) -> Outcome<Raw> {
        unsafe { make!(cuMemHostAlloc(len, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)) }
            .map(|start| start.expose_provenance())
    }

    unsafe fn free_pinned(&self, start: Raw) -> Outcome {
        unsafe { call!(cuMemFreeHost(pointer(start))) }
    }

    unsafe fn pin(&self, start: Raw, len: usize) -> Outcome {
        unsafe { call!(cuMemHostRegister_v2(pointer(start), len, CU_MEMHOSTREGISTER_PORTABLE)) }
    }

    unsafe fn unpin(&self, start: Raw) -> Outcome {
        unsafe { call!(cuMemHostUnregister(pointer(start))) }
    }

    fn export_ipc(&self, start: Raw) -> Outcome<[u8; IPC_HANDLE_BYTES]> {
        unsafe { make!(cuIpcGetMemHandle(start as u64)) }
            .map(|handle| handle.reserved.map(|byte| byte as u8))
    }

    fn open_ipc(&self, handle: &[u8; IPC_HANDLE_BYTES]) -> Outcome<Raw> {
        let handle = CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        unsafe { make!(cuIpcOpenMemHandle_v2(handle, flags)) }.map(|start| start as Raw)
    }

    unsafe fn close_ipc(&self, start: Raw) -> Outcome {
        unsafe { call!(cuIpcCloseMemHandle(start as u64)) }
    }

    fn granularity(&self) -> Outcome<usize> {
        let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        unsafe { make!(cuMemGetAllocationGranularity(&self.shareable(), least)) }
    }

    fn create_pages(&self, len: usize) -> Outcome<Raw> {
        unsafe { make!(cuMemCreate(len, &self.shareable(), 0)) }.map(|pages| pages as Raw)
    }

    unsafe fn export_pages(&self, pages: Raw) -> Outcome<OwnedFd> {
        let mut file = -1;
        unsafe {
            call!(cuMemExportToShareableHandle(
                (&raw mut file).cast(),
                pages as u64,
                DESCRIPTOR,
                0
            ))?;
            Ok(OwnedFd::from_raw_fd(file))
        }
    }

    fn import_pages(&self, file: BorrowedFd<'_>) -> Outcome<Raw> {
        let file = pointer(file.as_raw_fd() as Raw);
        unsafe { make!(cuMemImportFromShareableHandle(file, DESCRIPTOR)) }.map(|pages| pages as Raw)
    }

    unsafe fn release_pages(&self, pages: Raw) -> Outcome {
        unsafe { call!(cuMemRelease(pages as u64)) }
    }

    fn reserve(&self, len: usize) -> Outcome<Raw> {
        unsafe { make!(cuMemAddressReserve(len, 0, 0, 0)) }.map(|start| start as Raw)
    }

    unsafe fn unreserve(&self, start: Raw, len: usize) -> Outcome {
        unsafe { call!(cuMemAddressFree(start as u64, len)) }
    }

    unsafe fn map(&self, start: Raw, len: usize, pages: Raw) -> Outcome {
        unsafe { call!(cuMemMap(start as u64, len, 0, pages as u64, 0)) }
    }

    unsafe fn allow_access(&self, start: Raw, len: usize) -> Outcome {
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        unsafe {
            call!(cuMemSetAccess(
                start as u64,
                len,
                &CUmemAccessDesc { location: self.location(), flags },
                1
            ))
        }
    }

    unsafe fn unmap(&self, start: Raw, len: usize) -> Outcome {
        unsafe { call!(cuMemUnmap(start as u64, len)) }
    }

    fn create_stream(&self) -> Outcome<Raw> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        unsafe { make!(cuStreamCreate(flags)) }.map(|stream| stream.expose_provenance())
    }

    unsafe fn destroy_stream(&self, stream: Raw) -> Outcome {
        unsafe { call!(cuStreamDestroy_v2(pointer(stream))) }
    }

    unsafe fn order_after(&self, stream: Raw, other: Raw) -> Outcome {
        unsafe {
            let event = make!(cuEventCreate(CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            call!(cuEventRecord(event, pointer(other)))
                .and_then(|()| call!(cuStreamWaitEvent(pointer(stream), event, 0)))
                .and(call!(cuEventDestroy_v2(event)))
        }
    }

    unsafe fn is_idle(&self, stream: Raw) -> Outcome<bool> {
        match unsafe { cuStreamQuery(pointer(stream)) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check(status, "cuStreamQuery").map(|()| true),
        }
    }

    unsafe fn wait_for_stream(&self, stream: Raw) -> Outcome {
        unsafe { call!(cuStreamSynchronize(pointer(stream))) }
    }

    unsafe fn call_after(&self, stream: Raw, callback: Callback) -> Outcome {
        driver::lend_callback(callback, |argument| unsafe {
            call!(cuStreamAddCallback(pointer(stream), Some(on_stream), argument, 0))
        })
    }

    unsafe fn copy(&self, stream: Raw, runs: Runs) -> Outcome {
        let (to, from, stream) = (runs.to as u64, runs.from as u64, pointer(stream));
        if runs.count == 1 {
            return unsafe { call!(cuMemcpyAsync(to, from, runs.len, stream)) };
        }
        let copy = CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcHost: ptr::null(),
            srcDevice: from,
            srcArray: ptr::null_mut(),
            srcPitch: runs.from_step,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            dstHost: ptr::null_mut(),
            dstDevice: to,
            dstArray: ptr::null_mut(),
            dstPitch: runs.to_step,
            WidthInBytes: runs.len,
            Height: runs.count,
        };
        unsafe { call!(cuMemcpy2DAsync_v2(&copy, stream)) }
    }

    unsafe fn zero(&self, stream: Raw, start: Raw, len: usize) -> Outcome {
        unsafe { call!(cuMemsetD8Async(start as u64, 0, len, pointer(stream))) }
    }
}
