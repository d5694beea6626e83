//! AMD GPUs, through the HIP runtime.

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{mem, ptr};

use hip_sys::*;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::driver::{self, Callback, Cause, Device, Failure, Opened, Outcome, Raw, pointer, text};
use super::{Description, IPC_HANDLE_BYTES, Runs, Version};

const OLDEST: Version = Version(6, 2, 0);
/// From here on, a descriptor is imported by value. Before, by a pointer to it.
const IMPORTS_BY_VALUE: Version = Version(7, 1, 0);
/// Before it, HIP keeps the virtual memory that a process has imported, and some releases what it
/// has made, until that process ends.
pub const FREES_VIRTUAL_MEMORY: Version = Version(7, 1, 0);

struct Hip {
    api: &'static Api,
    version: Version,
    ordinal: c_int,
}

/// `call!(hip, function(arguments))` calls the runtime and checks its status.
macro_rules! call {
    ($hip:expr, $function:ident($($argument:expr),*)) => {
        check($hip.api, ($hip.api.$function)($($argument),*), stringify!($function))
    };
}

/// The same, for a function whose first argument receives an address or a handle.
macro_rules! make {
    ($hip:expr, $function:ident($($argument:expr),*)) => {{
        let mut made = ptr::null_mut();
        call!($hip, $function(&mut made $(, $argument)*)).map(|()| made.expose_provenance())
    }};
}

pub(super) fn open() -> Result<Vec<Opened>, String> {
    let api = runtime()?;
    let mut hip = Hip { api, version: OLDEST, ordinal: 0 };
    let (mut version, mut count) = (0, 0);
    // SAFETY: each call gets a valid place for its result.
    unsafe {
        call!(hip, hipGetDeviceCount(&mut count))
            .and_then(|()| call!(hip, hipRuntimeGetVersion(&mut version)))
            .map_err(|failure| failure.to_string())?;
    }
    let version = version.unsigned_abs();
    hip.version = Version(version / 10_000_000, version / 100_000 % 100, version % 100_000);
    if hip.version < OLDEST {
        return Err(format!("HIP is version {}; install ROCm 6.2 or later", hip.version));
    }
    let open = |ordinal| {
        let device = Hip { ordinal, ..hip };
        Ok((device.describe()?, Box::new(device) as Box<dyn Device>))
    };
    (0..count).map(open).collect::<Outcome<_>>().map_err(|failure| failure.to_string())
}

/// A failure is not remembered.
pub fn runtime() -> Result<&'static Api, String> {
    static RUNTIME: OnceLock<Api> = OnceLock::new();
    RUNTIME.get().map_or_else(|| load().map(|api| RUNTIME.get_or_init(|| api)), Ok)
}

/// A process must have one runtime, so one that is loaded already wins: MIGraphX's, or PyTorch's.
fn load() -> Result<Api, String> {
    let (rocm, anywhere) = (super::rocm_folder(), PathBuf::new);
    // From ROCm 7.14 the library lies in `core`, and not every installation links it into `lib`.
    let places = [
        (anywhere(), libc::RTLD_NOLOAD),
        (rocm.join("lib"), 0),
        (rocm.join("core/lib"), 0),
        (anywhere(), 0),
    ];
    let mut reason = format!("found neither {} nor {}", SONAMES[0], SONAMES[1]);
    for (path, flag) in places
        .iter()
        .flat_map(|(folder, flag)| SONAMES.iter().map(move |name| (folder.join(name), *flag)))
    {
        // SAFETY: a library of this name is the HIP runtime.
        match unsafe {
            Library::open(Some(&path), RTLD_NOW | RTLD_LOCAL | flag)
                .and_then(|library| Api::new(library))
        } {
            Ok(api) => return Ok(api),
            Err(cause) if path.is_absolute() && path.exists() => {
                reason = std::error::Error::source(&cause).unwrap_or(&cause).to_string();
            }
            Err(_) => {}
        }
    }
    Err(format!("{reason}; install ROCm, and set ROCM_PATH if it is not under /opt/rocm"))
}

#[allow(non_upper_case_globals)]
pub fn check(api: &Api, status: hipError_t, call: &'static str) -> Outcome {
    let cause = match status {
        hipSuccess => return Ok(()),
        hipErrorOutOfMemory => Cause::OutOfMemory,
        hipErrorInvalidContext => Cause::InvalidContext,
        hipErrorNotSupported => Cause::NotSupported,
        hipErrorECCNotCorrectable
        | hipErrorIllegalAddress
        | hipErrorLaunchTimeOut
        | hipErrorAssert
        | hipErrorLaunchFailure => Cause::Fault,
        _ => Cause::Other,
    };
    // SAFETY: every status has a static name. The error is taken, so that the next library to ask
    // for this thread's last one is not blamed for it.
    let name = unsafe {
        (api.hipGetLastError)();
        CStr::from_ptr((api.hipGetErrorName)(status))
    };
    Err(Failure { call, name: name.to_string_lossy().into_owned(), cause })
}

impl Hip {
    fn describe(&self) -> Outcome<Description> {
        let mut address = [0; 32];
        // SAFETY: zeros are valid properties, and each call gets a place of the size that it fills.
        let properties = unsafe {
            let mut properties: hipDeviceProp_tR0600 = mem::zeroed();
            call!(self, hipGetDevicePropertiesR0600(&mut properties, self.ordinal))?;
            call!(self, hipDeviceGetPCIBusId(address.as_mut_ptr(), 32, self.ordinal))?;
            properties
        };
        Ok(Description {
            api: super::Api::Hip,
            runtime: self.version,
            ordinal: self.ordinal as usize,
            pci: text(&address).to_ascii_lowercase(),
            name: text(&properties.name),
            architecture: text(&properties.gcnArchName),
            compute_units: Some(properties.multiProcessorCount.unsigned_abs()),
            memory: properties.totalGlobalMem,
            is_integrated: self.has(hipDeviceAttributeIntegrated)?,
        })
    }

    fn has(&self, which: hipDeviceAttribute_t) -> Outcome<bool> {
        let mut value = 0;
        // SAFETY: the result goes to a valid place.
        unsafe { call!(self, hipDeviceGetAttribute(&mut value, which, self.ordinal)) }?;
        Ok(value != 0)
    }

    fn attribute(&self, which: hipPointer_attribute, address: Raw) -> Outcome<u64> {
        let mut value = 0_u64;
        let place = (&raw mut value).cast();
        // SAFETY: those asked for here have at most 64 bits, the lowest first.
        unsafe { call!(self, hipPointerGetAttribute(place, which, pointer(address))) }?;
        Ok(value)
    }

    fn location(&self) -> hipMemLocation {
        hipMemLocation { r#type: hipMemLocationTypeDevice, id: self.ordinal }
    }

    fn shareable(&self) -> hipMemAllocationProp {
        hipMemAllocationProp {
            r#type: hipMemAllocationTypePinned,
            requestedHandleType: hipMemHandleTypePosixFileDescriptor,
            location: self.location(),
            win32HandleMetaData: ptr::null_mut(),
            allocFlags: AllocationFlags::default(),
        }
    }
}

unsafe extern "C" fn on_stream(_: hipStream_t, status: hipError_t, argument: *mut c_void) {
    // SAFETY: `call_after` lent the argument for this one call.
    unsafe { driver::run_callback(argument, status) }
}

// SAFETY: for every block here, results go to valid places of the right type, and the rest is the
// promise of the trait's caller.
#[allow(clippy::undocumented_unsafe_blocks)]
impl Device for Hip {
    fn enter(&self) -> Outcome<Option<Raw>> {
        let mut previous = 0;
        unsafe { call!(self, hipGetDevice(&mut previous)) }?;
        if previous == self.ordinal {
            return Ok(None);
        }
        unsafe { call!(self, hipSetDevice(self.ordinal)) }.map(|()| Some(previous as Raw))
    }

    unsafe fn leave(&self, previous: Raw) {
        unsafe { (self.api.hipSetDevice)(previous as c_int) };
    }

    fn free_memory(&self) -> Outcome<usize> {
        let (mut free, mut total) = (0, 0);
        unsafe { call!(self, hipMemGetInfo(&mut free, &mut total)) }.map(|()| free)
    }

    fn wait_for_all(&self) -> Outcome {
        unsafe { call!(self, hipDeviceSynchronize()) }
    }

    fn allocate(&self, len: usize) -> Outcome<Raw> {
        unsafe { make!(self, hipMalloc(len)) }
    }

    unsafe fn free(&self, start: Raw) -> Outcome {
        unsafe { call!(self, hipFree(pointer(start))) }
    }

    fn allocation_at(&self, address: Raw) -> Outcome<(Raw, usize)> {
        let mut len = 0;
        unsafe { make!(self, hipMemGetAddressRange(&mut len, pointer(address))) }
            .map(|start| (start, len))
    }

    fn allocation_id(&self, address: Raw) -> Outcome<u64> {
        self.attribute(HIP_POINTER_ATTRIBUTE_BUFFER_ID, address)
    }

    fn ordinal_at(&self, address: Raw) -> Outcome<usize> {
        self.attribute(HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
            .map(|ordinal| ordinal as usize)
    }

    fn allocate_pinned(&self, len: usize) -> Outcome<Raw> {
        // Only mapped memory is coherent, so that the host sees a stream's write at once.
        unsafe { make!(self, hipHostMalloc(len, hipHostMallocPortable | hipHostMallocMapped)) }
    }

    unsafe fn free_pinned(&self, start: Raw) -> Outcome {
        unsafe { call!(self, hipHostFree(pointer(start))) }
    }

    unsafe fn pin(&self, start: Raw, len: usize) -> Outcome {
        unsafe { call!(self, hipHostRegister(pointer(start), len, hipHostRegisterPortable)) }
    }

    unsafe fn unpin(&self, start: Raw) -> Outcome {
        unsafe { call!(self, hipHostUnregister(pointer(start))) }
    }

    fn export_ipc(&self, start: Raw) -> Outcome<[u8; IPC_HANDLE_BYTES]> {
        let mut handle = hipIpcMemHandle_t { reserved: [0; IPC_HANDLE_BYTES] };
        unsafe { call!(self, hipIpcGetMemHandle(&mut handle, pointer(start))) }?;
        Ok(handle.reserved.map(|byte| byte as u8))
    }

    fn open_ipc(&self, handle: &[u8; IPC_HANDLE_BYTES]) -> Outcome<Raw> {
        let handle = hipIpcMemHandle_t { reserved: handle.map(|byte| byte as _) };
        unsafe { make!(self, hipIpcOpenMemHandle(handle, hipIpcMemLazyEnablePeerAccess)) }
    }

    unsafe fn close_ipc(&self, start: Raw) -> Outcome {
        unsafe { call!(self, hipIpcCloseMemHandle(pointer(start))) }
    }

    fn granularity(&self) -> Outcome<usize> {
        // Without it, HIP's own calls say that memory has run out.
        if !self.has(hipDeviceAttributeVirtualMemoryManagementSupported)? {
            check(self.api, hipErrorNotSupported, "virtual memory management")?;
        }
        let (mut bytes, least) = (0, hipMemAllocationGranularityMinimum);
        unsafe { call!(self, hipMemGetAllocationGranularity(&mut bytes, &self.shareable(), least)) }
            .map(|()| bytes)
    }

    fn create_pages(&self, len: usize) -> Outcome<Raw> {
        unsafe { make!(self, hipMemCreate(len, &self.shareable(), 0)) }
    }

    unsafe fn export_pages(&self, pages: Raw) -> Outcome<OwnedFd> {
        let (mut file, kind) = (-1, hipMemHandleTypePosixFileDescriptor);
        unsafe {
            call!(
                self,
                hipMemExportToShareableHandle((&raw mut file).cast(), pointer(pages), kind, 0)
            )?;
            Ok(OwnedFd::from_raw_fd(file))
        }
    }

    fn import_pages(&self, file: BorrowedFd<'_>) -> Outcome<Raw> {
        let mut file = file.as_raw_fd();
        let file = if self.version < IMPORTS_BY_VALUE {
            (&raw mut file).cast()
        } else {
            pointer(file as Raw)
        };
        unsafe {
            make!(self, hipMemImportFromShareableHandle(file, hipMemHandleTypePosixFileDescriptor))
        }
    }

    unsafe fn release_pages(&self, pages: Raw) -> Outcome {
        unsafe { call!(self, hipMemRelease(pointer(pages))) }
    }

    fn reserve(&self, len: usize) -> Outcome<Raw> {
        unsafe { make!(self, hipMemAddressReserve(len, 0, ptr::null_mut(), 0)) }
    }

    unsafe fn unreserve(&self, start: Raw, len: usize) -> Outcome {
        unsafe { call!(self, hipMemAddressFree(pointer(start), len)) }
    }

    unsafe fn map(&self, start: Raw, len: usize, pages: Raw) -> Outcome {
        unsafe { call!(self, hipMemMap(pointer(start), len, 0, pointer(pages), 0)) }
    }

    unsafe fn allow_access(&self, start: Raw, len: usize) -> Outcome {
        let access =
            hipMemAccessDesc { location: self.location(), flags: hipMemAccessFlagsProtReadWrite };
        unsafe { call!(self, hipMemSetAccess(pointer(start), len, &access, 1)) }
    }

    unsafe fn unmap(&self, start: Raw, len: usize) -> Outcome {
        unsafe { call!(self, hipMemUnmap(pointer(start), len)) }
    }

    fn create_stream(&self) -> Outcome<Raw> {
        unsafe { make!(self, hipStreamCreateWithFlags(hipStreamNonBlocking)) }
    }

    unsafe fn destroy_stream(&self, stream: Raw) -> Outcome {
        unsafe { call!(self, hipStreamDestroy(pointer(stream))) }
    }

    unsafe fn order_after(&self, stream: Raw, other: Raw) -> Outcome {
        unsafe {
            let event = pointer(make!(self, hipEventCreateWithFlags(hipEventDisableTiming))?);
            call!(self, hipEventRecord(event, pointer(other)))
                .and_then(|()| call!(self, hipStreamWaitEvent(pointer(stream), event, 0)))
                .and(call!(self, hipEventDestroy(event)))
        }
    }

    unsafe fn is_idle(&self, stream: Raw) -> Outcome<bool> {
        match unsafe { (self.api.hipStreamQuery)(pointer(stream)) } {
            status if status == hipErrorNotReady => Ok(false),
            status => check(self.api, status, "hipStreamQuery").map(|()| true),
        }
    }

    unsafe fn wait_for_stream(&self, stream: Raw) -> Outcome {
        unsafe { call!(self, hipStreamSynchronize(pointer(stream))) }
    }

    unsafe fn call_after(&self, stream: Raw, callback: Callback) -> Outcome {
        driver::lend_callback(callback, |argument| unsafe {
            call!(self, hipStreamAddCallback(pointer(stream), on_stream, argument, 0))
        })
    }

    unsafe fn copy(&self, stream: Raw, runs: Runs) -> Outcome {
        let Runs { len, count, to_step, from_step, .. } = runs;
        let (to, from, stream) = (pointer(runs.to), pointer(runs.from), pointer(stream));
        let kind = hipMemcpyDefault;
        match count {
            1 => unsafe { call!(self, hipMemcpyAsync(to, from, len, kind, stream)) },
            _ => unsafe {
                call!(
                    self,
                    hipMemcpy2DAsync(to, to_step, from, from_step, len, count, kind, stream)
                )
            },
        }
    }

    unsafe fn zero(&self, stream: Raw, start: Raw, len: usize) -> Outcome {
        unsafe { call!(self, hipMemsetAsync(pointer(start), 0, len, pointer(stream))) }
    }
}
