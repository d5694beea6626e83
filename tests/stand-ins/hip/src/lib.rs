//! Loaded in place of `libamdhip64`, it behaves like the ROCm release that the machine names.
//!
//! Each function has its signature from `hip_runtime_api.h`, with `usize` for handles and for
//! addresses that it does not itself follow. The safety rules are those of the real functions.

mod device;
mod errors;
mod fat_binary;
mod graphs;
mod kernels;
mod memory;
mod sharing;
mod streams;
#[cfg(test)]
mod tests;
mod unsupported;

use std::cell::Cell;
use std::sync::LazyLock;

use stand_in_gpu::{Api, Error, Gpu, Result, Status, status};

static GPU: LazyLock<Gpu> = LazyLock::new(|| Gpu::new(Api::Hip));

thread_local!(static LAST_ERROR: Cell<Status> = const { Cell::new(0) });

fn call(body: impl FnOnce(&'static Gpu) -> Result) -> Status {
    let result = GPU.enter().and_then(|()| body(&GPU));
    // Before 7.0, a success wipes out the error of the call before it.
    if result.is_err_and(|error| error != Error::NotReady) || GPU.is_hip_before(7, 0) {
        LAST_ERROR.set(status(result));
    }
    status(result)
}
