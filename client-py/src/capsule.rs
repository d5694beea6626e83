//! Tensors to and from other libraries, in DLPack capsules.

use std::ffi::CStr;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use pillion::raw::dlpack::{DLManagedTensor, DLManagedTensorVersioned, Described};
use pillion::raw::{self, Placement, error};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::errors::OrRaise;

const CAPSULE: &CStr = c"dltensor";
const VERSIONED_CAPSULE: &CStr = c"dltensor_versioned";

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

/// Lets go of its object at once, on whichever thread another library drops it.
struct Release(Option<Arc<Py<PyAny>>>);

/// It keeps `owner` until its consumer is done with it.
pub fn export<'py>(
    py: Python<'py>,
    placement: Placement<'_>,
    owner: Arc<Py<PyAny>>,
    is_versioned: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let owner = Release(Some(owner));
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
        let managed = ptr::with_exposed_provenance::<DLManagedTensor>(self.address);
        // SAFETY: by DLPack's rules, the capsule's name gives the type.
        unsafe {
            match self.is_versioned {
                true => DLManagedTensorVersioned::describe(managed.cast()),
                false => Ok(((*managed).tensor.describe()?, false)),
            }
        }
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        let managed = ptr::with_exposed_provenance_mut::<DLManagedTensor>(self.address);
        // SAFETY: it came out of a capsule, which has given it up.
        unsafe {
            match self.is_versioned {
                true => DLManagedTensorVersioned::delete(managed.cast()),
                false => DLManagedTensor::delete(managed),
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
