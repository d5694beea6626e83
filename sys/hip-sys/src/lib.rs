//! Thin bindings to the HIP runtime of ROCm 6.2 to 10.1, under its own names. The library is
//! opened at run time, so building needs no ROCm.
//! It may touch nothing else, and checks no status.
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};

use libloading::os::unix::Library;

/// That of ROCm 7.0 to 10.1, that of ROCm 6, and then those that later releases may have.
pub const SONAMES: [&str; 5] = [
    "libamdhip64.so.7",
    "libamdhip64.so.6",
    "libamdhip64.so.8",
    "libamdhip64.so.9",
    "libamdhip64.so.10",
];

pub type hipError_t = c_uint;
pub const hipSuccess: hipError_t = 0;
pub const hipErrorOutOfMemory: hipError_t = 2;
pub const hipErrorInvalidContext: hipError_t = 201;
pub const hipErrorECCNotCorrectable: hipError_t = 214;
pub const hipErrorNotReady: hipError_t = 600;
pub const hipErrorIllegalAddress: hipError_t = 700;
pub const hipErrorLaunchTimeOut: hipError_t = 702;
pub const hipErrorAssert: hipError_t = 710;
pub const hipErrorLaunchFailure: hipError_t = 719;
pub const hipErrorNotSupported: hipError_t = 801;

pub type hipDeviceAttribute_t = c_uint;
pub const hipDeviceAttributeIntegrated: hipDeviceAttribute_t = 16;
pub const hipDeviceAttributeVirtualMemoryManagementSupported: hipDeviceAttribute_t = 89;
pub type hipMemcpyKind = c_uint;
pub const hipMemcpyDefault: hipMemcpyKind = 4;
pub type hipMemAllocationType = c_uint;
pub const hipMemAllocationTypePinned: hipMemAllocationType = 1;
pub type hipMemAllocationHandleType = c_uint;
pub const hipMemHandleTypePosixFileDescriptor: hipMemAllocationHandleType = 1;
pub type hipMemLocationType = c_uint;
pub const hipMemLocationTypeDevice: hipMemLocationType = 1;
pub type hipPointer_attribute = c_uint;
pub const HIP_POINTER_ATTRIBUTE_BUFFER_ID: hipPointer_attribute = 7;
pub const HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL: hipPointer_attribute = 9;
pub type hipMemAccessFlags = c_uint;
pub const hipMemAccessFlagsProtReadWrite: hipMemAccessFlags = 3;
pub type hipMemAllocationGranularity_flags = c_uint;
pub const hipMemAllocationGranularityMinimum: hipMemAllocationGranularity_flags = 0;
pub type hipStreamCaptureMode = c_uint;
pub const hipStreamCaptureModeThreadLocal: hipStreamCaptureMode = 1;
pub type hipGraphNodeType = c_uint;
pub const hipGraphNodeTypeHost: hipGraphNodeType = 3;

pub const hipDeviceScheduleBlockingSync: c_uint = 4;
pub const hipEventDisableTiming: c_uint = 2;
pub const hipHostMallocMapped: c_uint = 2;
pub const hipHostMallocPortable: c_uint = 1;
pub const hipHostRegisterPortable: c_uint = 1;
pub const hipIpcMemLazyEnablePeerAccess: c_uint = 1;
pub const hipStreamNonBlocking: c_uint = 1;

macro_rules! opaque {
    ($($name:ident)*) => {$(
        #[repr(C)]
        pub struct $name {
            _private: [u8; 0],
        }
    )*};
}

opaque! { hipGraphExec hipGraphNode ihipEvent_t ihipGraph ihipMemGenericAllocationHandle ihipStream_t }

pub type hipEvent_t = *mut ihipEvent_t;
pub type hipGraph_t = *mut ihipGraph;
pub type hipGraphExec_t = *mut hipGraphExec;
pub type hipGraphNode_t = *mut hipGraphNode;
pub type hipMemGenericAllocationHandle_t = *mut ihipMemGenericAllocationHandle;
pub type hipStream_t = *mut ihipStream_t;
pub type hipStreamCallback_t = unsafe extern "C" fn(hipStream_t, hipError_t, *mut c_void);

/// Fields whose names start with an underscore stand for those that we do not read.
#[repr(C)]
pub struct hipDeviceProp_tR0600 {
    pub name: [c_char; 256],
    pub _identity: [u8; 32],
    pub totalGlobalMem: usize,
    pub _sizes: [u8; 92],
    pub multiProcessorCount: c_int,
    pub _limits: [u8; 768],
    pub gcnArchName: [c_char; 256],
    pub _features: [u8; 56],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct hipIpcMemHandle_t {
    pub reserved: [c_char; 64],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct hipMemLocation {
    pub r#type: hipMemLocationType,
    pub id: c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct AllocationFlags {
    pub compressionType: c_uchar,
    pub gpuDirectRDMACapable: c_uchar,
    pub usage: c_ushort,
}

#[repr(C)]
pub struct hipMemAllocationProp {
    pub r#type: hipMemAllocationType,
    pub requestedHandleType: hipMemAllocationHandleType,
    pub location: hipMemLocation,
    pub win32HandleMetaData: *mut c_void,
    pub allocFlags: AllocationFlags,
}

#[repr(C)]
pub struct hipMemAccessDesc {
    pub location: hipMemLocation,
    pub flags: hipMemAccessFlags,
}

macro_rules! api {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            /// Keeps the library open for the rest of the process's life.
            ///
            /// # Safety
            /// `library` must be the HIP runtime.
            pub unsafe fn new(library: Library) -> Result<Self, libloading::Error> {
                let api = Self {
                    // SAFETY: each signature is that of hip_runtime_api.h.
                    $($name: unsafe {
                        let function = Self::find(&library, stringify!($name))?;
                        std::mem::transmute::<unsafe extern "C" fn(), unsafe extern "C" fn($($argument),*) -> $result>(function)
                    },)*
                };
                std::mem::forget(library);
                Ok(api)
            }

            /// One copy for all signatures keeps libpillion small.
            #[inline(never)]
            fn find(library: &Library, name: &str) -> Result<unsafe extern "C" fn(), libloading::Error> {
                // SAFETY: it is only an address until it has been given its signature.
                Ok(*unsafe { library.get(name) }?)
            }
        }
    };
}

api! {
    hipDeviceGetAttribute(*mut c_int, hipDeviceAttribute_t, c_int) -> hipError_t;
    hipDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> hipError_t;
    hipDeviceGetStreamPriorityRange(*mut c_int, *mut c_int) -> hipError_t;
    hipDeviceSynchronize() -> hipError_t;
    hipEventCreateWithFlags(*mut hipEvent_t, c_uint) -> hipError_t;
    hipEventDestroy(hipEvent_t) -> hipError_t;
    hipEventRecord(hipEvent_t, hipStream_t) -> hipError_t;
    hipFree(*mut c_void) -> hipError_t;
    hipGetDevice(*mut c_int) -> hipError_t;
    hipGetDeviceCount(*mut c_int) -> hipError_t;
    // The plain name resolves too, but fills the struct of HIP 5.
    hipGetDevicePropertiesR0600(*mut hipDeviceProp_tR0600, c_int) -> hipError_t;
    hipGetErrorName(hipError_t) -> *const c_char;
    hipGetLastError() -> hipError_t;
    hipGraphDestroy(hipGraph_t) -> hipError_t;
    hipGraphExecDestroy(hipGraphExec_t) -> hipError_t;
    hipGraphGetNodes(hipGraph_t, *mut hipGraphNode_t, *mut usize) -> hipError_t;
    hipGraphInstantiateWithFlags(*mut hipGraphExec_t, hipGraph_t, c_ulonglong) -> hipError_t;
    hipGraphLaunch(hipGraphExec_t, hipStream_t) -> hipError_t;
    hipGraphNodeGetType(hipGraphNode_t, *mut hipGraphNodeType) -> hipError_t;
    hipHostFree(*mut c_void) -> hipError_t;
    hipHostMalloc(*mut *mut c_void, usize, c_uint) -> hipError_t;
    hipHostRegister(*mut c_void, usize, c_uint) -> hipError_t;
    hipHostUnregister(*mut c_void) -> hipError_t;
    hipIpcCloseMemHandle(*mut c_void) -> hipError_t;
    hipIpcGetMemHandle(*mut hipIpcMemHandle_t, *mut c_void) -> hipError_t;
    hipIpcOpenMemHandle(*mut *mut c_void, hipIpcMemHandle_t, c_uint) -> hipError_t;
    hipMalloc(*mut *mut c_void, usize) -> hipError_t;
    hipMemAddressFree(*mut c_void, usize) -> hipError_t;
    hipMemAddressReserve(*mut *mut c_void, usize, usize, *mut c_void, c_ulonglong) -> hipError_t;
    hipMemCreate(*mut hipMemGenericAllocationHandle_t, usize, *const hipMemAllocationProp, c_ulonglong) -> hipError_t;
    hipMemExportToShareableHandle(*mut c_void, hipMemGenericAllocationHandle_t, hipMemAllocationHandleType, c_ulonglong) -> hipError_t;
    hipMemGetAddressRange(*mut *mut c_void, *mut usize, *mut c_void) -> hipError_t;
    hipMemGetAllocationGranularity(*mut usize, *const hipMemAllocationProp, hipMemAllocationGranularity_flags) -> hipError_t;
    hipMemGetInfo(*mut usize, *mut usize) -> hipError_t;
    hipMemImportFromShareableHandle(*mut hipMemGenericAllocationHandle_t, *mut c_void, hipMemAllocationHandleType) -> hipError_t;
    hipMemMap(*mut c_void, usize, usize, hipMemGenericAllocationHandle_t, c_ulonglong) -> hipError_t;
    hipMemRelease(hipMemGenericAllocationHandle_t) -> hipError_t;
    hipMemSetAccess(*mut c_void, usize, *const hipMemAccessDesc, usize) -> hipError_t;
    hipMemUnmap(*mut c_void, usize) -> hipError_t;
    hipMemcpy2DAsync(*mut c_void, usize, *const c_void, usize, usize, usize, hipMemcpyKind, hipStream_t) -> hipError_t;
    hipMemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t) -> hipError_t;
    hipMemsetAsync(*mut c_void, c_int, usize, hipStream_t) -> hipError_t;
    hipPointerGetAttribute(*mut c_void, hipPointer_attribute, *mut c_void) -> hipError_t;
    hipRuntimeGetVersion(*mut c_int) -> hipError_t;
    hipSetDevice(c_int) -> hipError_t;
    hipSetDeviceFlags(c_uint) -> hipError_t;
    hipStreamAddCallback(hipStream_t, hipStreamCallback_t, *mut c_void, c_uint) -> hipError_t;
    hipStreamBeginCapture(hipStream_t, hipStreamCaptureMode) -> hipError_t;
    hipStreamCreateWithFlags(*mut hipStream_t, c_uint) -> hipError_t;
    hipStreamCreateWithPriority(*mut hipStream_t, c_uint, c_int) -> hipError_t;
    hipStreamDestroy(hipStream_t) -> hipError_t;
    hipStreamEndCapture(hipStream_t, *mut hipGraph_t) -> hipError_t;
    hipStreamQuery(hipStream_t) -> hipError_t;
    hipStreamSynchronize(hipStream_t) -> hipError_t;
    hipStreamWaitEvent(hipStream_t, hipEvent_t, c_uint) -> hipError_t;
    hipStreamWriteValue32(hipStream_t, *mut c_void, u32, c_uint) -> hipError_t;
}
