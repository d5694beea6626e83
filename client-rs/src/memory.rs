//! How a region is shared, kept so that each new connection can be told of it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use pillion_memory::device::{Gpu, Share};
use pillion_protocol::device::Shared;
use pillion_protocol::{Body, Builder, Result, body, error, wire};

pub(crate) struct SharedMemory {
    pub memory: Memory,
    pub offset: usize,
    pub size: usize,
    /// Whether a new connection gets it at once, and not only when a request uses it.
    pub is_eager: bool,
    /// Of a file of the program's.
    pub identity: Option<FileIdentity>,
}

pub(crate) enum Memory {
    Sealed(Arc<OwnedFd>),
    File(Arc<OwnedFd>),
    Device(Gpu, Share),
    /// The daemon's own, by IPC handle. It cannot outlive its connection.
    OfDaemon,
}

/// A file's device and inode, and the flags that it is open with.
pub(crate) type FileIdentity = (u64, u64, u32);

impl SharedMemory {
    pub fn new(memory: Memory, offset: usize, size: usize) -> Self {
        Self { memory, offset, size, is_eager: true, identity: None }
    }

    /// Its descriptor, if it lies in that file.
    pub fn file_with(&self, identity: FileIdentity) -> Option<&Arc<OwnedFd>> {
        let (Memory::Sealed(file) | Memory::File(file)) = &self.memory else { return None };
        (self.identity == Some(identity)).then_some(file)
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match &self.memory {
            Memory::Sealed(file) | Memory::File(file) => Some(file.as_fd()),
            Memory::Device(_, share) => Shared::of(share).descriptor(),
            Memory::OfDaemon => None,
        }
    }

    pub fn encode(&self, builder: &mut Builder, region: u64) -> Body {
        let (memory_type, memory) = match &self.memory {
            Memory::Sealed(_) => {
                let sealed = wire::SealedMemory::create(builder, &wire::SealedMemoryArgs {});
                (wire::Memory::SealedMemory, Some(sealed.as_union_value()))
            }
            Memory::File(_) => {
                let file = wire::FileMemory::create(builder, &wire::FileMemoryArgs {});
                (wire::Memory::FileMemory, Some(file.as_union_value()))
            }
            Memory::Device(gpu, share) => {
                let (memory_type, memory) = Shared::of(share).encode(builder, *gpu);
                (memory_type, Some(memory))
            }
            Memory::OfDaemon => (wire::Memory::NONE, None),
        };
        let (offset, size) = (self.offset as u64, self.size as u64);
        body!(
            builder,
            RegisterRegion,
            RegisterRegionArgs { region, memory_type, memory, offset, size }
        )
    }
}

pub(crate) fn duplicate(file: BorrowedFd<'_>) -> Result<OwnedFd> {
    file.try_clone_to_owned().map_err(|cause| match cause.raw_os_error() {
        Some(libc::EBADF) => error!(InvalidRequest, "the descriptor is not open"),
        _ => error!(Overloaded, "cannot keep a copy of the descriptor: {cause}"),
    })
}

pub(crate) fn identify(file: BorrowedFd<'_>) -> Option<FileIdentity> {
    let (status, flags) = (rustix::fs::fstat(file).ok()?, rustix::fs::fcntl_getfl(file).ok()?);
    Some((status.st_dev, status.st_ino, flags.bits()))
}
