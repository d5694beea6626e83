use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use pillion_memory::{Region, Span};
use pillion_protocol::{Frame, Result, shape, wire};

use super::{Claim, Link};
use crate::buffer::Returns;
use crate::errors::out_of_memory;
use crate::memory::{Memory, SharedMemory};

/// The regions in which the daemon puts outputs, by its ids.
pub(crate) struct Granted {
    pub regions: BTreeMap<u64, (Span, Arc<Claim>)>,
    pub returns: Returns,
}

impl Granted {
    pub(super) fn update(&mut self, frame: Frame<'_>, link: &Link, connection: u64) -> Result<()> {
        if let Some(release) = frame.message.body_as_release_region() {
            self.regions.remove(&release.region());
        }
        match (frame.message.body_as_grant_region(), frame.descriptor) {
            (Some(grant), Some(file)) => self.add(grant, file, link, connection),
            _ => Ok(()),
        }
    }

    /// To a later connection, it is a region like any other of the client's.
    fn add(
        &mut self,
        grant: wire::GrantRegion<'_>,
        file: OwnedFd,
        link: &Link,
        connection: u64,
    ) -> Result<()> {
        let (id, size) = (link.new_id(), shape::to_usize(grant.size()));
        let span = Region::map_trusted(file.as_fd(), size).map_err(out_of_memory)?;
        let region = SharedMemory::new(Memory::Sealed(Arc::new(file)), 0, size);
        let mut outbox = link.outbox.lock();
        outbox.add_region(id, SharedMemory { is_eager: false, ..region }, Some(connection));
        outbox.writer.iter_mut().for_each(|writer| _ = writer.grants.0.insert(id, grant.region()));
        drop(outbox);
        self.regions.insert(grant.region(), (span, Arc::new(link.claim(id))));
        Ok(())
    }
}
