//! A session's stream on the stand-in CUDA driver. Contexts and streams are plain numbers here.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::{Arc, LazyLock};

use libloading::Library;
use parking_lot::Mutex;
use stand_in_machine::{Buffer, Kernel};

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
    launch = stand_in_launch(
        stream: usize,
        name: *const c_char,
        buffers: *const Buffer,
        count: usize,
        run: Kernel,
        context: *const Slot
    );
}

pub fn device_count() -> Result<usize> {
    let mut count = 0;
    init(0).and_then(|()| get_device_count(&mut count)).map(|()| count as usize)
}

pub struct Stream {
    pub ordinal: c_int,
    /// In the machine's list of GPUs.
    pub device_index: usize,
    context: usize,
    stream: usize,
    is_owned: bool,
}

/// Gets a host address for each buffer.
type Work<'a> = &'a mut dyn FnMut(*const *mut u8);
type Slot<'a> = Mutex<Option<Work<'a>>>;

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
        let (mut stream, is_owned) = (user_stream.unwrap_or(0), user_stream.is_none());
        if is_owned {
            create_stream(&mut stream, NON_BLOCKING)?;
        }
        Ok(Stream { ordinal, device_index: index.unwrap(), context, stream, is_owned })
    }

    /// Switches the thread to this device, and waits while the stream's own thread does the work.
    ///
    /// # Safety
    /// The work must be fit to run on another thread while this one waits.
    pub unsafe fn compute(&self, buffers: &[Buffer], work: Work) -> Result {
        extern "C" fn run(context: *mut c_void, host: *const *mut u8) {
            let slot = context.cast::<Slot>();
            // SAFETY: the context is the reference given up below, and a null `host` comes last.
            unsafe {
                if host.is_null() {
                    drop(Arc::from_raw(slot));
                } else if let Some(work) = (*slot).lock().as_mut() {
                    work(host);
                }
            }
        }
        set_context(self.context)?;
        #[expect(clippy::arc_with_non_send_sync, reason = "the caller's promise")]
        let slot = Arc::new(Mutex::new(Some(work)));
        let (name, context) = (c"onnxruntime".as_ptr(), Arc::into_raw(slot.clone()));
        let outcome = launch(self.stream, name, buffers.as_ptr(), buffers.len(), run, context)
            .and_then(|()| synchronize_stream(self.stream));
        // After a failed wait the kernel may be yet to come, but the work is only borrowed.
        *slot.lock() = None;
        outcome
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_owned {
            let _ = set_context(self.context).and_then(|()| destroy_stream(self.stream));
        }
    }
}
