//! The regions that one connection has registered.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use pillion_access::{Credentials, Mode, open_as};
use pillion_memory::{Region, Span};
use pillion_protocol::shape::to_usize;
use pillion_protocol::{Error, FIRST_GRANTED_REGION, Result, error, fail, limits, wire};
use pillion_runtime::quota::{Holding, Resource};
use pillion_tensor::{about, memory_error};

use super::peer::Peer;

/// A request holds spans of its own, so a region outlives its release for as long as it is in use.
#[derive(Default)]
pub struct Regions {
    spans: BTreeMap<u64, Span>,
    /// Those that are being registered, with their sizes.
    reserved: BTreeMap<u64, (usize, Holding)>,
    mapped_bytes: usize,
    /// A client that does not wait for a registration learns of its failure on first use.
    last_refusal: Option<(u64, Error)>,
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
        self.settle(request.region(), map(request, descriptor, peer), peer)
    }

    /// Its bytes count as `kind`. After success, [`Regions::settle`] must follow.
    pub fn reserve(&mut self, id: u64, size: usize, kind: Resource, peer: &Peer) -> Result<()> {
        let holding = self
            .check_room(id, size)
            .and_then(|()| peer.account().hold(&[(Resource::Regions, 1), (kind, size)]));
        let holding = holding.inspect_err(|error| self.last_refusal = Some((id, error.clone())))?;
        self.reserved.insert(id, (size, holding));
        self.mapped_bytes += size;
        Ok(())
    }

    pub fn settle(&mut self, id: u64, span: Result<Span>, peer: &Peer) -> Result<()> {
        let (size, holding) = self.reserved.remove(&id).ok_or_else(|| self.unknown(id))?;
        self.mapped_bytes -= size;
        let span = span
            .inspect_err(|error| self.last_refusal = Some((id, error.clone())))?
            .guarded_by(holding);
        self.mapped_bytes += span.len();
        self.spans.insert(id, span);
        self.publish(peer);
        Ok(())
    }

    pub fn release(&mut self, id: u64, peer: &Peer) -> Result<()> {
        let span = self.spans.remove(&id).ok_or_else(|| self.unknown(id))?;
        self.mapped_bytes -= span.len();
        self.publish(peer);
        Ok(())
    }

    pub fn resolve(&self, extent: &wire::Extent, peer: &Peer) -> Result<Span> {
        let id = extent.region();
        let slice =
            |region: &Span| region.slice(to_usize(extent.offset()), to_usize(extent.size()));
        let span = match self.spans.get(&id) {
            Some(region) => slice(region),
            None => slice(&peer.granted_region(id).ok_or_else(|| self.unknown(id))?),
        };
        span.map_err(|cause| error!(InvalidRequest, "region {id}: {cause}"))
    }

    fn check_room(&self, id: u64, size: usize) -> Result<()> {
        if id >= FIRST_GRANTED_REGION
            || self.spans.contains_key(&id)
            || self.reserved.contains_key(&id)
        {
            fail!(InvalidRequest, "expected an unused region id below 2^63, got {id}");
        }
        if size == 0 {
            return Err(memory_error(pillion_memory::Error::Empty));
        }
        if size > limits::REGION_BYTES {
            fail!(
                InvalidRequest,
                "a region has at most {} bytes, got {size}",
                limits::REGION_BYTES
            );
        }
        if self.spans.len() + self.reserved.len() >= limits::REGIONS
            || self.mapped_bytes + size > limits::MAPPED_BYTES
        {
            let (count, bytes) = (limits::REGIONS, limits::MAPPED_BYTES);
            fail!(
                Overloaded,
                "a connection has at most {count} regions, of {bytes} bytes in all; release one"
            );
        }
        Ok(())
    }

    fn unknown(&self, id: u64) -> Error {
        match &self.last_refusal {
            _ if self.reserved.contains_key(&id) => error!(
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
        (description.regions, description.mapped_bytes) = (self.spans.len(), self.mapped_bytes);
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
