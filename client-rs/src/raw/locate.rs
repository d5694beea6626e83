//! Finds where the daemon sees the memory at an address.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use pillion_memory::device::Share;
use pillion_memory::sync::Mutex;
use pillion_protocol::wire::Extent;

use super::{mapped_file, size_of};
use crate::buffer::Buffer;
use crate::link::Link;
use crate::memory::{Memory, SharedMemory};
use crate::region::Window;
use crate::{Client, DType, Device, Region, Result, View, ledger};

/// Allocations on a GPU stay open in the daemon for later requests, up to this many.
const KEPT_OPEN: usize = 32;

/// A dense, row-major tensor in memory that the program has.
#[derive(Clone, Copy)]
pub struct Placement<'a> {
    /// `None` for the host.
    pub device: Option<&'a Device>,
    pub pointer: *mut u8,
    pub dtype: DType,
    pub shape: &'a [usize],
}

/// One connection's regions, by address.
#[derive(Default)]
pub(crate) struct Directory {
    listed: Mutex<Vec<Arc<Listed>>>,
    /// Whole allocations by IPC handle, the last used first.
    opened: Mutex<VecDeque<([u8; 64], Region)>>,
}

struct Listed {
    device: Option<Device>,
    start: usize,
    region: Region,
}

/// While it lives, [`locate`] knows its memory by address.
pub struct Listing(Weak<Link>, Arc<Listed>);

/// `None` for host memory that `client` does not share. Memory on a GPU is registered if need be.
pub fn locate(
    client: &Client,
    Placement { device, pointer, dtype, shape }: Placement<'_>,
) -> Result<Option<View>> {
    client.link.check_open()?;
    let (address, size) = (pointer.addr(), size_of(dtype, shape)?);
    if size == 0 || !address.is_multiple_of(dtype.size().unwrap_or(1)) && device.is_none() {
        return Ok(None);
    }
    if let Some((buffer, offset)) = device.is_none().then(|| ledger::find(address, size)).flatten()
    {
        return Ok(view_in(client, buffer, offset, dtype, shape));
    }
    let holds = |listed: &&Arc<Listed>| {
        let end = address.checked_sub(listed.start).and_then(|offset| offset.checked_add(size));
        listed.device.as_ref() == device && end.is_some_and(|end| end <= listed.region.size())
    };
    let listed = client.link.directory.listed.lock().iter().find(holds).cloned();
    match (listed, device) {
        (Some(listed), _) => listed.region.view(address - listed.start, dtype, shape).map(Some),
        (None, Some(device)) => {
            let (region, offset) = open_allocation(client, device, pointer, size)?;
            region.view(offset, dtype, shape).map(Some)
        }
        (None, None) => Ok(None),
    }
}

/// Host memory must be a shared mapping of a memfd or a POSIX shared memory object. It must stay
/// where it is while the listing lives.
pub fn register(
    client: &Client,
    device: Option<&Device>,
    pointer: *mut u8,
    size: usize,
) -> Result<Listing> {
    let region = match device {
        Some(device) => client.register_device(device, pointer.cast(), size)?,
        None => mapped_file::find(pointer.addr(), size)
            .and_then(|(file, offset)| client.register_file(file, offset, size))?,
    };
    Ok(Listing::new(client, device, pointer, region))
}

/// Whether these bytes lie in a tensor that came from `client`.
pub fn is_in_a_tensor(client: &Client, pointer: *mut u8, size: usize) -> bool {
    ledger::find(pointer.addr(), size)
        .is_some_and(|(buffer, _)| buffer.extent(&client.link.returns).is_some())
}

/// The same view, which also keeps `owner` for as long as the daemon may use the memory.
pub fn keep(view: View, owner: impl Send + Sync + 'static) -> View {
    let Window { connection, extent, dtype, shape, .. } = &*view.0;
    let (connection, extent, dtype, shape) = (connection.clone(), *extent, *dtype, shape.clone());
    View::new(connection, extent, dtype, shape, Box::new((view, owner)))
}

pub(super) fn view_in(
    client: &Client,
    buffer: Arc<Buffer>,
    offset: usize,
    dtype: DType,
    shape: &[usize],
) -> Option<View> {
    let (connection, size) = (client.link.returns.clone(), size_of(dtype, shape).ok()?);
    let whole = buffer.extent(&connection)?;
    let extent = Extent::new(whole.region(), whole.offset() + offset as u64, size as u64);
    Some(View::new(connection, extent, dtype, shape.into(), Box::new(buffer)))
}

/// An address can be freed and allocated again, which its handle shows.
fn open_allocation(
    client: &Client,
    device: &Device,
    pointer: *mut u8,
    size: usize,
) -> Result<(Region, usize)> {
    let (handle, offset) = device.export(pointer.cast(), size)?;
    let opened = &client.link.directory.opened;
    let known = {
        let mut opened = opened.lock();
        opened.iter().position(|(known, _)| *known == handle).and_then(|at| opened.remove(at))
    };
    let region = match known {
        Some((_, region)) => region,
        None => {
            let memory = Memory::Device(device.0, Share::Ipc(handle));
            let whole = SharedMemory::new(memory, 0, device.allocation_size(pointer.cast())?);
            // Only its next use shows that it has not been freed.
            Region::register(&client.link, SharedMemory { is_eager: false, ..whole })?
        }
    };
    let mut opened = opened.lock();
    opened.push_front((handle, region.clone()));
    opened.truncate(KEPT_OPEN);
    Ok((region, offset))
}

impl Listing {
    /// `region` must start at `pointer`.
    pub fn new(client: &Client, device: Option<&Device>, pointer: *mut u8, region: Region) -> Self {
        let listed = Arc::new(Listed { device: device.cloned(), start: pointer.addr(), region });
        client.link.directory.listed.lock().push(listed.clone());
        Self(Arc::downgrade(&client.link), listed)
    }

    pub fn region(&self) -> &Region {
        &self.1.region
    }

    pub fn of_buffer(client: &Client, buffer: &crate::DeviceBuffer) -> Self {
        Self::new(client, Some(&Device(buffer.gpu)), buffer.as_ptr().cast(), buffer.region.clone())
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        if let Some(link) = Link::if_own(&self.0) {
            link.directory.listed.lock().retain(|listed| !Arc::ptr_eq(listed, &self.1));
        }
    }
}
