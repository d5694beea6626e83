//! The GPUs that this process sees, and their streams.

use std::ptr;

use pillion::raw::Copier;
use pillion::{Device, raw};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::OrRaise;

/// The name that its tensors give, such as "cuda:0" for "cuda".
#[pyfunction]
pub fn device_name(py: Python<'_>, device: &str) -> PyResult<String> {
    Ok(raw::device_name(&Device::open(device).or_raise(py)?))
}

#[pyfunction]
pub fn device_at(py: Python<'_>, address: usize) -> PyResult<String> {
    Ok(raw::device_name(&raw::device_at(address).or_raise(py)?))
}

/// Waits for all of this process's work on the GPU first.
#[pyfunction]
pub fn download<'py>(
    py: Python<'py>,
    device: &str,
    address: usize,
    len: usize,
) -> PyResult<Bound<'py, PyBytes>> {
    let source = || ptr::with_exposed_provenance(address);
    // SAFETY: the Python side passes the memory of a dense tensor that it keeps meanwhile.
    let fetch = || unsafe { Copier::new(&Device::open(device)?)?.fetch_from(source(), len) };
    Ok(PyBytes::new(py, &py.detach(fetch).or_raise(py)?))
}

#[pyfunction]
pub fn order_after(py: Python<'_>, device: &str, stream: usize, other: usize) -> PyResult<()> {
    // SAFETY: the Python side passes default streams, or those that the program vouches for.
    py.detach(|| unsafe { raw::order_after(&Device::open(device)?, stream, other) }).or_raise(py)
}

#[pyfunction]
pub fn synchronize(py: Python<'_>, device: &str) -> PyResult<()> {
    py.detach(|| raw::synchronize(&Device::open(device)?)).or_raise(py)
}
