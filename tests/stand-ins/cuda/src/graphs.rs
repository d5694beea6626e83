//! Capturing a stream's work as a graph, looking into it, and replaying it.

use stand_in_gpu::{Out, Rows, Status, put};

use crate::call_in_context;
use crate::memory::UNIFIED;

/// `CUDA_MEMCPY3D`.
#[repr(C)]
pub struct Copy3d {
    pub from: Side3d,
    pub to: Side3d,
    /// The width in bytes, the height and the depth.
    pub extent: [usize; 3],
}

#[repr(C)]
#[derive(Default)]
pub struct Side3d {
    corner_and_level: [usize; 4],
    pub kind: u32,
    on_host: usize,
    pub on_device: usize,
    array_and_reserved: [usize; 2],
    pitch: usize,
    height: usize,
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamBeginCapture_v2(stream: usize, mode: u32) -> Status {
    call_in_context(|gpu| gpu.begin_capture(stream, mode))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamEndCapture(stream: usize, graph: Out<usize>) -> Status {
    call_in_context(|gpu| {
        let ended = gpu.end_capture(stream);
        put(graph, ended.unwrap_or(0)).and(ended.map(drop))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamIsCapturing(stream: usize, capture: Out<u32>) -> Status {
    call_in_context(|gpu| put(capture, gpu.capture_status(stream)?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGraphGetNodes(
    graph: usize,
    nodes: *mut usize,
    count: Option<&mut usize>,
) -> Status {
    // SAFETY: the caller's array has the length that it says.
    call_in_context(|gpu| unsafe { gpu.list_nodes(graph, nodes, count) })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphNodeGetType(node: usize, kind: Out<u32>) -> Status {
    call_in_context(|gpu| put(kind, gpu.node_type(node)?))
}

/// The docs promise no type of memory, so each side has the one that tells least.
#[unsafe(no_mangle)]
pub extern "C" fn cuGraphMemcpyNodeGetParams(node: usize, copy: Out<Copy3d>) -> Status {
    call_in_context(|gpu| {
        let [to, from] = gpu.copy_of_node(node)?;
        let side = |Rows { start, pitch, height, .. }| Side3d {
            kind: UNIFIED,
            on_device: start,
            pitch,
            height,
            ..Side3d::default()
        };
        put(copy, Copy3d { from: side(from), to: side(to), extent: [to.width, to.height, 1] })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphInstantiateWithFlags(
    executable: Out<usize>,
    graph: usize,
    flags: u64,
) -> Status {
    call_in_context(|gpu| put(executable, gpu.instantiate(graph, flags)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphLaunch(executable: usize, stream: usize) -> Status {
    call_in_context(|gpu| gpu.launch_graph(executable, stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphDestroy(graph: usize) -> Status {
    call_in_context(|gpu| gpu.destroy_graph(graph, false))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphExecDestroy(executable: usize) -> Status {
    call_in_context(|gpu| gpu.destroy_graph(executable, true))
}
