//! The calls that HIP and CUDA have in common.

use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};

use super::{Description, Runs};

pub const IPC_HANDLE_BYTES: usize = 64;

/// An address, or one of the driver's own handles.
pub type Raw = usize;
pub type Outcome<T = ()> = Result<T, Failure>;
pub(super) type Callback = Box<dyn FnOnce(Outcome) + Send>;

pub(super) type Opened = (Description, Box<dyn Device>);

/// A driver call that failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{call} failed with {name}")]
pub struct Failure {
    pub call: &'static str,
    pub name: String,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    OutOfMemory,
    /// From opening an IPC handle: its exporter has our process id.
    InvalidContext,
    NotSupported,
    /// Every later call of this process fails too.
    Fault,
    Other,
}

/// One GPU, through its maker's driver. Every call but `enter` needs it to be current.
///
/// # Safety
/// For each unsafe call: handles and addresses come from this device's earlier calls and have not
/// been released, and memory stays valid for as long as a stream may use it.
#[allow(clippy::missing_safety_doc)]
pub(super) trait Device: Send + Sync {
    /// Makes it the calling thread's device, and gives what `leave` needs to undo that.
    fn enter(&self) -> Outcome<Option<Raw>>;
    unsafe fn leave(&self, previous: Raw);
    fn free_memory(&self) -> Outcome<usize>;
    fn wait_for_all(&self) -> Outcome;

    fn allocate(&self, len: usize) -> Outcome<Raw>;
    unsafe fn free(&self, start: Raw) -> Outcome;
    /// The start and length of the allocation that holds `address`.
    fn allocation_at(&self, address: Raw) -> Outcome<(Raw, usize)>;
    /// No other allocation of this process ever has the same.
    fn allocation_id(&self, address: Raw) -> Outcome<u64>;
    /// Of whichever device holds `address`. No device needs to be current.
    fn ordinal_at(&self, address: Raw) -> Outcome<usize>;

    // Pinned memory serves all of the process's devices.
    fn allocate_pinned(&self, len: usize) -> Outcome<Raw>;
    unsafe fn free_pinned(&self, start: Raw) -> Outcome;
    unsafe fn pin(&self, start: Raw, len: usize) -> Outcome;
    unsafe fn unpin(&self, start: Raw) -> Outcome;

    fn export_ipc(&self, start: Raw) -> Outcome<[u8; IPC_HANDLE_BYTES]>;
    /// Gives the start of the whole allocation.
    fn open_ipc(&self, handle: &[u8; IPC_HANDLE_BYTES]) -> Outcome<Raw>;
    unsafe fn close_ipc(&self, start: Raw) -> Outcome;

    // Virtual memory: a handle stands for pages, which are mapped at a reserved address.
    fn granularity(&self) -> Outcome<usize>;
    fn create_pages(&self, len: usize) -> Outcome<Raw>;
    unsafe fn export_pages(&self, pages: Raw) -> Outcome<OwnedFd>;
    fn import_pages(&self, file: BorrowedFd<'_>) -> Outcome<Raw>;
    unsafe fn release_pages(&self, pages: Raw) -> Outcome;
    fn reserve(&self, len: usize) -> Outcome<Raw>;
    unsafe fn unreserve(&self, start: Raw, len: usize) -> Outcome;
    unsafe fn map(&self, start: Raw, len: usize, pages: Raw) -> Outcome;
    unsafe fn allow_access(&self, start: Raw, len: usize) -> Outcome;
    unsafe fn unmap(&self, start: Raw, len: usize) -> Outcome;

    /// One that never waits for the null stream.
    fn create_stream(&self) -> Outcome<Raw>;
    unsafe fn destroy_stream(&self, stream: Raw) -> Outcome;
    /// Makes later work in `stream` wait for the work that is now in `other`.
    unsafe fn order_after(&self, stream: Raw, other: Raw) -> Outcome;
    unsafe fn is_idle(&self, stream: Raw) -> Outcome<bool>;
    unsafe fn wait_for_stream(&self, stream: Raw) -> Outcome;
    /// `callback` runs on a thread of the driver's, where it must make no driver call.
    unsafe fn call_after(&self, stream: Raw, callback: Callback) -> Outcome;
    /// The offsets in `runs` are addresses here.
    unsafe fn copy(&self, stream: Raw, runs: Runs) -> Outcome;
    unsafe fn zero(&self, stream: Raw, start: Raw, len: usize) -> Outcome;
}

pub fn pointer<T>(raw: Raw) -> *mut T {
    std::ptr::with_exposed_provenance_mut(raw)
}

/// A C string in a fixed buffer.
pub(super) fn text(buffer: &[std::ffi::c_char]) -> String {
    let bytes: Vec<u8> =
        buffer.iter().map(|&byte| byte as u8).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Gives `add` the argument for [`run_callback`], which stays ours if it fails.
pub(super) fn lend_callback(
    callback: Callback,
    add: impl FnOnce(*mut c_void) -> Outcome,
) -> Outcome {
    let argument = Box::into_raw(Box::new(callback));
    // SAFETY: the driver refused it, so it will never run.
    add(argument.cast()).inspect_err(|_| drop(unsafe { Box::from_raw(argument) }))
}

/// # Safety
/// `argument` must come from [`lend_callback`], and be used once.
pub(super) unsafe fn run_callback(argument: *mut c_void, status: u32) {
    // Asking for the error's name would be a driver call.
    let failure =
        || Failure { call: "the stream", name: format!("error {status}"), cause: Cause::Other };
    // SAFETY: the caller's promise.
    let callback = unsafe { Box::from_raw(argument.cast::<Callback>()) };
    callback(if status == 0 { Ok(()) } else { Err(failure()) });
}
