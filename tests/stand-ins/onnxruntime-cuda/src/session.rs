//! Remembers which session options ask for CUDA, and gives the sessions made from them a stream
//! and scratch memory.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::{fs, ptr, slice};

use ort_sys::{
    OrtAllocator, OrtCUDAProviderOptionsV2, OrtEnv, OrtMemoryInfo, OrtSession, OrtSessionOptions,
    OrtStatusPtr,
};
use parking_lot::Mutex;

use crate::call::Contents;
use crate::driver::Stream;
use crate::hazards::Hazards;
use crate::options::Options;
use crate::scratch::Scratch;
use crate::{REAL, Result, check, pass, status};

/// Both by the address of the real object.
static PROVIDERS: Mutex<BTreeMap<usize, Options>> = Mutex::new(BTreeMap::new());
static SESSIONS: Mutex<BTreeMap<usize, Arc<Session>>> = Mutex::new(BTreeMap::new());

pub struct Session {
    pub scratch: Mutex<Scratch>,
    pub stream: Stream,
    pub real: Arc<RealSession>,
    pub hazards: Hazards,
    /// How many have succeeded, by their shapes.
    pub runs: Mutex<BTreeMap<String, usize>>,
    /// For a model with unrecorded work, what a capture freezes.
    pub last_outputs: Option<Arc<Mutex<Contents>>>,
}

/// Kernels share it, so that a replay of a released session fails on its memory and not on this.
pub struct RealSession(usize);

impl RealSession {
    pub fn as_ptr(&self) -> *mut OrtSession {
        self.0 as _
    }
}

impl Drop for RealSession {
    fn drop(&mut self) {
        // SAFETY: its caller has released it, and so has each kernel.
        unsafe { (REAL.ReleaseSession)(self.as_ptr()) }
    }
}

/// `None` for a CPU session.
pub fn find(session: *const OrtSession) -> Option<Arc<Session>> {
    SESSIONS.lock().get(&session.addr()).cloned()
}

fn provider(options: *const OrtSessionOptions) -> Option<Options> {
    PROVIDERS.lock().get(&options.addr()).cloned()
}

pub unsafe extern "system" fn append_provider(
    options: *mut OrtSessionOptions,
    provider: *const OrtCUDAProviderOptionsV2,
) -> OrtStatusPtr {
    // SAFETY: provider options come from `options::create`.
    PROVIDERS.lock().insert(options.addr(), unsafe { &*provider.cast::<Options>() }.clone());
    status(Ok(()))
}

pub unsafe extern "system" fn clone_options(
    options: *const OrtSessionOptions,
    out: *mut *mut OrtSessionOptions,
) -> OrtStatusPtr {
    // SAFETY: the arguments are those of the real call, which sets `out` if it succeeds.
    let copy = unsafe { check((REAL.CloneSessionOptions)(options, out)).map(|()| (*out).addr()) };
    let provider = provider(options);
    status(copy.map(|copy| PROVIDERS.lock().extend(provider.map(|provider| (copy, provider)))))
}

pub unsafe extern "system" fn release_options(options: *mut OrtSessionOptions) {
    PROVIDERS.lock().remove(&options.addr());
    // SAFETY: the argument is that of the real call.
    unsafe { (REAL.ReleaseSessionOptions)(options) }
}

pub unsafe extern "system" fn create_from_file(
    environment: *const OrtEnv,
    path: *const c_char,
    options: *const OrtSessionOptions,
    out: *mut *mut OrtSession,
) -> OrtStatusPtr {
    // SAFETY: the arguments are those of the real call, which sets `out` if it succeeds.
    status(create(options, || unsafe {
        check((REAL.CreateSession)(environment, path, options, out))?;
        let model = fs::read(OsStr::from_bytes(CStr::from_ptr(path).to_bytes()));
        Ok((*out, Hazards::of(&model.unwrap_or_default())))
    }))
}

pub unsafe extern "system" fn create_from_array(
    environment: *const OrtEnv,
    model: *const c_void,
    length: usize,
    options: *const OrtSessionOptions,
    out: *mut *mut OrtSession,
) -> OrtStatusPtr {
    // SAFETY: the arguments are those of the real call, which sets `out` if it succeeds.
    status(create(options, || unsafe {
        check((REAL.CreateSessionFromArray)(environment, model, length, options, out))?;
        Ok((*out, Hazards::of(slice::from_raw_parts(model.cast(), length))))
    }))
}

pub unsafe extern "system" fn release(session: *mut OrtSession) {
    let on_device = SESSIONS.lock().remove(&session.addr());
    if on_device.is_none() {
        drop(RealSession(session as usize));
    }
}

/// A session on CUDA has one for any memory. It gives the host's, so it is only good to hold.
pub unsafe extern "system" fn create_allocator(
    session: *const OrtSession,
    mut memory: *const OrtMemoryInfo,
    out: *mut *mut OrtAllocator,
) -> OrtStatusPtr {
    // SAFETY: the arguments are those of the real call, and the default allocator lives for ever.
    let mut create = || unsafe {
        if find(session).is_some() {
            let mut host = ptr::null_mut();
            check((REAL.GetAllocatorWithDefaultOptions)(&mut host))?;
            check((REAL.AllocatorGetInfo)(host, &mut memory))?;
        }
        check((REAL.CreateAllocator)(session, memory, out))
    };
    status(create())
}

fn create(
    options: *const OrtSessionOptions,
    create_real: impl FnOnce() -> Result<(*mut OrtSession, Hazards)>,
) -> Result {
    let Some(provider) = provider(options) else { return create_real().map(drop) };
    let stream = Stream::new(provider.device(), provider.user_stream())?;
    pass(stream.event("create_session").detail(provider.describe()))?;
    let (address, hazards) = create_real()?;
    let session = Session {
        real: Arc::new(RealSession(address as usize)),
        scratch: Mutex::new(Scratch::new(&stream, hazards.has_host_buffer)?),
        stream,
        hazards,
        runs: Mutex::default(),
        last_outputs: hazards.has_unrecorded_work.then(Arc::default),
    };
    SESSIONS.lock().insert(address.addr(), Arc::new(session));
    Ok(())
}
