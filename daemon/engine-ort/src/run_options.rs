//! One context's options for its runs, through which another thread can stop them.

use ort::session::RunOptions;
use parking_lot::Mutex;
use pillion_engine::Interrupt;
use pillion_protocol::{Error, Result};

use crate::status::ort_error;

pub struct RunControl {
    pub waiting: RunOptions,
    /// With these, a run returns once its work is in the stream.
    pub not_waiting: RunOptions,
    reason: Mutex<Option<Error>>,
}

impl RunControl {
    pub fn new() -> Result<Self> {
        let [waiting, not_waiting] = [(); 2].map(|()| RunOptions::new().map_err(ort_error));
        let mut not_waiting = not_waiting?;
        not_waiting.disable_device_sync().map_err(ort_error)?;
        Ok(Self { waiting: waiting?, not_waiting, reason: Mutex::default() })
    }

    pub fn reason_to_stop(&self) -> Option<Error> {
        self.reason.lock().clone()
    }
}

impl Interrupt for RunControl {
    fn set(&self, reason: Option<Error>) {
        let set = if reason.is_some() { RunOptions::terminate } else { RunOptions::unterminate };
        *self.reason.lock() = reason;
        // Neither call can fail.
        let _ = [&self.waiting, &self.not_waiting].map(set);
    }
}
