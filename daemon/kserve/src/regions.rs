//! The shared-memory extensions. As in Triton, all of the gateway's callers share one set of names,
//! and a region outlives whoever registered it. A native client's regions are never among them.

use std::collections::BTreeMap;

use parking_lot::RwLock;
use pillion_memory::device::{IPC_HANDLE_BYTES, Share};
use pillion_memory::{Region, Span};
use pillion_models::gpus;
use pillion_protocol::device::Address;
use pillion_protocol::limits;
use pillion_protocol::shape::to_usize;
use pillion_repository::proto::{DeviceRegion, DeviceRegistration, SystemRegion};
use pillion_runtime::quota::Resource;
use pillion_tensor::memory_error;

use super::fault::{Fault, Result, fault};
use super::visitor::Visitor;

#[derive(Default)]
pub struct Regions(RwLock<BTreeMap<String, (Description, Span)>>);

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    System,
    Device,
}

#[derive(Clone)]
pub enum Description {
    System(SystemRegion),
    Device(DeviceRegion),
}

/// Part of a region.
pub struct Extent {
    region: String,
    offset: u64,
    size: u64,
}

impl Extent {
    /// From a tensor's parameters.
    pub fn of(
        region: Option<String>,
        offset: Option<u64>,
        size: Option<u64>,
    ) -> Result<Option<Self>> {
        match (region, size) {
            (Some(region), Some(size)) => {
                Ok(Some(Self { region, offset: offset.unwrap_or(0), size }))
            }
            (None, None) if offset.is_none() => Ok(None),
            _ => Err(fault!(
                InvalidArgument,
                "expected both of `shared_memory_region` and `shared_memory_byte_size`"
            )),
        }
    }
}

impl Description {
    fn kind(&self) -> Kind {
        if matches!(self, Self::System(_)) { Kind::System } else { Kind::Device }
    }
}

impl Regions {
    pub fn resolve(&self, Extent { region, offset, size }: &Extent) -> Result<Span> {
        let regions = self.0.read();
        let (_, span) = regions.get(region).ok_or_else(|| unknown(region))?;
        span.slice(to_usize(*offset), to_usize(*size))
            .map_err(|cause| fault!(InvalidArgument, "region {region:?}: {cause}"))
    }

    /// An empty name stands for all of that kind.
    pub fn describe(&self, kind: Kind, name: &str) -> Result<Vec<Description>> {
        let regions = self.0.read();
        let found = regions
            .iter()
            .filter(|(own, (it, _))| it.kind() == kind && (name.is_empty() || *own == name));
        let found: Vec<_> = found.map(|(_, (it, _))| it.clone()).collect();
        if found.is_empty() && !name.is_empty() { Err(unknown(name)) } else { Ok(found) }
    }

    /// Likewise. A request in flight keeps its regions mapped.
    pub fn unregister(&self, kind: Kind, name: &str) {
        self.0
            .write()
            .retain(|own, (it, _)| it.kind() != kind || !(name.is_empty() || own == name));
    }

    pub fn clear(&self) {
        self.0.write().clear();
    }

    /// How many there are, and their bytes.
    pub fn usage(&self) -> (usize, usize) {
        let regions = self.0.read();
        (regions.len(), regions.values().map(|(_, span)| span.len()).sum())
    }
}

fn unknown(name: &str) -> Fault {
    fault!(NotFound, "no shared memory region is registered as {name:?}")
}

impl Visitor {
    pub fn register_system(&self, region: SystemRegion) -> Result<()> {
        let SystemRegion { name, key, offset, byte_size } = region.clone();
        self.register(name, Description::System(region), Resource::MappedBytes, byte_size, |size| {
            // A key that names nothing is a wrong argument. `NotFound` would be about the region.
            Region::map_named(&key, to_usize(offset), size)
                .map_err(|cause| fault!(InvalidArgument, "shared memory {key:?}: {cause}"))
        })
    }

    /// This can block for many seconds.
    pub fn register_device(&self, registration: DeviceRegistration) -> Result<()> {
        let DeviceRegistration { name, raw_handle, device_id, byte_size } = registration;
        let region =
            DeviceRegion { name: name.clone(), device_id: device_id.cast_unsigned(), byte_size };
        self.register(name, Description::Device(region), Resource::DeviceBytes, byte_size, |size| {
            let handle = raw_handle[..].try_into().map_err(|_| {
                fault!(
                    InvalidArgument,
                    "an IPC handle has {IPC_HANDLE_BYTES} bytes, got {}",
                    raw_handle.len()
                )
            })?;
            let all = gpus::of_any_api()?;
            let gpu =
                all.iter().map(|gpu| gpu.description()).find(|it| it.ordinal as i64 == device_id);
            let gpu = gpu.ok_or_else(|| {
                fault!(InvalidArgument, "the daemon does not use GPU {device_id}, only {all:?}")
            })?;
            let whole = gpus::import(
                &Address { api: gpu.api, pci: gpu.pci.clone() },
                &Share::Ipc(handle),
                0,
            )?;
            Ok(whole.slice(0, size).map_err(memory_error)?)
        })
    }

    fn register(
        &self,
        name: String,
        description: Description,
        bytes: Resource,
        size: u64,
        map: impl FnOnce(usize) -> Result<Span>,
    ) -> Result<()> {
        if !self.gateway.policy().config.gateway.allow_client_shm {
            return Err(fault!(
                PermissionDenied,
                "shared memory is off; start the daemon with --allow-client-shm"
            ));
        }
        let (size, longest, largest) = (to_usize(size), limits::NAME_BYTES, limits::REGION_BYTES);
        if !(1..=longest).contains(&name.len()) || !(1..=largest).contains(&size) {
            return Err(fault!(
                InvalidArgument,
                "a region has a name of 1 to {longest} bytes, and a size of 1 to {largest}"
            ));
        }
        let holding = self.account.hold(&[(Resource::Regions, 1), (bytes, size)])?;
        let span = map(size)?.guarded_by(holding);
        let mut regions = self.gateway.regions.0.write();
        if regions.contains_key(&name) {
            return Err(fault!(AlreadyExists, "a region is registered as {name:?} already"));
        }
        regions.insert(name, (description, span));
        Ok(())
    }
}
