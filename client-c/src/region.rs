//! Memory that the program has already, and memory on a GPU.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use pillion::raw::{self, Listing, error, fail};
use pillion::{Client, Device, DeviceBuffer, Result};

use crate::arguments::{
    Text, array, descriptor, give, open_device, optional_device, read_shape, required, text,
};
use crate::dtype::DTypeNumber;
use crate::handle::{create, free, get, pillion_client, pillion_region, pillion_tensor};
use crate::status::{guard, pillion_status};
use crate::tensor::{Memory, Tensor};

pub struct Region {
    inner: pillion::Region,
    device: Option<Device>,
    /// Where this process sees it, if the library knows. The listing lets DLPack imports find it.
    mapped: Option<(usize, Listing)>,
    allocated: Option<DeviceBuffer>,
}

impl Region {
    fn unmapped(inner: pillion::Region, device: Option<Device>) -> Arc<Self> {
        Arc::new(Self { inner, device, mapped: None, allocated: None })
    }

    fn mapped(
        listing: Listing,
        pointer: *mut c_void,
        device: Option<Device>,
        allocated: Option<DeviceBuffer>,
    ) -> Arc<Self> {
        let inner = listing.region().clone();
        let mapped = Some((pointer.expose_provenance(), listing));
        Arc::new(Self { inner, device, mapped, allocated })
    }

    pub fn pointer(&self) -> Result<*mut u8> {
        let Some((address, _)) = self.mapped else {
            fail!(
                InvalidRequest,
                "this region was not registered by address; use the program's own mapping of it"
            );
        };
        Ok(ptr::with_exposed_provenance_mut(address))
    }

    fn buffer(&self) -> Result<&DeviceBuffer> {
        let wrong = || error!(InvalidRequest, "expected a region from pillion_region_new");
        self.allocated.as_ref().ok_or_else(wrong)
    }
}

fn cannot_shrink(fd: c_int) -> bool {
    // SAFETY: this only reads the seals of whatever the number names.
    let seals = unsafe { libc::fcntl(fd, libc::F_GET_SEALS) };
    seals >= 0 && seals & libc::F_SEAL_SHRINK != 0
}

/// Zeroed memory on a GPU, which the daemon allocates and this process maps. It works across
/// containers.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_region_new(
    client: Option<&pillion_client>,
    device: Option<&Text>,
    size: usize,
    out: Option<&mut *mut pillion_region>,
) -> pillion_status {
    guard(|| {
        let (client, device) = (get::<Client>(client)?, open_device(device)?);
        create(out, || {
            let buffer = client.allocate_on(&device, size)?;
            let listing = Listing::of_buffer(client, &buffer);
            Ok(Region::mapped(listing, buffer.as_ptr(), Some(device), Some(buffer)))
        })
    })
}

/// Part of a memfd, or of what shm_open gave. The descriptor stays the caller's. A memfd that is
/// sealed with F_SEAL_SHRINK can be pinned for a GPU.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_region_from_fd(
    client: Option<&pillion_client>,
    fd: c_int,
    offset: usize,
    size: usize,
    out: Option<&mut *mut pillion_region>,
) -> pillion_status {
    guard(|| {
        let (client, file) = (get::<Client>(client)?, descriptor(&fd)?);
        let register =
            if cannot_shrink(fd) { Client::register_memfd } else { Client::register_file };
        create(out, || Ok(Region::unmapped(register(client, file, offset, size)?, None)))
    })
}

/// Part of a POSIX shared memory object, by its name.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_region_from_name(
    client: Option<&pillion_client>,
    name: Option<&Text>,
    offset: usize,
    size: usize,
    out: Option<&mut *mut pillion_region>,
) -> pillion_status {
    guard(|| {
        let (client, name) = (get::<Client>(client)?, text(name, "name")?);
        create(out, || Ok(Region::unmapped(client.register_named(name, offset, size)?, None)))
    })
}

/// Any part of memory from hipMalloc or cudaMalloc. With a NULL `device`, any part of a shared
/// mapping of a memfd or of POSIX shared memory. It must outlast the region and its tensors.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_region_from_pointer(
    client: Option<&pillion_client>,
    device: Option<&Text>,
    pointer: *mut c_void,
    size: usize,
    out: Option<&mut *mut pillion_region>,
) -> pillion_status {
    guard(|| {
        let (client, device) = (get::<Client>(client)?, optional_device(device)?);
        required(ptr::NonNull::new(pointer), "pointer")?;
        create(out, || {
            let listing = raw::register(client, device.as_ref(), pointer.cast(), size)?;
            Ok(Region::mapped(listing, pointer, device, None))
        })
    })
}

/// Part of the allocation whose hipIpcMemHandle_t or cudaIpcMemHandle_t `handle` points to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pillion_region_from_ipc_handle(
    client: Option<&pillion_client>,
    device: Option<&Text>,
    handle: *const c_void,
    offset: usize,
    size: usize,
    out: Option<&mut *mut pillion_region>,
) -> pillion_status {
    guard(|| {
        // SAFETY: both kinds of handle are 64 bytes.
        let handle = required(unsafe { handle.cast::<[u8; 64]>().as_ref() }, "handle")?;
        let (client, device) = (get::<Client>(client)?, open_device(device)?);
        create(out, || {
            let region = client.register_ipc_handle(&device, handle, offset, size)?;
            Ok(Region::unmapped(region, Some(device)))
        })
    })
}

/// Part of an allocation that hipMemCreate or cuMemCreate made with `allocation_size`, and that was
/// exported as `fd`. The descriptor stays the caller's. It works across containers.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_region_from_device_fd(
    client: Option<&pillion_client>,
    device: Option<&Text>,
    fd: c_int,
    allocation_size: usize,
    offset: usize,
    size: usize,
    out: Option<&mut *mut pillion_region>,
) -> pillion_status {
    guard(|| {
        let (client, file) = (get::<Client>(client)?, descriptor(&fd)?);
        let device = open_device(device)?;
        create(out, || {
            let region = client.register_device_fd(&device, file, allocation_size, offset, size)?;
            Ok(Region::unmapped(region, Some(device)))
        })
    })
}

/// The tensor that starts `offset` bytes into the region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pillion_region_tensor(
    region: Option<&pillion_region>,
    offset: usize,
    dtype: DTypeNumber,
    shape: *const i64,
    rank: usize,
    out: Option<&mut *mut pillion_tensor>,
) -> pillion_status {
    guard(|| {
        let (region, dtype) = (get::<Arc<Region>>(region)?, dtype.decode()?);
        // SAFETY: the header's rule for arrays.
        let shape = unsafe { read_shape(shape, rank) }?;
        let view = region.inner.view(offset, dtype, &shape)?;
        // The daemon checks this too, but the program may use the address first.
        let alignment = dtype.size().unwrap_or(1);
        let address = region.mapped.as_ref().map(|(start, _)| start + offset);
        if address.is_some_and(|address| !address.is_multiple_of(alignment)) {
            fail!(InvalidRequest, "offset {offset} is not aligned for {dtype}");
        }
        let memory = Memory::InRegion { region: region.clone(), offset };
        create(out, || Ok(Tensor::new(dtype, &shape, region.device.clone(), Some(view), memory)))
    })
}

/// The address on its device of a region from pillion_region_new or pillion_region_from_pointer.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_region_data(
    region: Option<&pillion_region>,
    out: Option<&mut *mut c_void>,
) -> pillion_status {
    guard(|| give(out, || Ok(get::<Arc<Region>>(region)?.pointer()?.cast())))
}

/// Copies from the host into a region from pillion_region_new, and waits for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pillion_region_write(
    region: Option<&pillion_region>,
    offset: usize,
    data: *const c_void,
    size: usize,
) -> pillion_status {
    guard(|| {
        let buffer = get::<Arc<Region>>(region)?.buffer()?;
        // SAFETY: the header's rule for arrays.
        buffer.write(offset, unsafe { array(data.cast(), size, "data") }?)
    })
}

/// Copies to the host from a region from pillion_region_new, and waits for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pillion_region_read(
    region: Option<&pillion_region>,
    offset: usize,
    data: *mut c_void,
    size: usize,
) -> pillion_status {
    guard(|| {
        let buffer = get::<Arc<Region>>(region)?.buffer()?;
        if size > 0 {
            required(ptr::NonNull::new(data), "data")?;
            let bytes = buffer.read(offset, size)?;
            // SAFETY: the header's rule for arrays, and `bytes` has `size` of them.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), data.cast(), size) };
        }
        Ok(())
    })
}

/// The daemon lets go of it once its tensors, and the requests that use them, are gone too.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_region_free(region: Option<Box<pillion_region>>) {
    free(region);
}
