//! A session's stream and memory on the stand-in CUDA driver. Contexts and streams are plain numbers here.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use libloading::Library;
use stand_in_machine::{Buffer, Event, Kernel};

use crate::{MACHINE, Result, failure};

const NON_BLOCKING: c_uint = 1;

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: it is the stand-in driver, which has no initialisers of note.
    unsafe { Library::new(MACHINE.folder().join("lib/libcuda.so.1")) }.ok()
});

macro_rules! import {
    ($($name:ident = $symbol:ident($($argument:ident: $kind:ty),*);)*) => {$(
        fn $name($($argument: $kind),*) -> Result {
            let symbol = stringify!($symbol);
            let library = LIBRARY.as_ref().ok_or_else(|| failure("Failed to load libcuda.so.1"))?;
            // SAFETY: the signature is the driver's, and the stand-in checks contexts and streams.
            let code = unsafe {
                library.get::<unsafe extern "C" fn($($kind),*) -> c_int>(symbol).unwrap()($($argument),*)
            };
            if code == 0 { Ok(()) } else { Err(failure(format!("CUDA failure {code}: {symbol}"))) }
        }
    )*};
}

import! {
    init = cuInit(flags: c_uint);
    get_device_count = cuDeviceGetCount(count: &mut c_int);
    get_device = cuDeviceGet(device: &mut c_int, ordinal: c_int);
    get_bus_id = cuDeviceGetPCIBusId(text: *mut u8, room: c_int, device: c_int);
    retain_context = cuDevicePrimaryCtxRetain(context: &mut usize, device: c_int);
    set_context = cuCtxSetCurrent(context: usize);
    create_stream = cuStreamCreate(stream: &mut usize, flags: c_uint);
    destroy_stream = cuStreamDestroy_v2(stream: usize);
    synchronize_stream = cuStreamSynchronize(stream: usize);
    synchronize_device = cuCtxSynchronize();
    get_capture_status = cuStreamIsCapturing(stream: usize, status: &mut c_uint);
    allocate = cuMemAlloc_v2(address: &mut usize, bytes: usize);
    free = cuMemFree_v2(address: usize);
    allocate_host = cuMemHostAlloc(address: &mut usize, bytes: usize, flags: c_uint);
    free_host = cuMemFreeHost(address: usize);
    copy = cuMemcpyAsync(to: usize, from: usize, bytes: usize, stream: usize);
    launch = stand_in_launch(
        stream: usize,
        name: *const c_char,
        buffers: *const Buffer,
        count: usize,
        run: Kernel,
        context: *mut Work
    );
}

pub fn device_count() -> Result<usize> {
    let mut count = 0;
    init(0).and_then(|()| get_device_count(&mut count)).map(|()| count as usize)
}

pub struct Stream {
    pub ordinal: c_int,
    /// In the machine's list of GPUs.
    device_index: usize,
    context: usize,
    stream: usize,
    is_owned: bool,
}

/// Gets a host address for each buffer, each time that the kernel runs.
pub type Work = Box<dyn Fn(*const *mut u8) + Send + Sync>;

pub struct Memory {
    pub address: usize,
    bytes: usize,
    context: usize,
    release: fn(usize) -> Result,
}

impl Stream {
    pub fn new(ordinal: c_int, user_stream: Option<usize>) -> Result<Stream> {
        let (mut device, mut context, mut text) = (0, 0, [0; 32]);
        init(0)?;
        get_device(&mut device, ordinal)?;
        get_bus_id(text.as_mut_ptr(), text.len() as c_int, device)?;
        let pci = CStr::from_bytes_until_nul(&text).unwrap().to_str().unwrap();
        let index = MACHINE.spec().gpus.iter().position(|gpu| gpu.pci.eq_ignore_ascii_case(pci));
        // The CUDA runtime keeps the primary context for as long as the process lives.
        retain_context(&mut context, device)?;
        set_context(context)?;
        // The real provider does this before it asks for the device's properties.
        synchronize_device()?;
        let (mut stream, is_owned) = (user_stream.unwrap_or(0), user_stream.is_none());
        if is_owned {
            create_stream(&mut stream, NON_BLOCKING)?;
        }
        Ok(Stream { ordinal, device_index: index.unwrap(), context, stream, is_owned })
    }

    /// The start of a log entry.
    pub fn event(&self, point: &str) -> Event {
        Event { stream: Some(self.stream), ..Event::new(point).device(self.device_index) }
    }

    /// Switches the thread to this device, as the calls below need.
    pub fn enter(&self) -> Result {
        set_context(self.context)
    }

    pub fn launch(&self, name: &CStr, buffers: &[Buffer], work: Work) -> Result {
        extern "C" fn run(context: *mut c_void, host: *const *mut u8) {
            let work = context.cast::<Work>();
            // SAFETY: the context is the box made below, and a null `host` comes once, and last.
            unsafe { if host.is_null() { drop(Box::from_raw(work)) } else { (*work)(host) } }
        }
        let context = Box::into_raw(Box::new(work));
        launch(self.stream, name.as_ptr(), buffers.as_ptr(), buffers.len(), run, context)
    }

    /// All of `from`.
    pub fn copy(&self, to: &Memory, from: &Memory) -> Result {
        copy(to.address, from.address, from.bytes, self.stream)
    }

    pub fn wait(&self) -> Result {
        synchronize_stream(self.stream)
    }

    pub fn is_capturing(&self) -> Result<bool> {
        let mut status = 0;
        get_capture_status(self.stream, &mut status).map(|()| status != 0)
    }

    pub fn allocate(&self, bytes: usize) -> Result<Memory> {
        let mut address = 0;
        allocate(&mut address, bytes)?;
        Ok(Memory { address, bytes, context: self.context, release: free })
    }

    pub fn allocate_pinned(&self, bytes: usize) -> Result<Memory> {
        let mut address = 0;
        allocate_host(&mut address, bytes, 0)?;
        Ok(Memory { address, bytes, context: self.context, release: free_host })
    }
}

impl Memory {
    pub fn buffer(&self, is_written: bool) -> Buffer {
        Buffer { pointer: self.address as _, bytes: self.bytes, is_written }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let _ = set_context(self.context).and_then(|()| (self.release)(self.address));
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_owned {
            let _ = set_context(self.context).and_then(|()| destroy_stream(self.stream));
        }
    }
}
