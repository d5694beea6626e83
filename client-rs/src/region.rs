//! Shared memory that the program has already.

use std::fmt;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use pillion_memory::sync::Mutex;
use pillion_protocol::shape::{self, Shape};
use pillion_protocol::{DType, Result, fail, wire};

use crate::buffer::Returns;
use crate::call::Call;
use crate::gpu::Staging;
use crate::link::{Claim, Link, Outgoing};
use crate::loan::Loan;
use crate::memory::{Memory, SharedMemory, duplicate, identify};

/// The program's own memory, on the host or on a GPU, which the daemon now maps too.
///
/// It is released once it, its views and the requests that use them are gone.
#[derive(Clone)]
pub struct Region(Arc<Registration>);

/// A tensor inside a [`Region`]. The program reads and writes it through its own mapping, and
/// must leave it alone while [`View::is_busy`].
pub struct View(pub(crate) Arc<ViewState>);

struct Registration {
    claim: Claim,
    connection: Returns,
    size: usize,
}

pub(crate) struct ViewState {
    pub connection: Returns,
    pub extent: wire::Extent,
    /// Keeps the memory registered, and reserved.
    _owner: Box<dyn Send + Sync>,
    pub dtype: DType,
    pub shape: Shape,
    /// If the extent is only a copy of the program's memory.
    pub staging: Option<Arc<Staging>>,
    /// The loans of the prepared calls that hold it, which they do between runs too.
    pub prepared: Mutex<Vec<Weak<Loan>>>,
}

impl Region {
    pub(crate) fn register(link: &Arc<Link>, memory: SharedMemory) -> Result<Self> {
        link.check_open()?;
        let id = link.new_id();
        let region = Self::adopt(link, id, memory, None);
        Call::control(link, Outgoing::Ready(Some(id)))?.wait()?;
        Ok(region)
    }

    /// Regions of one file share a descriptor, since a process may have as few as 1,024.
    pub(crate) fn of_file(
        link: &Arc<Link>,
        kind: fn(Arc<OwnedFd>) -> Memory,
        file: BorrowedFd<'_>,
        offset: usize,
        size: usize,
    ) -> Result<Self> {
        link.check_open()?;
        let identity = identify(file);
        let kept = |region: &SharedMemory| region.file_with(identity?).cloned();
        let known = link.outbox.lock().inventory.regions.values().find_map(kept);
        let file = known.map_or_else(|| duplicate(file).map(Arc::new), Ok)?;
        Self::register(
            link,
            SharedMemory { identity, ..SharedMemory::new(kind(file), offset, size) },
        )
    }

    /// `known_to` is the number of the connection that has it already, as `id`.
    pub(crate) fn adopt(link: &Link, id: u64, memory: SharedMemory, known_to: Option<u64>) -> Self {
        let size = memory.size;
        link.outbox.lock().add_region(id, memory, known_to);
        Self(Arc::new(Registration {
            claim: link.claim(id),
            connection: link.returns.clone(),
            size,
        }))
    }

    /// Fails if its memory is known to have gone with a daemon.
    pub(crate) fn check_not_lost(&self) -> Result<()> {
        let claim = &self.0.claim;
        claim.link().map_or(Ok(()), |link| link.outbox.lock().inventory.check_not_lost(claim.id))
    }

    /// Gives false if a clone, a view or a request has it. `size` must be within what is registered.
    pub(crate) fn resize_if_sole(&mut self, size: usize) -> bool {
        Arc::get_mut(&mut self.0).map(|registration| registration.size = size).is_some()
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// The tensor that starts `offset` bytes into the region.
    pub fn view(&self, offset: usize, dtype: DType, shape: &[usize]) -> Result<View> {
        let Some(size) = shape::checked_size(dtype, shape)? else {
            fail!(InvalidRequest, "a view holds numbers; send byte strings with `Input::strings`");
        };
        let available = self.0.size;
        if offset.checked_add(size).is_none_or(|end| end > available) {
            fail!(
                InvalidRequest,
                "{size} bytes at offset {offset} do not fit in a region of {available} bytes"
            );
        }
        let extent = wire::Extent::new(self.0.claim.id, offset as u64, size as u64);
        Ok(View::new(
            self.0.connection.clone(),
            extent,
            dtype,
            shape.into(),
            Box::new(self.clone()),
        ))
    }
}

impl View {
    pub(crate) fn new(
        connection: Returns,
        extent: wire::Extent,
        dtype: DType,
        shape: Shape,
        _owner: Box<dyn Send + Sync>,
    ) -> Self {
        Self(Arc::new(ViewState {
            connection,
            extent,
            _owner,
            dtype,
            shape,
            staging: None,
            prepared: Mutex::default(),
        }))
    }

    /// The same view, which also keeps `owner`.
    pub(crate) fn wrap(self, owner: Box<dyn Send + Sync>, staging: Option<Arc<Staging>>) -> Self {
        Self(Arc::new(ViewState {
            connection: self.0.connection.clone(),
            extent: self.0.extent,
            dtype: self.0.dtype,
            shape: self.0.shape.clone(),
            staging: staging.or_else(|| self.0.staging.clone()),
            prepared: Mutex::default(),
            _owner: Box::new((self, owner)),
        }))
    }

    /// Whether the daemon may still read or write it. After a timeout, a cancel or a lost
    /// connection that lasts until the daemon has let go, which any later call or
    /// [`crate::Client::progress`] notices.
    pub fn is_busy(&self) -> bool {
        let prepared = self.0.prepared.lock();
        let idle = prepared.iter().filter(|loan| loan.strong_count() == 1).count();
        Arc::strong_count(&self.0) > 1 + idle
    }
}

impl ViewState {
    pub fn extent(&self, connection: &Returns) -> Option<wire::Extent> {
        Arc::ptr_eq(&self.connection, connection).then_some(self.extent)
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes)", self.0.size)
    }
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "View({} {:?})", self.0.dtype, self.0.shape)
    }
}
