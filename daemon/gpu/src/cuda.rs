//! NVIDIA GPUs, through the CUDA driver.

use std::mem::MaybeUninit;

use cudarc::driver::sys::*;
use pillion_memory::device::{Gpu, Outcome, Raw, cuda, pointer};

use crate::Priority;
use crate::driver::{Driver, handle, list_nodes};

pub struct Cuda(pub Gpu);

/// `call!(function(arguments))` calls the driver and checks its status.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        cuda::check($function($($argument),*), stringify!($function))
    };
}

/// For one end of a copy. Its kind is a plain number, as a newer driver has more than the enum.
fn is_on_device(kind: u32, address: CUdeviceptr) -> bool {
    let (mut kind, attribute) = (kind, CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
    if kind == CUmemorytype::CU_MEMORYTYPE_UNIFIED as u32 {
        // SAFETY: this attribute is a `u32`. For memory that is not pinned, the call fails.
        unsafe { cuPointerGetAttribute((&raw mut kind).cast(), attribute, address) };
    }
    kind == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32
}

// SAFETY: for every block here, results go to valid places of the right type, and the rest is the
// promise of the trait's caller.
#[allow(clippy::undocumented_unsafe_blocks)]
impl Driver for Cuda {
    fn sleep_in_waits(&self) -> Outcome {
        let (mut device, flags) = (0, CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC as u32);
        unsafe {
            call!(cuDeviceGet(&mut device, self.0.description().ordinal as i32))?;
            call!(cuDevicePrimaryCtxSetFlags_v2(device, flags))
        }
    }

    fn create_stream(&self, priority: Priority) -> Outcome<Raw> {
        let (mut lowest, mut highest) = (0, 0);
        unsafe { call!(cuCtxGetStreamPriorityRange(&mut lowest, &mut highest)) }?;
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let priority = priority.among(lowest, highest);
        handle(|stream| unsafe { call!(cuStreamCreateWithPriority(stream, flags, priority)) })
    }

    unsafe fn write_word(&self, stream: Raw, word: Raw, value: u32) -> Outcome {
        unsafe { call!(cuStreamWriteValue32_v2(pointer(stream), word as u64, value, 0)) }
    }

    fn create_event(&self) -> Outcome<Raw> {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        handle(|event| unsafe { call!(cuEventCreate(event, flags)) })
    }

    unsafe fn destroy_event(&self, event: Raw) -> Outcome {
        unsafe { call!(cuEventDestroy_v2(pointer(event))) }
    }

    unsafe fn record(&self, event: Raw, stream: Raw) -> Outcome {
        unsafe { call!(cuEventRecord(pointer(event), pointer(stream))) }
    }

    unsafe fn order_after(&self, stream: Raw, event: Raw) -> Outcome {
        unsafe { call!(cuStreamWaitEvent(pointer(stream), pointer(event), 0)) }
    }

    unsafe fn begin_capture(&self, stream: Raw) -> Outcome {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        unsafe { call!(cuStreamBeginCapture_v2(pointer(stream), mode)) }
    }

    unsafe fn end_capture(&self, stream: Raw) -> Outcome<Raw> {
        handle(|graph| unsafe { call!(cuStreamEndCapture(pointer(stream), graph)) })
    }

    unsafe fn nodes(&self, graph: Raw) -> Outcome<Vec<Raw>> {
        list_nodes(|nodes, count| unsafe { call!(cuGraphGetNodes(pointer(graph), nodes, count)) })
    }

    unsafe fn needs_host(&self, node: Raw) -> Outcome<bool> {
        let mut kind = 0_u32;
        unsafe { call!(cuGraphNodeGetType(pointer(node), (&raw mut kind).cast())) }?;
        if kind != CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY as u32 {
            return Ok(kind == CUgraphNodeType::CU_GRAPH_NODE_TYPE_HOST as u32);
        }
        let mut copy = MaybeUninit::<CUDA_MEMCPY3D>::zeroed();
        let copy = copy.as_mut_ptr();
        unsafe {
            call!(cuGraphMemcpyNodeGetParams(pointer(node), copy))?;
            let from = is_on_device(*(&raw const (*copy).srcMemoryType).cast(), (*copy).srcDevice);
            let to = is_on_device(*(&raw const (*copy).dstMemoryType).cast(), (*copy).dstDevice);
            Ok(!(from && to))
        }
    }

    unsafe fn instantiate(&self, graph: Raw) -> Outcome<Raw> {
        handle(|made| unsafe { call!(cuGraphInstantiateWithFlags(made, pointer(graph), 0)) })
    }

    unsafe fn destroy_graph(&self, graph: Raw) -> Outcome {
        unsafe { call!(cuGraphDestroy(pointer(graph))) }
    }

    unsafe fn launch(&self, executable: Raw, stream: Raw) -> Outcome {
        unsafe { call!(cuGraphLaunch(pointer(executable), pointer(stream))) }
    }

    unsafe fn destroy_executable(&self, executable: Raw) -> Outcome {
        unsafe { call!(cuGraphExecDestroy(pointer(executable))) }
    }
}
