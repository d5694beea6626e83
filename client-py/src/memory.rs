//! Memory that is no NumPy array of ours: a GPU's, and other libraries' tensors by DLPack.

use std::ffi::CStr;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use pillion::raw::dlpack::{self, DLManagedTensor, DLManagedTensorVersioned, Described};
use pillion::raw::{self, Placement, error};
use pillion::{DType, Device, DeviceBuffer};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arrays::dtype_named;
use crate::errors::OrRaise;

const CAPSULE: &CStr = c"dltensor";
const VERSIONED_CAPSULE: &CStr = c"dltensor_versioned";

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

/// A tensor that was taken out of a DLPack capsule.
#[pyclass(frozen, get_all, module = "pillion._native")]
pub struct Foreign {
    device: Option<String>,
    address: usize,
    dtype: &'static str,
    shape: Vec<usize>,
    /// In elements. `None` if it is dense and row-major.
    strides: Option<Vec<isize>>,
    is_read_only: bool,
    owner: Py<Managed>,
}

/// The address of a managed tensor, which is deleted with it.
#[pyclass(frozen, module = "pillion._native")]
struct Managed {
    address: usize,
    is_versioned: bool,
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
        let (placement, owner) = (self.placement(), Release(Some(self.owner.clone())));
        let (managed, name) = match is_versioned {
            true => (
                DLManagedTensorVersioned::export(placement, owner).map(NonNull::cast),
                VERSIONED_CAPSULE,
            ),
            false => (DLManagedTensor::export(placement, owner).map(NonNull::cast), CAPSULE),
        };
        let managed = managed.or_raise(py)?.as_ptr();
        // SAFETY: the name is static, and the destructor fits what it says the pointer is.
        unsafe {
            Bound::from_owned_ptr_or_err(
                py,
                ffi::PyCapsule_New(managed, name.as_ptr(), Some(delete_unused)),
            )
        }
    }
}

/// Lets go of its object at once, on whichever thread another library drops it.
struct Release(Option<Arc<Py<PyAny>>>);

impl Drop for Release {
    fn drop(&mut self) {
        Python::try_attach(|_| self.0 = None);
    }
}

/// A consumer renames the capsule, and deletes the tensor itself.
unsafe extern "C" fn delete_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: Python gives a live capsule.
    drop(unsafe { Managed::in_capsule(capsule) });
}

impl Managed {
    /// # Safety
    /// `capsule` must be a live object, and must not give its tensor out again.
    unsafe fn in_capsule(capsule: *mut ffi::PyObject) -> Option<Self> {
        // SAFETY: the caller's promise. With a name that is valid, nothing is raised.
        unsafe {
            let name = [CAPSULE, VERSIONED_CAPSULE]
                .into_iter()
                .find(|name| ffi::PyCapsule_IsValid(capsule, name.as_ptr()) != 0)?;
            let address = ffi::PyCapsule_GetPointer(capsule, name.as_ptr()).expose_provenance();
            Some(Self { address, is_versioned: name == VERSIONED_CAPSULE })
        }
    }

    /// With whether it is read-only.
    fn describe(&self) -> pillion::Result<(Described, bool)> {
        // SAFETY: by DLPack's rules the capsule's name gives the type, and every version starts alike.
        unsafe {
            if !self.is_versioned {
                return Ok((
                    (*ptr::with_exposed_provenance::<DLManagedTensor>(self.address))
                        .tensor
                        .describe()?,
                    false,
                ));
            }
            let managed = ptr::with_exposed_provenance::<DLManagedTensorVersioned>(self.address);
            match (*managed).version {
                [1, _] => {
                    Ok(((*managed).tensor.describe()?, (*managed).flags & dlpack::READ_ONLY != 0))
                }
                [major, _] => Err(error!(InvalidRequest, "expected DLPack 1, got {major}")),
            }
        }
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        // SAFETY: it came out of a capsule, which has given it up.
        unsafe {
            match self.is_versioned {
                true => {
                    DLManagedTensorVersioned::delete(ptr::with_exposed_provenance_mut(self.address))
                }
                false => DLManagedTensor::delete(ptr::with_exposed_provenance_mut(self.address)),
            }
        }
    }
}

#[pymethods]
impl Foreign {
    #[new]
    fn new(capsule: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = capsule.py();
        // SAFETY: the object is live, and is renamed below.
        let managed = unsafe { Managed::in_capsule(capsule.as_ptr()) };
        let managed = managed
            .ok_or_else(|| error!(InvalidRequest, "expected an unused DLPack capsule"))
            .or_raise(py)?;
        let used = if managed.is_versioned { c"used_dltensor_versioned" } else { c"used_dltensor" };
        // SAFETY: it is a capsule, and the name is static.
        unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr()) };
        let (Described { device, pointer, dtype, shape, strides }, is_read_only) =
            managed.describe().or_raise(py)?;
        Ok(Self {
            device: device.as_ref().map(raw::device_name),
            address: pointer.expose_provenance(),
            dtype: dtype.name(),
            shape: shape.to_vec(),
            strides,
            is_read_only,
            owner: Py::new(py, managed)?,
        })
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
