//! Calls whichever driver a GPU has.

use pillion_memory::Error;
use pillion_memory::device::{self, Api, Gpu, Outcome};

use crate::cuda::Cuda;
use crate::driver::Driver;
use crate::hip::Hip;

pub fn with_driver<T>(gpu: Gpu, call: impl FnOnce(&dyn Driver) -> Outcome<T>) -> Result<T, Error> {
    match gpu.description().api {
        Api::Cuda => gpu.call(|| call(&Cuda(gpu))),
        Api::Hip => {
            let runtime = device::hip::runtime();
            let hip = Hip(runtime.map_err(|reason| Error::NoGpu { maker: "AMD", reason })?);
            gpu.call(|| call(&hip))
        }
    }
}

/// Gives something back to the driver, where no request waits for that.
pub fn release(gpu: Gpu, call: impl FnOnce(&dyn Driver) -> Outcome + Send + 'static) {
    device::release(move || drop(with_driver(gpu, call)));
}

/// From now on, a thread that waits for `gpu` sleeps. By default the drivers spin.
pub fn sleep_in_waits(gpu: Gpu) -> Result<(), Error> {
    with_driver(gpu, |driver| driver.sleep_in_waits())
}
