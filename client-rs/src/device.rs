//! Tensors on a GPU. The driver is loaded when the first [`Device`] is opened.

use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use pillion_memory::device::{Api, Gpu, Share, Stream, parse_pci};
use pillion_memory::sync::Mutex;
use pillion_memory::{Error as MemoryError, Runs, Span};
use pillion_protocol::{DType, Result, error, fail};

use crate::call::Call;
use crate::errors::{device_error, out_of_memory};
use crate::gpu::capacity_for;
use crate::link::{Control, Link, Outgoing, Reply};
use crate::live_buffers::ForkEpoch;
use crate::memory::{Memory, SharedMemory, duplicate};
use crate::{Client, Region, View};

/// A GPU that this process sees. The daemon knows it by its PCI address, whatever its number there.
#[derive(Clone, PartialEq, Eq)]
pub struct Device(pub(crate) Gpu);

/// Memory on a GPU that the daemon allocated, and that this process has mapped.
///
/// Dropping it waits for this process's work on that GPU, as `hipFree` does.
pub struct DeviceBuffer {
    // Dropped first: the daemon frees the memory once the region is released.
    whole: Mapped,
    pub(crate) gpu: Gpu,
    /// It has the size that was asked for.
    pub(crate) region: Region,
    /// Whether the program's own kernels may use it.
    pub(crate) is_open_to_kernels: bool,
    /// Whose spares it joins when it is dropped, if anyone's.
    home: Weak<Link>,
}

/// A child of `fork` must not call its parent's driver.
struct Mapped(ManuallyDrop<Span>, ForkEpoch);

impl Drop for Mapped {
    fn drop(&mut self) {
        if !self.1.is_inherited() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}

impl Mapped {
    fn get(&self) -> Result<&Span> {
        if self.1.is_inherited() {
            fail!(
                Unavailable,
                "this memory on a GPU was mapped before a fork, and is the parent's"
            );
        }
        Ok(&self.0)
    }
}

impl Device {
    /// Opens `hip:0`, `cuda:1`, or one by its address, such as `hip:0000:03:00.0`.
    pub fn open(name: &str) -> Result<Self> {
        let (api, which) = match name.split_once(':').unwrap_or((name, "0")) {
            ("hip", which) => (Api::Hip, which),
            ("cuda", which) => (Api::Cuda, which),
            _ => fail!(
                InvalidRequest,
                "expected a device such as \"hip:0\" or \"cuda:0\", got {name:?}"
            ),
        };
        let gpus = api.gpus().map_err(device_error)?;
        let by_address =
            || gpus.iter().find(|gpu| parse_pci(which).as_ref() == Some(&gpu.description().pci));
        match which.parse::<usize>().map_or_else(|_| by_address(), |ordinal| gpus.get(ordinal)) {
            Some(&gpu) => Ok(Self(gpu)),
            None => fail!(NotFound, "this process sees no device {name:?}; it sees {gpus:?}"),
        }
    }

    /// Such as `0000:03:00.0`.
    pub fn pci_address(&self) -> &str {
        &self.0.description().pci
    }

    /// The handle of the allocation that holds these bytes, and their offset in it.
    pub(crate) fn export(&self, pointer: *const c_void, size: usize) -> Result<([u8; 64], usize)> {
        self.0.export(pointer.addr(), size).map_err(|cause| {
            let cure = match &cause {
                MemoryError::Device(failure) if failure.call.contains("Ipc") => {
                    "use memory from `allocate_on`, or see what `pillion doctor` says of the IPC mode"
                }
                _ => "they must lie in one allocation of hipMalloc or cudaMalloc",
            };
            error!(InvalidRequest, "cannot share {size} bytes at {pointer:p}: {cause}; {cure}")
        })
    }

    /// Has `queue` add copies to an idle stream, and waits for them.
    pub(crate) fn copy(
        &self,
        queue: &mut dyn FnMut(&mut Stream) -> Result<(), MemoryError>,
    ) -> Result<()> {
        // Making a stream can take a millisecond.
        static IDLE: Mutex<Vec<Stream>> = Mutex::new(Vec::new());
        let known = IDLE.lock().extract_if(.., |stream| stream.gpu() == self.0).next();
        let mut stream = known.map_or_else(|| Stream::new(self.0), Ok).map_err(device_error)?;
        queue(&mut stream).and(stream.wait()).map_err(device_error)?;
        IDLE.lock().push(stream);
        Ok(())
    }

    /// # Safety
    /// `stream` must be the address of a live stream of this device, or 0.
    pub(crate) unsafe fn send_after(
        &self,
        stream: usize,
        call: Call,
        outgoing: Outgoing<'static>,
    ) -> Result<Call> {
        let (link, id) = (Arc::downgrade(&call.link), call.id);
        let send = move |outcome: Result<(), MemoryError>| match (link.upgrade(), outcome) {
            (Some(link), Ok(())) => link.post(id, outgoing),
            (Some(link), Err(cause)) => link.abandon_unsent(id, device_error(cause)),
            (None, _) => {}
        };
        // SAFETY: the caller's promise, and sending makes no call to the driver.
        let held_back =
            unsafe { self.0.after(std::ptr::with_exposed_provenance_mut(stream), send) };
        held_back
            .map_err(device_error)
            .inspect_err(|error| call.link.abandon_unsent(id, error.clone()))?;
        Ok(call)
    }
}

impl Client {
    /// Zeroed memory on a GPU, which works across containers.
    pub fn allocate_on(&self, device: &Device, size: usize) -> Result<DeviceBuffer> {
        if !device.0.leaks_virtual_memory() {
            return self.allocate_anew(device.0, size, Weak::new());
        }
        self.link.check_open()?;
        let home = Arc::downgrade(&self.link);
        let Some(mut spare) = self.link.spares.take(device.0, size) else {
            let mut buffer = self.allocate_anew(device.0, capacity_for(size), home)?;
            buffer.region.resize_if_sole(size);
            return Ok(buffer);
        };
        (spare.home, spare.is_open_to_kernels) = (home, true);
        let whole = spare.whole.get()?;
        device.copy(&mut |stream| stream.zero(whole))?;
        Ok(spare)
    }

    fn allocate_anew(&self, gpu: Gpu, size: usize, home: Weak<Link>) -> Result<DeviceBuffer> {
        let id = self.link.new_id();
        match self.ask(Control::Allocate { region: id, gpu, size })?.wait()? {
            Reply::Allocated(share, connection) => {
                let span = gpu.import(&share).and_then(|whole| whole.slice(0, size));
                let (memory, home) = match share {
                    Share::Ipc(_) => (Memory::OfDaemon, Weak::new()),
                    share => (Memory::Device(gpu, share), home),
                };
                let memory = SharedMemory::new(memory, 0, size);
                let region = Region::adopt(&self.link, id, memory, Some(connection));
                let whole = Mapped(ManuallyDrop::new(span.map_err(device_error)?), self.link.epoch);
                Ok(DeviceBuffer { whole, gpu, region, is_open_to_kernels: true, home })
            }
            other => other.unexpected(),
        }
    }

    /// Registers `size` bytes at `pointer`, which may lie anywhere in memory from `hipMalloc`.
    pub fn register_device(
        &self,
        device: &Device,
        pointer: *const c_void,
        size: usize,
    ) -> Result<Region> {
        let (handle, offset) = device.export(pointer, size)?;
        self.register_ipc_handle(device, &handle, offset, size)
    }

    /// Registers part of the allocation whose start `hipIpcGetMemHandle` gave `handle` for.
    pub fn register_ipc_handle(
        &self,
        device: &Device,
        handle: &[u8; 64],
        offset: usize,
        size: usize,
    ) -> Result<Region> {
        let memory = Memory::Device(device.0, Share::Ipc(*handle));
        Region::register(&self.link, SharedMemory::new(memory, offset, size))
    }

    /// Registers part of an allocation that `hipMemCreate` made with `allocation_size`, and
    /// `hipMemExportToShareableHandle` exported. Unlike an IPC handle, it works across containers.
    pub fn register_device_fd(
        &self,
        device: &Device,
        file: impl AsFd,
        allocation_size: usize,
        offset: usize,
        size: usize,
    ) -> Result<Region> {
        let shared = Share::Descriptor { file: duplicate(file.as_fd())?, size: allocation_size };
        Region::register(
            &self.link,
            SharedMemory::new(Memory::Device(device.0, shared), offset, size),
        )
    }
}

impl DeviceBuffer {
    /// Its address on the device, for the program's own kernels, while the buffer lives.
    pub fn as_ptr(&self) -> *mut c_void {
        self.whole.0.as_ptr().cast()
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.region.size()
    }

    pub(crate) fn capacity(&self) -> usize {
        self.whole.0.len()
    }

    fn span(&self) -> Result<Span> {
        self.whole.get()?.slice(0, self.size()).map_err(device_error)
    }

    /// The tensor that starts `offset` bytes into it.
    pub fn view(&self, offset: usize, dtype: DType, shape: &[usize]) -> Result<View> {
        self.region.view(offset, dtype, shape)
    }

    /// Copies `bytes` to the device, and waits for that.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let span = self.span()?;
        self.region.check_not_lost()?;
        let source = Span::private_from(bytes).map_err(out_of_memory)?;
        let runs = Runs::one(offset, 0, bytes.len());
        Device(self.gpu).copy(&mut |stream| stream.copy(&span, &source, runs))
    }

    /// Copies `len` bytes from the device, and waits for that.
    pub fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        let source = self.span()?.slice(offset, len).map_err(device_error)?;
        self.region.check_not_lost()?;
        let fetched = Span::private(len).map_err(out_of_memory)?;
        Device(self.gpu)
            .copy(&mut |stream| stream.copy(&fetched, &source, Runs::one(0, 0, len)))?;
        Ok(fetched.to_vec())
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        let Ok(whole) = self.whole.get() else { return };
        // Unmapping does not wait for the program's kernels. If we cannot, it has to stay mapped.
        if self.is_open_to_kernels && self.gpu.wait_for_all().is_err() {
            return std::mem::forget(whole.clone());
        }
        if let Some(link) = Link::if_own(&self.home).filter(|link| link.check_open().is_ok()) {
            link.spares.keep(Self {
                whole: Mapped(ManuallyDrop::new(whole.clone()), link.epoch),
                gpu: self.gpu,
                region: self.region.clone(),
                is_open_to_kernels: false,
                home: Weak::new(),
            });
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.0)
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} bytes on {})", self.size(), self.gpu)
    }
}
