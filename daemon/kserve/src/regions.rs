//! The shared-memory extensions. As in Triton, all of the gateway's callers share one set of names,
//! and a region outlives whoever registered it. A native client's regions are never among them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::RwLock;
use pillion_memory::device::{IPC_HANDLE_BYTES, Share};
use pillion_memory::{Region, Span};
use pillion_models::gpus;
use pillion_protocol::device::Address;
use pillion_protocol::limits::{NAME_BYTES, REGION_BYTES};
use pillion_protocol::shape::to_usize;
use pillion_runtime::quota::Resource;
use pillion_runtime::regions::{Refusal, RegionTable};
use pillion_tensor::memory_error;
use serde::Serialize;

use crate::client::Client;
use crate::fault::{Fault, Result, fault, invalid, refuse};
use crate::proto::{DeviceRegion, DeviceRegistration, SystemRegion};

pub struct Regions {
    table: RwLock<RegionTable<String, Description>>,
    is_enabled: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    System,
    Device,
}

#[derive(Clone, Serialize)]
#[serde(untagged)]
pub enum Description {
    System(SystemRegion),
    Device(DeviceRegion),
}

/// Part of a region.
pub struct Extent {
    pub region: String,
    pub offset: u64,
    pub size: u64,
}

impl Description {
    /// An empty name stands for all of that kind.
    fn matches(&self, kind: Kind, name: &str) -> bool {
        let (own_kind, own_name) = match self {
            Self::System(region) => (Kind::System, &region.name),
            Self::Device(region) => (Kind::Device, &region.name),
        };
        own_kind == kind && (name.is_empty() || own_name == name)
    }
}

impl Regions {
    pub fn new() -> Self {
        // Only the quotas limit it.
        Self { table: RegionTable::new(usize::MAX, usize::MAX).into(), is_enabled: false.into() }
    }

    pub fn is_enabled(&self) -> bool {
        self.is_enabled.load(Relaxed)
    }

    pub fn set_enabled(&self, is_enabled: bool) {
        self.is_enabled.store(is_enabled, Relaxed);
        self.table.write().remove_if(|_| !is_enabled);
    }

    pub fn resolve(&self, Extent { region, offset, size }: &Extent) -> Result<Span> {
        Ok(self.table.read().resolve(region, *offset, *size).ok_or_else(|| unknown(region))??)
    }

    pub fn describe(&self, kind: Kind, name: &str) -> Result<Vec<Description>> {
        let table = self.table.read();
        let found: Vec<_> = table.iter().filter(|it| it.matches(kind, name)).cloned().collect();
        if found.is_empty() && !name.is_empty() { Err(unknown(name)) } else { Ok(found) }
    }

    pub fn unregister(&self, kind: Kind, name: &str) {
        self.table.write().remove_if(|region| region.matches(kind, name));
    }

    /// How many there are, and their bytes.
    pub fn usage(&self) -> (usize, usize) {
        self.table.read().usage()
    }

    pub fn register_system(&self, client: &Client, region: SystemRegion) -> Result<()> {
        let SystemRegion { name, key, offset, byte_size } = region.clone();
        self.reserve(client, &name, byte_size, Resource::MappedBytes)?;
        // A key that names nothing is a wrong argument. `NotFound` would be about the region.
        let span = Region::map_named(&key, to_usize(offset), to_usize(byte_size));
        let span = span.map_err(|cause| invalid!("shared memory {key:?}: {cause}"));
        self.table.write().commit(name, span, Description::System(region))
    }

    /// This can block for many seconds.
    pub fn register_device(&self, client: &Client, registration: DeviceRegistration) -> Result<()> {
        let DeviceRegistration { name, raw_handle, device_id, byte_size } = registration;
        self.reserve(client, &name, byte_size, Resource::DeviceBytes)?;
        let span = import(&raw_handle, device_id, to_usize(byte_size));
        let region = DeviceRegion { name: name.clone(), device_id: device_id as u64, byte_size };
        self.table.write().commit(name, span, Description::Device(region))
    }

    fn reserve(&self, client: &Client, name: &str, size: u64, kind: Resource) -> Result<()> {
        if !self.is_enabled() {
            refuse!(
                PermissionDenied,
                "shared memory is off; start the daemon with --allow-client-shm"
            );
        }
        let outcome = match name.len() {
            1..=NAME_BYTES => {
                self.table.write().reserve(name.into(), to_usize(size), kind, &client.account)
            }
            _ => Err(Refusal::Size),
        };
        outcome.map_err(|refusal| match refusal {
            Refusal::KeyIsTaken => {
                fault!(AlreadyExists, "a region is registered as {name:?} already")
            }
            Refusal::Size | Refusal::TableIsFull => invalid!(
                "a region has a name of 1 to {NAME_BYTES} bytes, and a size of 1 to {REGION_BYTES}"
            ),
            Refusal::Quota(error) => error.into(),
        })
    }
}

fn import(handle: &[u8], device_id: i64, size: usize) -> Result<Span> {
    let Ok(handle) = handle.try_into() else {
        refuse!("an IPC handle has {IPC_HANDLE_BYTES} bytes, got {}", handle.len());
    };
    let all = gpus::of_any_api()?;
    let gpu = all.iter().map(|gpu| gpu.description()).find(|it| it.ordinal as i64 == device_id);
    let Some(gpu) = gpu else { refuse!("the daemon does not use GPU {device_id}, only {all:?}") };
    let address = Address { api: gpu.api, pci: gpu.pci.clone() };
    Ok(gpus::import(&address, &Share::Ipc(handle), 0)?.slice(0, size).map_err(memory_error)?)
}

fn unknown(name: &str) -> Fault {
    fault!(NotFound, "no shared memory region is registered as {name:?}")
}
