//! Capturing a stream's work as a graph, looking into it, and replaying it.

use stand_in_gpu::{Out, Rows, Status, put};

use crate::call;
use crate::memory::DEFAULT;

/// `hipMemcpy3DParms`.
#[repr(C)]
pub struct Copy3d {
    pub from: Side,
    pub to: Side,
    /// The width in bytes, the height and the depth.
    pub extent: [usize; 3],
    pub kind: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Side {
    array_and_corner: [usize; 4],
    pub pointer: usize,
    pitch_and_sizes: [usize; 3],
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamBeginCapture(stream: usize, mode: u32) -> Status {
    call(|gpu| gpu.begin_capture(stream, mode))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamEndCapture(stream: usize, graph: Out<usize>) -> Status {
    call(|gpu| {
        let ended = gpu.end_capture(stream);
        put(graph, ended.unwrap_or(0)).and(ended.map(drop))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamIsCapturing(stream: usize, capture: Out<u32>) -> Status {
    call(|gpu| put(capture, gpu.capture_status(stream)?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipGraphGetNodes(
    graph: usize,
    nodes: *mut usize,
    count: Option<&mut usize>,
) -> Status {
    // SAFETY: the caller's array has the length that it says.
    call(|gpu| unsafe { gpu.list_nodes(graph, nodes, count) })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphNodeGetType(node: usize, kind: Out<u32>) -> Status {
    call(|gpu| put(kind, gpu.node_type(node)?))
}

/// For a copy of one row, 6.2 succeeds with a struct that it never initialised. Later sources fill
/// it in; that they do so from 7.0 is a guess.
#[unsafe(no_mangle)]
pub extern "C" fn hipGraphMemcpyNodeGetParams(node: usize, copy: Out<Copy3d>) -> Status {
    call(|gpu| {
        let [to, from] = gpu.copy_of_node(node)?;
        if to.height == 1 && gpu.is_hip_before(7, 0) {
            let junk = Side { array_and_corner: [!0; 4], pointer: !0, pitch_and_sizes: [!0; 3] };
            return put(copy, Copy3d { from: junk, to: junk, extent: [!0; 3], kind: !0 });
        }
        let side = |rows: Rows| {
            let pitch = if rows.height == 1 { 0 } else { rows.pitch };
            Side { pointer: rows.start, pitch_and_sizes: [pitch, 0, 0], ..Side::default() }
        };
        let extent = [to.width, to.height, 1];
        put(copy, Copy3d { from: side(from), to: side(to), extent, kind: DEFAULT })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphInstantiateWithFlags(
    executable: Out<usize>,
    graph: usize,
    flags: u64,
) -> Status {
    call(|gpu| put(executable, gpu.instantiate(graph, flags)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphLaunch(executable: usize, stream: usize) -> Status {
    call(|gpu| gpu.launch_graph(executable, stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphDestroy(graph: usize) -> Status {
    call(|gpu| gpu.destroy_graph(graph, false))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphExecDestroy(executable: usize) -> Status {
    call(|gpu| gpu.destroy_graph(executable, true))
}
