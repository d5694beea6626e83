//! HIP's hardware queues: four for each device and priority. A new stream gets the one that has the
//! fewest streams, and keeps it.

use std::env;
use std::ffi::c_int;

use crate::{Api, Gpu, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HardwareQueue {
    device: usize,
    priority: c_int,
    number: usize,
}

impl Gpu {
    /// `None` for CUDA, whose streams share nothing here.
    pub(crate) fn choose_queue(
        &self,
        state: &State,
        device: usize,
        priority: c_int,
    ) -> Option<HardwareQueue> {
        let setting = |name| env::var(name).ok()?.parse::<usize>().ok();
        let ignores_priority = setting("DEBUG_HIP_IGNORE_STREAM_PRIORITY")
            .map_or(!self.is_hip_before(10, 1), |value| value != 0);
        let priority = if ignores_priority { 0 } else { priority };
        let users = |queue: &HardwareQueue| {
            let live = state.streams.values().filter(|stream| !stream.is_destroyed);
            live.filter(|stream| stream.hardware_queue == Some(*queue)).count()
        };
        (0..setting("GPU_MAX_HW_QUEUES").unwrap_or(4))
            .map(|number| HardwareQueue { device, priority, number })
            .min_by_key(users)
            .filter(|_| self.api == Api::Hip)
    }
}
