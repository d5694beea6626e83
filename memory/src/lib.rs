//! Memory that two processes share, and the checked views through which it is used.
//!
//! This crate is internal and changes without notice.

mod arena;
mod bump;
pub mod device;
mod mapping;
mod pages;
mod private;
mod quota_guard;
mod region;
pub mod ring;
mod runs;
mod sigbus;
mod snapshot;
mod span;
pub mod spin;
pub mod sync;

pub use arena::{Arena, Block, Growth};
pub use bump::Bump;
pub use pages::WORTH_MAPPING;
pub use quota_guard::QuotaGuard;
pub use region::Region;
pub use runs::Runs;
pub use snapshot::Snapshot;
pub use span::{Backing, Span};

/// Blocks and private memory start at a multiple of this, which GPU kernels' vector loads need.
pub const ALIGNMENT: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{size} bytes at offset {offset} do not fit in {available} bytes")]
    OutOfRange { offset: usize, size: usize, available: usize },
    #[error("a region cannot be empty")]
    Empty,
    #[error(
        "expected a memfd sealed with F_SEAL_SHRINK; create it with MFD_ALLOW_SEALING and add the seal"
    )]
    NotSealed,
    #[error("expected a memfd, or a file in /dev/shm or another tmpfs")]
    NotInMemory,
    #[error("expected a POSIX shared memory name such as \"/frames\"")]
    BadName,
    #[error("{size} more bytes would pass the limit of {limit}")]
    OverLimit { size: usize, limit: usize },
    #[error("this process has {0} regions mapped, which is the limit")]
    TooManyRegions(usize),
    #[error("cannot allocate {0} bytes")]
    OutOfMemory(usize),
    #[error("the memory is on a GPU, where the host cannot reach it")]
    OnDevice,
    #[error("no {maker} GPU can be used: {reason}")]
    NoGpu { maker: &'static str, reason: String },
    #[error("expected the allocation's whole size, which is a multiple of {unit}, got {size}")]
    NotGranular { size: usize, unit: usize },
    #[error(transparent)]
    Device(device::Failure),
    #[error("cannot {action}: {cause}")]
    Os { action: &'static str, cause: std::io::Error },
}

fn os_error(action: &'static str) -> impl Fn(rustix::io::Errno) -> Error {
    move |cause| Error::Os { action, cause: cause.into() }
}

fn check_range(offset: usize, size: usize, available: usize) -> Result<(), Error> {
    match offset.checked_add(size) {
        Some(end) if end <= available => Ok(()),
        _ => Err(Error::OutOfRange { offset, size, available }),
    }
}
