//! `pillion._native`. The package in `python/` is the public face, and converts whatever this
//! half does not take as it is.
//!
//! A call that can read the socket runs without the GIL, also where it does not block: a reply
//! lets go of Python objects under the connection's lock, and their finalisers must not run there.

mod answer;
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
mod session;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        arrays::Strings,
        batch::BatchMemory,
        calls::{Pending, Prepared, Stream},
        capsule::Foreign,
        client::Client,
        gpus::{device_at, device_name, download, order_after, synchronize},
        memory::{DeviceMemory, DeviceOutput, Listing, Placed},
        model::{Mode, Model},
        parameters::request_parameters,
        provider::Provider,
        session::Session,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        pillion::raw::interrupt_waits_with(crate::errors::run_signal_handlers);
        Ok(())
    }
}
