//! `OrtSessionOptions`, and the calls that bear on every session of the process.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use ort_sys::{OrtSessionOptions, OrtStatusPtr, OrtTrainingApi};

use super::Provider;
use crate::real;
use crate::registry::Registry;
use crate::status::catching;

pub static SESSIONS: Registry<SessionRequest> = Registry::new();

/// The first call that keeps every later session in process.
pub(super) static FOR_ALL: OnceLock<&str> = OnceLock::new();
pub(super) static HAS_PLUGIN: AtomicBool = AtomicBool::new(false);
static MAY_BE_SEEDED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Default)]
pub struct SessionRequest {
    pub(super) values: BTreeMap<String, c_int>,
    pub(super) entries: BTreeMap<String, String>,
    pub providers: Vec<Provider>,
}

impl SessionRequest {
    pub fn set(&mut self, name: &str, value: c_int) {
        self.values.insert(name.into(), value);
    }
}

pub fn keep_all_in_process(call: &'static str) {
    FOR_ALL.get_or_init(|| call);
}

pub fn note_plugin() {
    HAS_PLUGIN.store(true, Ordering::Relaxed);
}

pub fn may_be_seeded() -> bool {
    MAY_BE_SEEDED.load(Ordering::Relaxed)
}

/// Only a build for training has this table, and with it `SetSeed`.
pub unsafe extern "system" fn get_training_api(version: u32) -> *const OrtTrainingApi {
    // SAFETY: the entry's contract.
    let table = unsafe { entry!(GetTrainingApi)(version) };
    MAY_BE_SEEDED.fetch_or(!table.is_null(), Ordering::Relaxed);
    table
}

pub unsafe extern "system" fn create(out: *mut *mut OrtSessionOptions) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    catching(|| unsafe {
        ort!(CreateSessionOptions(out))?;
        SESSIONS.insert((*out).addr(), SessionRequest::default());
        Ok(())
    })
}

pub unsafe extern "system" fn clone(
    options: *const OrtSessionOptions,
    out: *mut *mut OrtSessionOptions,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    catching(|| unsafe {
        ort!(CloneSessionOptions(options, out))?;
        if let Some(asked) = SESSIONS.get(options.addr()) {
            SESSIONS.insert((*out).addr(), asked);
        }
        Ok(())
    })
}

pub unsafe extern "system" fn release(options: *mut OrtSessionOptions) {
    SESSIONS.remove(options.addr());
    // SAFETY: the entry's contract.
    unsafe { entry!(ReleaseSessionOptions)(options) }
}

pub unsafe extern "system" fn add_entry(
    options: *mut OrtSessionOptions,
    key: *const c_char,
    value: *const c_char,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    catching(|| unsafe {
        ort!(AddSessionConfigEntry(options, key, value))?;
        let (key, value) = (real::text(key).into(), real::text(value).into());
        SESSIONS.update(options.addr(), |asked| _ = asked.entries.insert(key, value));
        Ok(())
    })
}
