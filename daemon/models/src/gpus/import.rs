//! Device memory that a client shares with the daemon, and why that can fail.

use pillion_memory::device::{self, Api, Cause, Gpu, Share};
use pillion_memory::{Error as MemoryError, Span};
use pillion_protocol::device::Address;
use pillion_protocol::{Error, Result, error, fail};
use pillion_tensor::memory_error;

use super::owned::find;

/// Memory that waits to be released still counts against the device.
const PENDING_RELEASES: usize = 16_384;

const BY_DESCRIPTOR: &str = "or let the daemon allocate the memory, which needs nothing shared";

/// The whole allocation. `pid` is its exporter's, or 0. This can block for many seconds.
pub fn import(address: &Address, share: &Share, pid: u32) -> Result<Span> {
    let gpu = find_with_room(address)?;
    gpu.import(share).map_err(|cause| match (&cause, share) {
        (MemoryError::Device(failure), _) if failure.cause == Cause::OutOfMemory => memory_error(cause),
        (MemoryError::Device(failure), Share::Ipc(_)) => explain_ipc(gpu, failure, pid),
        (MemoryError::Device(failure), Share::Descriptor { .. }) => error!(
            InvalidRequest,
            "cannot import the descriptor on {gpu}: {failure}; it must be exported from memory that \
             hipMemCreate made on that GPU for POSIX descriptors, and come with the size given there"
        ),
        _ => memory_error(cause),
    })
}

pub fn allocate(address: &Address, size: usize) -> Result<(Gpu, Span, Share)> {
    let gpu = find_with_room(address)?;
    let (span, share) = gpu.allocate_shared(size).map_err(memory_error)?;
    Ok((gpu, span, share))
}

fn find_with_room(address: &Address) -> Result<Gpu> {
    if device::pending_releases() >= PENDING_RELEASES {
        fail!(
            Overloaded,
            "{PENDING_RELEASES} regions are waiting to be released, which is the limit"
        );
    }
    find(address)
}

fn explain_ipc(gpu: Gpu, failure: &device::Failure, pid: u32) -> Error {
    let network = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).ok();
    let is_apart =
        pid == 0 || network(&pid.to_string()).is_some_and(|theirs| Some(theirs) != network("self"));
    let cure = match gpu.description().api {
        Api::Hip if failure.cause == Cause::InvalidContext => {
            "the exporter has the daemon's process id, as the first processes of two containers do; \
             share one PID namespace between them"
                .into()
        }
        Api::Hip => {
            let mode = std::env::var("HSA_ENABLE_IPC_MODE_LEGACY").unwrap_or_else(|_| "unset".into());
            let apart = if is_apart { ", and the two must share a network namespace unless it is 1" } else { "" };
            format!(
                "the memory must still exist, HSA_ENABLE_IPC_MODE_LEGACY must be the same in the \
                 client as in the daemon ({mode}){apart}; see to that"
            )
        }
        Api::Cuda => "the memory must still exist, and the two must share their IPC and PID namespaces; see to that".into(),
    };
    error!(
        InvalidRequest,
        "cannot open the IPC handle on {gpu}: {failure}: {cure}, {BY_DESCRIPTOR}"
    )
}
