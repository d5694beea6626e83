//! Loaded in place of `libcuda`, it offers the driver API over the simulated GPUs.
//!
//! Each function has its signature from `cuda.h`, with `usize` for handles and for addresses that
//! it does not itself follow. The safety rules are those of the real functions.

mod device;
mod errors;
mod graphs;
mod memory;
mod sharing;
mod streams;
#[cfg(test)]
mod tests;

use std::sync::OnceLock;

use stand_in_gpu::{Api, Error, Gpu, Result, Status, status};

static GPU: OnceLock<Gpu> = OnceLock::new();

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Status {
    match flags {
        0 => status(GPU.get_or_init(|| Gpu::new(Api::Cuda)).enter()),
        _ => Error::InvalidValue as Status,
    }
}

fn call(body: impl FnOnce(&'static Gpu) -> Result) -> Status {
    let gpu = GPU.get().ok_or(Error::NotInitialized);
    status(gpu.and_then(|gpu| gpu.enter().and_then(|()| body(gpu))))
}

fn call_in_context(body: impl FnOnce(&'static Gpu) -> Result) -> Status {
    call(|gpu| gpu.current_ordinal().and_then(|_| body(gpu)))
}
