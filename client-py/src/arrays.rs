//! NumPy arrays over pillion's tensors, and the other way round.

use std::ffi::c_int;
use std::ptr;

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, PY_ARRAY_API, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pillion::raw::{self, DTYPES, Placement, error};
use pillion::{AnyTensor, DType};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyBytes;

use crate::errors::OrRaise;

/// The base of an array over a tensor.
#[pyclass(frozen, module = "pillion._native")]
struct Memory(AnyTensor);

/// A tensor of byte strings.
#[pyclass(frozen, module = "pillion._native")]
pub struct Strings {
    pub shape: Vec<usize>,
    pub values: Vec<PyBackedBytes>,
}

#[pymethods]
impl Strings {
    #[new]
    fn new(shape: Vec<usize>, values: Vec<PyBackedBytes>) -> Self {
        Self { shape, values }
    }
}

pub fn dtype_named(name: &str) -> pillion::Result<DType> {
    DTYPES
        .into_iter()
        .find(|dtype| dtype.name() == name)
        .ok_or_else(|| error!(InvalidRequest, "no type is called {name:?}"))
}

/// `None` unless its bytes are just those of a tensor.
pub fn placement<'a>(array: &'a Bound<'_, PyUntypedArray>) -> Option<Placement<'a>> {
    let descriptor = array.dtype();
    let dtype = match (descriptor.kind(), descriptor.itemsize()) {
        (b'b', 1) => DType::Bool,
        (b'u', 1) => DType::UInt8,
        (b'u', 2) => DType::UInt16,
        (b'u', 4) => DType::UInt32,
        (b'u', 8) => DType::UInt64,
        (b'i', 1) => DType::Int8,
        (b'i', 2) => DType::Int16,
        (b'i', 4) => DType::Int32,
        (b'i', 8) => DType::Int64,
        (b'f', 2) => DType::Float16,
        (b'f', 4) => DType::Float32,
        (b'f', 8) => DType::Float64,
        (b'V', 2) if !descriptor.has_fields() => DType::BFloat16,
        _ => return None,
    };
    // SAFETY: the array is live.
    let pointer = unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data }.cast();
    let is_plain = array.is_c_contiguous() && descriptor.is_native_byteorder() != Some(false);
    is_plain.then(|| Placement { device: None, pointer, dtype, shape: array.shape() })
}

pub fn is_writable(array: &Bound<'_, PyUntypedArray>) -> bool {
    // SAFETY: the array is live.
    unsafe {
        (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).flags & NPY_ARRAY_WRITEABLE != 0
    }
}

/// A tensor of numbers, in NumPy's own memory.
pub fn copy_of<'py>(py: Python<'py>, tensor: &AnyTensor) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the new array is dense, and has the tensor's type and shape.
    unsafe {
        let array = new(py, ptr::null_mut(), tensor.dtype(), tensor.shape(), 0)?;
        let data = (*npyffi::_PyArray_GET_ITEM_DATA(array.as_ptr().cast())).data;
        ptr::copy_nonoverlapping(raw::pointer(tensor), data.cast(), raw::byte_len(tensor));
        Ok(array)
    }
}

/// Over the tensor's own memory, but for byte strings.
pub fn over(py: Python<'_>, tensor: AnyTensor) -> PyResult<Bound<'_, PyAny>> {
    if tensor.dtype() == DType::Bytes {
        return of_strings(py, &tensor.strings().or_raise(py)?, tensor.shape());
    }
    let owner = Bound::new(py, Memory(tensor))?;
    let tensor = &owner.get().0;
    // SAFETY: the owner keeps the tensor.
    unsafe {
        at(raw::pointer(tensor), tensor.dtype(), tensor.shape(), true, owner.clone().into_any())
    }
}

pub fn of_strings<'py>(
    py: Python<'py>,
    strings: &[&[u8]],
    shape: &[usize],
) -> PyResult<Bound<'py, PyAny>> {
    let strings: Vec<_> = strings.iter().map(|string| PyBytes::new(py, string)).collect();
    py.import("pillion._dtypes")?.call_method1("strings_array", (strings, shape))
}

/// # Safety
/// `owner` must keep a tensor of numbers at `data`, of this type and shape.
pub unsafe fn at<'py>(
    data: *mut u8,
    dtype: DType,
    shape: &[usize],
    is_writable: bool,
    owner: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = owner.py();
    // SAFETY: the caller's promise, and the base keeps the memory. It takes over the reference.
    unsafe {
        let array = new(py, data, dtype, shape, if is_writable { NPY_ARRAY_WRITEABLE } else { 0 })?;
        if PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), owner.into_ptr()) < 0 {
            return Err(PyErr::fetch(py));
        }
        Ok(array)
    }
}

/// # Safety
/// `data` must hold a tensor of this type and shape for as long as the array lives, or be null to
/// have NumPy allocate one.
unsafe fn new<'py>(
    py: Python<'py>,
    data: *mut u8,
    dtype: DType,
    shape: &[usize],
    flags: c_int,
) -> PyResult<Bound<'py, PyAny>> {
    static DESCRIPTORS: [PyOnceLock<Py<PyArrayDescr>>; DTYPES.len()] =
        [const { PyOnceLock::new() }; DTYPES.len()];
    let find = || {
        PyResult::Ok(
            py.import("pillion._dtypes")?
                .call_method1("to_numpy", (dtype.name(),))?
                .cast_into()?
                .unbind(),
        )
    };
    let descriptor = DESCRIPTORS[dtype as usize].get_or_try_init(py, find)?.clone_ref(py);
    let (axes, rank) = (shape.as_ptr().cast::<npy_intp>().cast_mut(), shape.len() as c_int);
    // SAFETY: the shape's lengths fit an `npy_intp` and are only read, and the rest is the caller's
    // promise. The call takes over the descriptor's reference.
    unsafe {
        let kind = npyffi::get_type_object(py, npyffi::NpyTypes::PyArray_Type);
        let (descriptor, data) = (descriptor.into_ptr().cast(), data.cast());
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            kind,
            descriptor,
            rank,
            axes,
            ptr::null_mut(),
            data,
            flags,
            ptr::null_mut(),
        );
        Bound::from_owned_ptr_or_err(py, array)
    }
}
