//! The calls that HIP and CUDA have in common.

use pillion_memory::device::{Outcome, Raw};

use crate::Priority;

/// Every call needs its GPU to be current.
///
/// # Safety
/// For each unsafe call: handles come from this GPU's earlier calls and have not been destroyed,
/// and memory stays valid for as long as a stream may use it.
#[allow(clippy::missing_safety_doc)]
pub trait Driver {
    fn sleep_in_waits(&self) -> Outcome;
    /// One that never waits for the null stream.
    fn create_stream(&self, priority: Priority) -> Outcome<Raw>;
    /// `word` is pinned host memory.
    unsafe fn write_word(&self, stream: Raw, word: Raw, value: u32) -> Outcome;

    fn create_event(&self) -> Outcome<Raw>;
    unsafe fn destroy_event(&self, event: Raw) -> Outcome;
    unsafe fn record(&self, event: Raw, stream: Raw) -> Outcome;
    unsafe fn order_after(&self, stream: Raw, event: Raw) -> Outcome;

    /// In the thread-local mode, so that other threads may allocate meanwhile.
    unsafe fn begin_capture(&self, stream: Raw) -> Outcome;
    unsafe fn end_capture(&self, stream: Raw) -> Outcome<Raw>;
    unsafe fn nodes(&self, graph: Raw) -> Outcome<Vec<Raw>>;
    /// Whether it runs on the host, or copies from or to it.
    unsafe fn needs_host(&self, node: Raw) -> Outcome<bool>;
    unsafe fn instantiate(&self, graph: Raw) -> Outcome<Raw>;
    unsafe fn destroy_graph(&self, graph: Raw) -> Outcome;
    unsafe fn launch(&self, executable: Raw, stream: Raw) -> Outcome;
    unsafe fn destroy_executable(&self, executable: Raw) -> Outcome;
}

/// `list` has the form of `cuGraphGetNodes`: it takes room for handles, or null, and their number.
pub fn list_nodes<Node>(list: impl Fn(*mut *mut Node, &mut usize) -> Outcome) -> Outcome<Vec<Raw>> {
    let mut count = 0;
    list(std::ptr::null_mut(), &mut count)?;
    let mut nodes = vec![std::ptr::null_mut(); count];
    if count > 0 {
        list(nodes.as_mut_ptr(), &mut count)?;
    }
    Ok(nodes.iter().take(count).map(|node| node.expose_provenance()).collect())
}

/// Gives the handle that a call puts in the place that it is given.
pub fn handle<T>(make: impl FnOnce(&mut *mut T) -> Outcome) -> Outcome<Raw> {
    let mut made = std::ptr::null_mut();
    make(&mut made).map(|()| made.expose_provenance())
}
