//! Finds where the daemon sees the memory at an address.

use std::sync::{Arc, Weak};

use pillion_memory::Runs;
use pillion_memory::sync::Mutex;
use pillion_protocol::wire::Extent;

use super::opened::Opened;
use super::{mapped_file, size_of, strides};
use crate::buffer::Buffer;
use crate::gpu::Staging;
use crate::link::Link;
use crate::{Client, DType, Device, Region, Result, View, live_buffers};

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
    pub opened: Arc<Opened>,
}

struct Listed {
    device: Option<Device>,
    start: usize,
    region: Region,
}

/// While it lives, [`locate`] knows its memory by address.
pub struct Listing(Weak<Link>, Arc<Listed>);

/// `None` for host memory that `client` does not share. Memory on a GPU is registered if need be,
/// or else copied at each run, and must outlive the view.
pub fn locate(
    client: &Client,
    Placement { device, pointer, dtype, shape }: Placement<'_>,
) -> Result<Option<View>> {
    client.link.check_open()?;
    let (address, size) = (pointer.addr(), size_of(dtype, shape)?);
    if size == 0 || !address.is_multiple_of(dtype.size().unwrap_or(1)) && device.is_none() {
        return Ok(None);
    }
    if let Some((buffer, offset)) =
        device.is_none().then(|| live_buffers::find(address, size)).flatten()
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
            let found = match client.link.pool.find(device, address) {
                None => client.link.directory.opened.find(client, device, address, size)?,
                pooled => pooled,
            };
            let copy = || vec![Runs::one(0, pointer.expose_provenance(), size)];
            match found {
                Some((region, offset)) => region.view(offset, dtype, shape).map(Some),
                None => Staging::view(client, device, dtype, shape, copy()).map(Some),
            }
        }
        (None, None) => Ok(None),
    }
}

/// [`locate`] for a tensor on a GPU whose axes have these steps, in bytes. It is copied at each run.
pub fn locate_strided(
    client: &Client,
    Placement { device, pointer, dtype, shape }: Placement<'_>,
    steps: &[isize],
) -> Result<Option<View>> {
    let size = size_of(dtype, shape)?;
    let Some(device) = device.filter(|_| size > 0) else { return Ok(None) };
    let copies = strides::plan(pointer.expose_provenance(), size_of(dtype, &[])?, shape, steps)?;
    Staging::view(client, device, dtype, shape, copies).map(Some)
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
    live_buffers::find(pointer.addr(), size)
        .is_some_and(|(buffer, _)| buffer.extent(&client.link.returns).is_some())
}

/// The same view, which also keeps `owner` for as long as the daemon may use the memory.
pub fn keep(view: View, owner: impl Send + Sync + 'static) -> View {
    view.wrap(Box::new(owner), None)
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
