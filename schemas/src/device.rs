//! GPUs and their memory, as messages name them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use flatbuffers::{UnionWIPOffset, WIPOffset};
use pillion_memory::device::{Api, Gpu, IPC_HANDLE_BYTES, Share, parse_pci};

use crate::{Builder, Result, error, fail, shape, wire};

/// A GPU that this process may or may not see.
#[derive(Clone, Debug)]
pub struct Address {
    pub api: Api,
    pub pci: String,
}

/// A [`Share`], borrowed.
#[derive(Clone, Copy)]
pub enum Shared<'a> {
    Ipc(&'a [u8; IPC_HANDLE_BYTES]),
    Descriptor(BorrowedFd<'a>, usize),
}

impl wire::Device<'_> {
    pub fn encode(builder: &mut Builder, gpu: Gpu) -> WIPOffset<wire::Device<'static>> {
        let api = match gpu.description().api {
            Api::Hip => wire::DeviceApi::Hip,
            Api::Cuda => wire::DeviceApi::Cuda,
        };
        let pci_address = Some(builder.create_string(&gpu.description().pci));
        wire::Device::create(builder, &wire::DeviceArgs { api, pci_address })
    }

    pub fn decode(&self) -> Result<Address> {
        let api = match self.api() {
            wire::DeviceApi::Hip => Api::Hip,
            wire::DeviceApi::Cuda => Api::Cuda,
            other => fail!(InvalidRequest, "expected a HIP or CUDA device, got kind {}", other.0),
        };
        let text = self.pci_address();
        let pci = parse_pci(text).ok_or_else(|| {
            error!(InvalidRequest, "expected a PCI address such as 0000:03:00.0, got {text:?}")
        })?;
        Ok(Address { api, pci })
    }
}

impl<'a> Shared<'a> {
    pub fn of(share: &'a Share) -> Self {
        match share {
            Share::Ipc(handle) => Self::Ipc(handle),
            Share::Descriptor { file, size } => Self::Descriptor(file.as_fd(), *size),
        }
    }

    pub fn descriptor(self) -> Option<BorrowedFd<'a>> {
        match self {
            Self::Ipc(_) => None,
            Self::Descriptor(file, _) => Some(file),
        }
    }

    pub fn encode(
        self,
        builder: &mut Builder,
        gpu: Gpu,
    ) -> (wire::Memory, WIPOffset<UnionWIPOffset>) {
        let device = Some(wire::Device::encode(builder, gpu));
        match self {
            Self::Ipc(handle) => {
                let args =
                    wire::IpcMemoryArgs { device, handle: Some(builder.create_vector(handle)) };
                (wire::Memory::IpcMemory, wire::IpcMemory::create(builder, &args).as_union_value())
            }
            Self::Descriptor(_, size) => {
                let args = wire::VirtualMemoryArgs { device, size: size as u64 };
                (
                    wire::Memory::VirtualMemory,
                    wire::VirtualMemory::create(builder, &args).as_union_value(),
                )
            }
        }
    }
}

/// From whichever of the two a `Memory` union holds.
pub fn decode_share(
    ipc: Option<wire::IpcMemory<'_>>,
    virtual_memory: Option<wire::VirtualMemory<'_>>,
    descriptor: Option<OwnedFd>,
) -> Result<(Address, Share)> {
    match (ipc, virtual_memory, descriptor) {
        (Some(ipc), ..) => {
            let bytes = ipc.handle().bytes();
            let Ok(handle) = bytes.try_into() else {
                fail!(
                    InvalidRequest,
                    "an IPC handle has {IPC_HANDLE_BYTES} bytes, got {}",
                    bytes.len()
                );
            };
            Ok((ipc.device().decode()?, Share::Ipc(handle)))
        }
        (_, Some(memory), Some(file)) => Ok((
            memory.device().decode()?,
            Share::Descriptor { file, size: shape::to_usize(memory.size()) },
        )),
        _ => {
            fail!(InvalidRequest, "expected sealed, named, IPC or virtual memory, got another kind")
        }
    }
}
