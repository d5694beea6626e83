//! Which GPUs a process sees, and which one each of its threads is on.

use std::cell::Cell;
use std::env;
use std::ffi::c_int;

use stand_in_machine::{Event, GpuSpec};

use crate::{Api, Error, Gpu, Result, State, block};

const SCHEDULE_MASK: u32 = 7;
const BLOCKING_SYNC: u32 = 4;

thread_local!(static CURRENT_ORDINAL: Cell<Option<c_int>> = const { Cell::new(None) });

/// ROCr filters first, and HIP counts in what that leaves. To HIP, an empty list is none at all.
pub fn visible(api: Api, installed: usize) -> Vec<usize> {
    let (all, list) = ((0..installed).collect(), |name| env::var(name).ok());
    match api {
        Api::Cuda => filter(all, list("CUDA_VISIBLE_DEVICES")),
        Api::Hip => {
            let lists = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"].map(list);
            let own = lists.into_iter().flatten().find(|list| !list.is_empty());
            filter(filter(all, list("ROCR_VISIBLE_DEVICES")), own)
        }
    }
}

/// The list ends at the first entry that names no GPU.
fn filter(devices: Vec<usize>, list: Option<String>) -> Vec<usize> {
    let Some(list) = list else { return devices };
    let named = |entry: &str| devices.get(entry.trim().parse::<usize>().ok()?).copied();
    list.split(',').map_while(named).collect()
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

    /// They choose how all of the process's threads wait for that device.
    pub fn set_flags(&self, ordinal: c_int, flags: u32) -> Result {
        let detail = match flags & SCHEDULE_MASK {
            BLOCKING_SYNC => "blocking_sync".to_owned(),
            0..=2 => flags.to_string(),
            _ => return Err(Error::InvalidValue),
        };
        let device = self.device(ordinal)?;
        self.pass(Event::new("device_flags").device(device).detail(detail), Error::InvalidValue)?;
        match flags & SCHEDULE_MASK {
            BLOCKING_SYNC => self.state.lock().blocking_sync.insert(device),
            _ => self.state.lock().blocking_sync.remove(&device),
        };
        Ok(())
    }

    pub(crate) fn log_spin(&self, state: &State, device: usize, wait: &str) {
        if self.api == Api::Hip && !state.blocking_sync.contains(&device) {
            self.machine.log(Event::new("spin").device(device).detail(wait));
        }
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
