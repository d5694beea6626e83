//! Memory that is no NumPy array of ours: a GPU's, and the program's own.

use std::ptr;
use std::sync::Arc;

use pillion::raw::{self, Placement, dlpack};
use pillion::{DType, Device, DeviceBuffer};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arrays::dtype_named;
use crate::capsule;
use crate::errors::OrRaise;

/// A dense tensor at an address, and the object that keeps it there.
#[pyclass(frozen, module = "pillion._native")]
pub struct Placed {
    pub device: Option<Device>,
    address: usize,
    dtype: DType,
    shape: Vec<usize>,
    pub owner: Arc<Py<PyAny>>,
}

#[pyclass(frozen, module = "pillion._native")]
pub struct Listing(
    #[expect(dead_code, reason = "it keeps the memory registered")] pub raw::Listing,
);

/// What the daemon has allocated on a GPU.
#[pyclass(frozen, module = "pillion._native")]
pub struct DeviceMemory {
    // Dropped first, while the address is still this memory's.
    pub _listing: raw::Listing,
    pub buffer: DeviceBuffer,
    pub device: Device,
}

impl Placed {
    pub fn placement(&self) -> Placement<'_> {
        let pointer = ptr::with_exposed_provenance_mut(self.address);
        Placement { device: self.device.as_ref(), pointer, dtype: self.dtype, shape: &self.shape }
    }
}

#[pymethods]
impl Placed {
    #[new]
    fn new(
        py: Python<'_>,
        device: Option<&str>,
        address: usize,
        dtype: &str,
        shape: Vec<usize>,
        owner: Py<PyAny>,
    ) -> PyResult<Self> {
        let (device, dtype) =
            (device.map(Device::open).transpose().or_raise(py)?, dtype_named(dtype).or_raise(py)?);
        Ok(Self { device, address, dtype, shape, owner: Arc::new(owner) })
    }

    fn dlpack_device(&self) -> (i32, i32) {
        dlpack::device_code(self.device.as_ref()).into()
    }

    fn capsule<'py>(&self, py: Python<'py>, is_versioned: bool) -> PyResult<Bound<'py, PyAny>> {
        capsule::export(py, self.placement(), self.owner.clone(), is_versioned)
    }
}

#[pymethods]
impl DeviceMemory {
    #[getter]
    fn device(&self) -> String {
        raw::device_name(&self.device)
    }

    #[getter]
    fn address(&self) -> usize {
        self.buffer.as_ptr().expose_provenance()
    }

    fn write(&self, py: Python<'_>, bytes: &[u8]) -> PyResult<()> {
        py.detach(|| self.buffer.write(0, bytes)).or_raise(py)
    }

    fn read<'py>(&self, py: Python<'py>, len: usize) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &py.detach(|| self.buffer.read(0, len)).or_raise(py)?))
    }
}
