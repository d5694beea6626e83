//! `OrtRunOptions`.

use std::ffi::c_char;

use ort_sys::{OrtRunOptions, OrtStatusPtr};

use crate::registry::Registry;
use crate::status::{Result, Status, catching};
use crate::{real, rules};

pub static RUNS: Registry<RunRequest> = Registry::new();

#[derive(Clone, Default)]
pub struct RunRequest {
    pub is_terminated: bool,
    obstacle: Option<String>,
}

impl RunRequest {
    pub fn set(&mut self, name: &str) {
        self.check("run_options", name);
    }

    fn check(&mut self, rule: &str, name: &str) {
        if !rules::lists(rule, name) {
            self.obstacle = Some(rules::cannot_honour(name));
        }
    }
}

/// Why a shared model cannot run with these options, if it cannot.
pub fn obstacle(options: *const OrtRunOptions) -> Result<Option<String>> {
    if options.is_null() {
        return Ok(None);
    }
    match RUNS.get(options.addr()) {
        None => Ok(Some(super::UNSEEN.into())),
        Some(asked) if asked.is_terminated => {
            Err(Status::failed("Exiting due to terminate flag being set to true."))
        }
        Some(asked) => Ok(asked.obstacle),
    }
}

pub unsafe extern "system" fn create(out: *mut *mut OrtRunOptions) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    catching(|| unsafe {
        ort!(CreateRunOptions(out)).map(|()| RUNS.insert((*out).addr(), RunRequest::default()))
    })
}

pub unsafe extern "system" fn release(options: *mut OrtRunOptions) {
    RUNS.remove(options.addr());
    // SAFETY: the entry's contract.
    unsafe { entry!(ReleaseRunOptions)(options) }
}

pub unsafe extern "system" fn add_entry(
    options: *mut OrtRunOptions,
    key: *const c_char,
    value: *const c_char,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    catching(|| unsafe {
        ort!(AddRunConfigEntry(options, key, value))?;
        RUNS.update(options.addr(), |asked| asked.check("run_entries", &real::text(key)));
        Ok(())
    })
}
