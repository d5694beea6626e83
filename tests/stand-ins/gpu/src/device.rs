//! Which GPUs a process sees, and which one each of its threads is on.

use std::cell::Cell;
use std::env;
use std::ffi::c_int;

use stand_in_machine::{Event, GpuSpec};

use crate::{Api, Error, Gpu, Result, block};

const SCHEDULE_MASK: u32 = 7;
const BLOCKING_SYNC: u32 = 4;

thread_local!(static CURRENT_ORDINAL: Cell<Option<c_int>> = const { Cell::new(None) });

/// The list ends at the first entry that names no GPU.
pub fn visible(api: Api, installed: usize) -> Vec<usize> {
    let for_hip = env::var("HIP_VISIBLE_DEVICES").ok().filter(|_| api == Api::Hip);
    match for_hip.or_else(|| env::var("CUDA_VISIBLE_DEVICES").ok()) {
        Some(list) => list
            .split(',')
            .map_while(|entry| entry.trim().parse().ok().filter(|&device| device < installed))
            .collect(),
        None => (0..installed).collect(),
    }
}

impl Gpu {
    pub fn count(&self) -> c_int {
        self.visible.len() as c_int
    }

    pub fn spec(&self, ordinal: c_int) -> Result<&GpuSpec> {
        Ok(&self.machine.spec().gpus[self.device(ordinal)?])
    }

    pub fn set_current(&self, ordinal: Option<c_int>) -> Result {
        ordinal.map(|ordinal| self.device(ordinal)).transpose()?;
        CURRENT_ORDINAL.set(ordinal);
        Ok(())
    }

    /// A new thread starts on HIP's first device, but with no CUDA context.
    pub fn current_ordinal(&self) -> Result<c_int> {
        CURRENT_ORDINAL.get().or((self.api == Api::Hip).then_some(0)).ok_or(Error::InvalidContext)
    }

    /// They choose how the host waits, which makes no difference here.
    pub fn set_flags(&self, ordinal: c_int, flags: u32) -> Result {
        let detail = match flags & SCHEDULE_MASK {
            BLOCKING_SYNC => "blocking_sync".to_owned(),
            0..=2 => flags.to_string(),
            _ => return Err(Error::InvalidValue),
        };
        let event = Event::new("device_flags").device(self.device(ordinal)?).detail(detail);
        self.pass(event, Error::InvalidValue)
    }

    /// The current device's free and total bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let device = self.current()?;
        let total = self.machine.spec().gpus[device].memory;
        Ok((total - block::bytes_in_use(&self.machine, device), total))
    }

    pub(crate) fn device(&self, ordinal: c_int) -> Result<usize> {
        self.visible.get(ordinal as usize).copied().ok_or(Error::InvalidDevice)
    }

    pub(crate) fn current(&self) -> Result<usize> {
        self.device(self.current_ordinal()?)
    }
}
