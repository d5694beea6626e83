//! The regions that one connection has registered.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use pillion_access::{Credentials, Mode, open_as};
use pillion_memory::{Region, Span};
use pillion_protocol::shape::to_usize;
use pillion_protocol::{Error, FIRST_GRANTED_REGION, Result, error, fail, limits, wire};
use pillion_runtime::quota::Resource;
use pillion_runtime::regions::{self, Refusal, RegionTable};
use pillion_tensor::{about, memory_error};

use super::peer::Peer;

pub struct Regions {
    table: RegionTable<u64>,
    /// A client that does not wait for a registration learns of its failure on first use.
    last_refusal: Option<(u64, Error)>,
}

impl Default for Regions {
    fn default() -> Self {
        Self { table: RegionTable::new(limits::REGIONS, limits::MAPPED_BYTES), last_refusal: None }
    }
}

impl Regions {
    /// Of host memory.
    pub fn register(
        &mut self,
        request: wire::RegisterRegion<'_>,
        descriptor: Option<OwnedFd>,
        peer: &Peer,
    ) -> Result<()> {
        self.reserve(request.region(), to_usize(request.size()), Resource::MappedBytes, peer)?;
        self.commit(request.region(), map(request, descriptor, peer), peer)
    }

    /// Its bytes count as `kind`. After success, [`Regions::commit`] must follow.
    pub fn reserve(&mut self, id: u64, size: usize, kind: Resource, peer: &Peer) -> Result<()> {
        let outcome = match id {
            FIRST_GRANTED_REGION.. => Err(Refusal::KeyIsTaken),
            _ => self.table.reserve(id, size, kind, &peer.account()),
        };
        let outcome = outcome.map_err(|refusal| explain(refusal, id, size));
        outcome.inspect_err(|error| self.last_refusal = Some((id, error.clone())))
    }

    pub fn commit(&mut self, id: u64, span: Result<Span>, peer: &Peer) -> Result<()> {
        let outcome = self.table.commit(id, span, ());
        self.publish(peer);
        outcome.inspect_err(|error| self.last_refusal = Some((id, error.clone())))
    }

    pub fn release(&mut self, id: u64, peer: &Peer) -> Result<()> {
        self.table.remove(&id).then(|| self.publish(peer)).ok_or_else(|| self.unknown(id))
    }

    pub fn resolve(&self, extent: &wire::Extent, peer: &Peer) -> Result<Span> {
        let (id, offset, size) = (extent.region(), extent.offset(), extent.size());
        self.table.resolve(&id, offset, size).unwrap_or_else(|| {
            let granted = peer.granted_region(id).ok_or_else(|| self.unknown(id))?;
            regions::slice(&id, &granted, offset, size)
        })
    }

    fn unknown(&self, id: u64) -> Error {
        match &self.last_refusal {
            _ if self.table.is_reserved(&id) => error!(
                InvalidRequest,
                "region {id} is on a GPU; wait for the reply to its registration"
            ),
            Some((refused, why)) if *refused == id => {
                about(format_args!("region {id} was refused"), why.clone())
            }
            _ => error!(InvalidRequest, "region {id} is not registered on this connection"),
        }
    }

    fn publish(&self, peer: &Peer) {
        let description = &mut peer.description.lock().0;
        (description.regions, description.mapped_bytes) = self.table.usage();
    }
}

fn explain(refusal: Refusal, id: u64, size: usize) -> Error {
    use limits::{MAPPED_BYTES, REGION_BYTES, REGIONS};
    match refusal {
        Refusal::KeyIsTaken => {
            error!(InvalidRequest, "expected an unused region id below 2^63, got {id}")
        }
        Refusal::Size if size == 0 => memory_error(pillion_memory::Error::Empty),
        Refusal::Size => {
            error!(InvalidRequest, "a region has at most {REGION_BYTES} bytes, got {size}")
        }
        Refusal::TableIsFull => error!(
            Overloaded,
            "a connection has at most {REGIONS} regions, of {MAPPED_BYTES} bytes in all; release one"
        ),
        Refusal::Quota(error) => error,
    }
}

fn map(
    request: wire::RegisterRegion<'_>,
    descriptor: Option<OwnedFd>,
    peer: &Peer,
) -> Result<Span> {
    let (offset, size) = (to_usize(request.offset()), to_usize(request.size()));
    match (request.memory_as_named_memory(), descriptor) {
        (Some(named), _) => map_named(named.name(), offset, size, &peer.credentials())
            .map_err(|error| about(format_args!("shared memory {:?}", named.name()), error)),
        (_, Some(file)) if request.memory_type() == wire::Memory::SealedMemory => {
            Region::map_sealed(file.as_fd(), offset, size).map_err(memory_error)
        }
        (_, Some(file)) if request.memory_type() == wire::Memory::FileMemory => {
            Region::map_file(file, offset, size).map_err(memory_error)
        }
        _ => fail!(
            InvalidRequest,
            "expected sealed, named, file, IPC or virtual memory, got kind {}",
            request.memory_type().0
        ),
    }
}

fn map_named(name: &str, offset: usize, size: usize, asker: &Credentials) -> Result<Span> {
    if asker.is_at_home() {
        return Region::map_named(name, offset, size).map_err(memory_error);
    }
    let folder = Path::new("/dev/shm").canonicalize().ok().filter(|_| asker.shares_mounts);
    let path = folder.map(|folder| folder.join(name.trim_start_matches('/')));
    let Some(file) = path.and_then(|path| open_as(asker, &path, Mode::ReadWrite)) else {
        fail!(
            PermissionDenied,
            "the daemon cannot tell that user {} may open it; open it in the client, and send its descriptor",
            asker.uid
        );
    };
    Region::map_file(file.into(), offset, size).map_err(memory_error)
}
