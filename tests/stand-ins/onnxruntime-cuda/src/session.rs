//! Remembers which session options ask for CUDA, and gives the sessions made from them a stream.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::sync::Arc;

use ort_sys::{OrtCUDAProviderOptionsV2, OrtEnv, OrtSession, OrtSessionOptions, OrtStatusPtr};
use parking_lot::Mutex;
use stand_in_machine::Event;

use crate::driver::Stream;
use crate::options::Options;
use crate::{REAL, Result, check, pass, status};

/// Both by the address of the real object.
static PROVIDERS: Mutex<BTreeMap<usize, Options>> = Mutex::new(BTreeMap::new());
static STREAMS: Mutex<BTreeMap<usize, Arc<Stream>>> = Mutex::new(BTreeMap::new());

/// `None` for a CPU session.
pub fn stream(session: *const OrtSession) -> Option<Arc<Stream>> {
    STREAMS.lock().get(&session.addr()).cloned()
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
        check((REAL.CreateSession)(environment, path, options, out)).map(|()| *out)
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
        check((REAL.CreateSessionFromArray)(environment, model, length, options, out))
            .map(|()| *out)
    }))
}

pub unsafe extern "system" fn release(session: *mut OrtSession) {
    let _stream = STREAMS.lock().remove(&session.addr());
    // SAFETY: the argument is that of the real call.
    unsafe { (REAL.ReleaseSession)(session) }
}

fn create(
    options: *const OrtSessionOptions,
    create_real: impl FnOnce() -> Result<*mut OrtSession>,
) -> Result {
    let Some(provider) = provider(options) else { return create_real().map(drop) };
    let stream = Stream::new(provider.device(), provider.user_stream())?;
    pass(Event::new("create_session").device(stream.device_index).detail(provider.describe()))?;
    let session = create_real()?;
    STREAMS.lock().insert(session.addr(), Arc::new(stream));
    Ok(())
}
