//! A session whose model the daemon runs.
//!
//! The program's handle is a real session of the model's [`skeleton`]. So ONNX Runtime itself says
//! what the inputs, outputs and metadata are, and any entry that we do not replace gets a valid
//! object.

mod connection;
pub mod create;
pub mod describe;
mod proto;
pub mod shared_model;
mod skeleton;
mod source;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ort_sys::{OrtEnv, OrtRunOptions, OrtSession, OrtSessionOptions};
use pillion::{BatchReason, Stats};
use pillion_memory::sync::Mutex;

use self::shared_model::SharedModel;
use self::source::Source;
use crate::options::{self, GpuRequest};
use crate::real::Owned;
use crate::registry::Registry;
use crate::status::Result;
use crate::summary;

const SET_SEED: &str = "it draws random numbers, and the program may have called SetSeed";

/// By the address of the skeleton's session. Those that were in process from the start are not here.
pub static SHARED: Registry<Arc<Session>> = Registry::new();

pub struct Session {
    /// `None` once it has left the daemon, or has been released.
    model: Mutex<Option<Arc<SharedModel>>>,
    source: Arc<Source>,
    pub gpu: GpuRequest,
    /// Until the first run that the CPU answers in its place.
    expects_gpu: AtomicBool,
    draws: bool,
    /// The skeleton has these, and then one for each weight.
    inputs: usize,
    lacks_overridable_weights: bool,
    /// The inputs that are declared so, and whether the daemon takes `[1]` for each.
    pub scalars: Vec<(String, bool)>,
    pub skeleton: Owned<OrtSession>,
    /// For what a shared model cannot do. It is opened at its first use.
    copy: Mutex<Option<Owned<OrtSession>>>,
    /// An empty model on the program's providers, which has their allocators.
    on_providers: Mutex<Option<Owned<OrtSession>>>,
    options: Owned<OrtSessionOptions>,
    /// It is last, since it must outlive the sessions.
    env: Owned<OrtEnv>,
}

/// Where a run goes.
pub enum Route {
    Daemon(Arc<SharedModel>),
    InProcess(String),
}

impl Session {
    pub fn route(&self, options: *const OrtRunOptions, inputs: usize) -> Result<Route> {
        let Some(model) = self.model.lock().clone() else {
            return Ok(Route::InProcess("it has left the daemon".into()));
        };
        let obstacle = options::run::obstacle(options)?;
        Ok(if let Some(reason) = obstacle {
            Route::InProcess(reason)
        } else if self.draws && options::may_be_seeded() {
            Route::InProcess(SET_SEED.into())
        } else if inputs != self.inputs {
            // More may be initializers to override, and fewer may do for some outputs.
            let expected = self.inputs;
            Route::InProcess(format!(
                "a shared model takes its {expected} inputs, and got {inputs}"
            ))
        } else {
            Route::Daemon(model)
        })
    }

    /// The copy in process, which lives as long as `self`. Only the first reason is told.
    pub fn copy(&self, reason: &str) -> Result<*mut OrtSession> {
        let mut copy = self.copy.lock();
        if let Some(copy) = &*copy {
            return Ok(copy.as_ptr());
        }
        let opened = self.source.open(&self.env, &self.options)?;
        summary::not_shared(self.source.label(), reason);
        Ok(copy.insert(opened).as_ptr())
    }

    /// The same, and it has every run from now on.
    pub fn leave_daemon(&self, reason: &str) -> Result<*mut OrtSession> {
        self.copy(reason).inspect(|_| self.drop_model())
    }

    fn drop_model(&self) {
        let _model = self.model.lock().take();
    }

    pub fn check_device(&self, stats: &Stats) {
        let has_run = !matches!(stats.batch_reason, BatchReason::Cached | BatchReason::Empty);
        if let Some(provider) = &self.gpu.provider
            && has_run
            && stats.device.is_none()
            && self.expects_gpu.swap(false, Ordering::Relaxed)
        {
            let model = self.source.label();
            summary::warn(format!(
                "{model} runs on the CPU, and not on {provider}; `pillion status` says why"
            ));
        }
    }
}
