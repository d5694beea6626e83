//! Memory that is no NumPy array of ours: a GPU's, and the program's own.

use std::ptr;
use std::sync::Arc;

use pillion::raw::{self, Placement, dlpack};
use pillion::{DType, Device, DeviceBuffer, DeviceTensor};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arrays::dtype_named;
use crate::capsule;
use crate::errors::OrRaise;

/// A tensor at an address, and the object that keeps it there.
#[pyclass(frozen, module = "pillion._native")]
pub struct Placed {
    pub device: Option<Device>,
    address: usize,
    dtype: DType,
    shape: Vec<usize>,
    /// In bytes, unless it is dense and row-major.
    pub strides: Option<Vec<isize>>,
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

/// An output that stayed on a GPU.
#[pyclass(frozen, module = "pillion._native")]
pub struct DeviceOutput(DeviceTensor);

impl DeviceOutput {
    /// As the package's `DeviceTensor`.
    pub fn wrap(py: Python<'_>, tensor: DeviceTensor) -> PyResult<Bound<'_, PyAny>> {
        let (device, address) =
            (raw::device_name(&tensor.device()), tensor.as_ptr().expose_provenance());
        let (dtype, shape) = (tensor.dtype().name(), tensor.shape().to_vec());
        let arguments = (device, address, dtype, shape, Self(tensor));
        py.import("pillion._device")?.call_method1("DeviceTensor", arguments)
    }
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
    #[pyo3(signature = (device, address, dtype, shape, owner, strides = None))]
    fn new(
        py: Python<'_>,
        device: Option<&str>,
        address: usize,
        dtype: &str,
        shape: Vec<usize>,
        owner: Py<PyAny>,
        strides: Option<Vec<isize>>,
    ) -> PyResult<Self> {
        let (device, dtype) =
            (device.map(Device::open).transpose().or_raise(py)?, dtype_named(dtype).or_raise(py)?);
        Ok(Self { device, address, dtype, shape, strides, owner: Arc::new(owner) })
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

#[pymethods]
impl DeviceOutput {
    fn note_use_in(&self, stream: Option<usize>) {
        self.0.note_use_in(stream.map(ptr::without_provenance_mut));
    }

    fn write(&self, py: Python<'_>, bytes: &[u8]) -> PyResult<()> {
        py.detach(|| raw::write(&self.0, bytes)).or_raise(py)
    }

    fn read<'py>(&self, py: Python<'py>, _len: usize) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &py.detach(|| self.0.read()).or_raise(py)?))
    }
}
