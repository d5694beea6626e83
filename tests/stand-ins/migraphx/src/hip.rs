//! The calls that MIGraphX makes to HIP. Streams, events and addresses are plain numbers here.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::LazyLock;

use libloading::Library;
use stand_in_machine::{Buffer, Event, Kernel};

use crate::error::{Error, Result};
use crate::{MACHINE, release};

pub const NON_BLOCKING: c_uint = 1;
pub const DISABLE_TIMING: c_uint = 2;
const REGISTER_MAPPED: c_uint = 2;

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    let path = MACHINE.folder().join("lib").join(MACHINE.spec().hip_soname());
    // SAFETY: it is the stand-in HIP, which has no initialisers of note.
    unsafe { Library::new(path) }.ok()
});

macro_rules! import {
    ($($visibility:vis $name:ident = $symbol:ident($($argument:ident: $kind:ty),*);)*) => {$(
        $visibility fn $name($($argument: $kind),*) -> Result {
            let symbol = stringify!($symbol);
            let library = library()?;
            // SAFETY: the signature is HIP's. The stand-in checks each stream, event and device
            // address, and the functions that take host addresses are private to this module.
            let status = unsafe {
                library.get::<unsafe extern "C" fn($($kind),*) -> c_int>(symbol).unwrap()($($argument),*)
            };
            match status {
                0 => Ok(()),
                _ => Err(Error::new("targets/gpu/hip.cpp", symbol, format!("HIP error {status}"))),
            }
        }
    )*};
}

import! {
    get_device = hipGetDevice(device: &mut c_int);
    get_bus_id = hipDeviceGetPCIBusId(text: *mut u8, room: c_int, device: c_int);
    get_memory_info = hipMemGetInfo(free: &mut usize, total: &mut usize);
    malloc = hipMalloc(address: &mut usize, bytes: usize);
    host_malloc = hipHostMalloc(address: &mut usize, bytes: usize, flags: c_uint);
    free = hipFree(address: usize);
    host_register = hipHostRegister(address: usize, bytes: usize, flags: c_uint);
    host_unregister = hipHostUnregister(address: usize);
    get_device_pointer = hipHostGetDevicePointer(device: &mut usize, host: usize, flags: c_uint);
    pub set_device = hipSetDevice(device: c_int);
    pub synchronize_device = hipDeviceSynchronize();
    pub create_stream = hipStreamCreateWithFlags(stream: &mut usize, flags: c_uint);
    pub destroy_stream = hipStreamDestroy(stream: usize);
    pub synchronize_stream = hipStreamSynchronize(stream: usize);
    pub wait_for_event = hipStreamWaitEvent(stream: usize, event: usize, flags: c_uint);
    pub create_event = hipEventCreateWithFlags(event: &mut usize, flags: c_uint);
    pub destroy_event = hipEventDestroy(event: usize);
    pub record_event = hipEventRecord(event: usize, stream: usize);
    raw_launch = stand_in_launch(
        stream: usize,
        name: *const c_char,
        buffers: *const Buffer,
        count: usize,
        run: Kernel,
        context: *mut Work
    );
}

pub fn library() -> Result<&'static Library> {
    LIBRARY.as_ref().ok_or_else(|| {
        let text = "Dynamic loading or symbol lookup failed with libmigraphx_gpu.so";
        Error::new("dynamic_loader.cpp", "check_load_error", text)
    })
}

#[derive(Clone, Copy, PartialEq)]
pub struct Device {
    pub ordinal: c_int,
    /// In the machine's list of GPUs.
    pub index: usize,
}

impl Device {
    pub fn current() -> Result<Device> {
        let mut ordinal = 0;
        get_device(&mut ordinal)?;
        Device::numbered(ordinal)
    }

    pub fn numbered(ordinal: c_int) -> Result<Device> {
        let mut text = [0; 32];
        get_bus_id(text.as_mut_ptr(), text.len() as c_int, ordinal)?;
        let pci = CStr::from_bytes_until_nul(&text).unwrap().to_str().unwrap();
        let index = MACHINE.spec().gpus.iter().position(|gpu| gpu.pci.eq_ignore_ascii_case(pci));
        Ok(Device { ordinal, index: index.unwrap() })
    }

    pub fn arch(self) -> &'static str {
        &MACHINE.spec().gpus[self.index].arch
    }
}

/// Memory that kernels can reach.
pub struct Memory {
    pub address: usize,
    pub bytes: usize,
    is_on_host: bool,
    release: fn(usize) -> Result,
}

impl Memory {
    /// On the device, or silently in host memory if that fails.
    pub fn allocate(bytes: usize) -> Result<Memory> {
        if release() < (7, 0, 0) {
            let mut available = 0;
            get_memory_info(&mut available, &mut 0)?;
            if bytes > available {
                let text = format!("Memory not available to allocate buffer: {bytes}");
                return Err(Error::new("targets/gpu/hip.cpp", "allocate_gpu", text));
            }
        }
        let mut address = 0;
        if malloc(&mut address, bytes).is_ok() {
            return Ok(Memory { address, bytes, is_on_host: false, release: free });
        }
        MACHINE.log(Event::new("host_fallback").device(Device::current()?.index).bytes(bytes));
        Memory::pinned(bytes)
    }

    /// By a kernel, so that every copy that a test sees or forbids is the caller's own.
    pub fn upload(values: Vec<u8>) -> Result<Memory> {
        let memory = Memory::allocate(values.len())?;
        // SAFETY: the kernel's one buffer has the values' size.
        let write = move |host: *const *mut u8| unsafe {
            (*host).copy_from(values.as_ptr(), values.len());
        };
        launch(0, c"literal", &[memory.buffer(true)?], Box::new(write))?;
        synchronize_stream(0).map(|()| memory)
    }

    pub fn pinned(bytes: usize) -> Result<Memory> {
        let mut address = 0;
        host_malloc(&mut address, bytes, 0)?;
        Ok(Memory { address, bytes, is_on_host: true, release: free })
    }

    /// # Safety
    /// The range must stay mapped for as long as the result lives.
    pub unsafe fn register(address: usize, bytes: usize) -> Result<Memory> {
        host_register(address, bytes, REGISTER_MAPPED)?;
        Ok(Memory { address, bytes, is_on_host: true, release: host_unregister })
    }

    pub fn buffer(&self, is_written: bool) -> Result<Buffer> {
        let mut pointer = self.address;
        if self.is_on_host {
            get_device_pointer(&mut pointer, self.address, 0)?;
        }
        Ok(Buffer { pointer: pointer as _, bytes: self.bytes, is_written })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let _ = (self.release)(self.address);
    }
}

/// Gets a host address for each buffer, each time that the kernel runs.
type Work = Box<dyn Fn(*const *mut u8) + Send + Sync>;

pub fn launch(stream: usize, name: &CStr, buffers: &[Buffer], work: Work) -> Result {
    extern "C" fn run(context: *mut std::ffi::c_void, host: *const *mut u8) {
        let work = context.cast::<Work>();
        // SAFETY: the context is the box made below, and a null `host` comes once, and last.
        unsafe { if host.is_null() { drop(Box::from_raw(work)) } else { (*work)(host) } }
    }
    let context = Box::into_raw(Box::new(work));
    raw_launch(stream, name.as_ptr(), buffers.as_ptr(), buffers.len(), run, context)
}
