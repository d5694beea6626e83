//! `pillion._native`. The package in `python/` is the public face, and converts whatever this
//! half does not take as it is.
//!
//! A call that can read the socket runs without the GIL, also where it does not block: a reply
//! lets go of Python objects under the connection's lock, and their finalisers must not run there.

mod arrays;
mod batch;
mod calls;
mod capsule;
mod client;
mod errors;
mod gpus;
mod memory;
mod model;
mod out;
mod parameters;
mod provider;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    pillion::raw::interrupt_waits_with(errors::run_signal_handlers);
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(gpus::device_at, module)?)?;
    module.add_function(wrap_pyfunction!(gpus::device_name, module)?)?;
    module.add_function(wrap_pyfunction!(gpus::order_after, module)?)?;
    module.add_function(wrap_pyfunction!(gpus::synchronize, module)?)?;
    module.add_function(wrap_pyfunction!(parameters::request_parameters, module)?)?;
    module.add_class::<arrays::Strings>()?;
    module.add_class::<batch::BatchMemory>()?;
    module.add_class::<calls::Pending>()?;
    module.add_class::<calls::Prepared>()?;
    module.add_class::<calls::Stream>()?;
    module.add_class::<capsule::Foreign>()?;
    module.add_class::<client::Client>()?;
    module.add_class::<memory::DeviceMemory>()?;
    module.add_class::<memory::DeviceOutput>()?;
    module.add_class::<memory::Listing>()?;
    module.add_class::<memory::Placed>()?;
    module.add_class::<model::Model>()?;
    module.add_class::<provider::Provider>()
}
