//! AMD GPUs, through the HIP runtime.

use hip_sys::*;
use pillion_memory::device::{Outcome, Raw, hip, pointer};

use crate::Priority;
use crate::driver::{Driver, handle, list_nodes};

pub struct Hip(pub &'static Api);

/// `call!(hip, function(arguments))` calls the runtime and checks its status.
macro_rules! call {
    ($hip:expr, $function:ident($($argument:expr),*)) => {
        hip::check($hip.0, ($hip.0.$function)($($argument),*), stringify!($function))
    };
}

// SAFETY: for every block here, results go to valid places of the right type, and the rest is the
// promise of the trait's caller.
#[allow(clippy::undocumented_unsafe_blocks)]
impl Driver for Hip {
    fn sleep_in_waits(&self) -> Outcome {
        unsafe { call!(self, hipSetDeviceFlags(hipDeviceScheduleBlockingSync)) }
    }

    fn create_stream(&self, priority: Priority) -> Outcome<Raw> {
        let (mut lowest, mut highest) = (0, 0);
        unsafe { call!(self, hipDeviceGetStreamPriorityRange(&mut lowest, &mut highest)) }?;
        let priority = priority.among(lowest, highest);
        handle(|stream| unsafe {
            call!(self, hipStreamCreateWithPriority(stream, hipStreamNonBlocking, priority))
        })
    }

    unsafe fn write_word(&self, stream: Raw, word: Raw, value: u32) -> Outcome {
        unsafe { call!(self, hipStreamWriteValue32(pointer(stream), pointer(word), value, 0)) }
    }

    fn create_event(&self) -> Outcome<Raw> {
        handle(|event| unsafe {
            call!(self, hipEventCreateWithFlags(event, hipEventDisableTiming))
        })
    }

    unsafe fn destroy_event(&self, event: Raw) -> Outcome {
        unsafe { call!(self, hipEventDestroy(pointer(event))) }
    }

    unsafe fn record(&self, event: Raw, stream: Raw) -> Outcome {
        unsafe { call!(self, hipEventRecord(pointer(event), pointer(stream))) }
    }

    unsafe fn order_after(&self, stream: Raw, event: Raw) -> Outcome {
        unsafe { call!(self, hipStreamWaitEvent(pointer(stream), pointer(event), 0)) }
    }

    unsafe fn begin_capture(&self, stream: Raw) -> Outcome {
        let mode = hipStreamCaptureModeThreadLocal;
        unsafe { call!(self, hipStreamBeginCapture(pointer(stream), mode)) }
    }

    unsafe fn end_capture(&self, stream: Raw) -> Outcome<Raw> {
        handle(|graph| unsafe { call!(self, hipStreamEndCapture(pointer(stream), graph)) })
    }

    unsafe fn nodes(&self, graph: Raw) -> Outcome<Vec<Raw>> {
        list_nodes(|nodes, count| unsafe {
            call!(self, hipGraphGetNodes(pointer(graph), nodes, count))
        })
    }

    /// HIP does not tell the ends of a captured copy. MIGraphX waits for its stream before it uses
    /// the host, so such a run spoils its capture.
    unsafe fn needs_host(&self, node: Raw) -> Outcome<bool> {
        let mut kind = 0;
        unsafe { call!(self, hipGraphNodeGetType(pointer(node), &mut kind)) }?;
        Ok(kind == hipGraphNodeTypeHost)
    }

    unsafe fn instantiate(&self, graph: Raw) -> Outcome<Raw> {
        handle(|made| unsafe { call!(self, hipGraphInstantiateWithFlags(made, pointer(graph), 0)) })
    }

    unsafe fn destroy_graph(&self, graph: Raw) -> Outcome {
        unsafe { call!(self, hipGraphDestroy(pointer(graph))) }
    }

    unsafe fn launch(&self, executable: Raw, stream: Raw) -> Outcome {
        unsafe { call!(self, hipGraphLaunch(pointer(executable), pointer(stream))) }
    }

    unsafe fn destroy_executable(&self, executable: Raw) -> Outcome {
        unsafe { call!(self, hipGraphExecDestroy(pointer(executable))) }
    }
}
