//! A provider's batch as Python's objects, and what its function gives as outputs.

use std::mem::ManuallyDrop;
use std::ptr;

use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pillion::raw::{self, Copier, ForkEpoch, Placement, error, fail};
use pillion::{Batch, BatchTensor, DType, Device};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyEllipsis, PyString};

use crate::arrays::{self, Strings};
use crate::errors::OrRaise;
use crate::memory::Placed;

/// A larger copy lets other threads run meanwhile. For a smaller one, that costs more than it gives.
const LONG_COPY: usize = 256 << 10;

pub struct Port {
    pub name: String,
    /// The name again, interned.
    key: Py<PyString>,
    pub dtype: DType,
}

pub struct Signature {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub device: Option<Device>,
}

/// The owner of an array or a `DeviceTensor` over a tensor of a batch.
#[pyclass(frozen, module = "pillion._native")]
pub struct BatchMemory {
    tensor: ManuallyDrop<BatchTensor>,
    device: Option<Device>,
    epoch: ForkEpoch,
}

/// One call of a function, or one step of a generator.
pub struct Task<'a, 'b> {
    pub batch: &'a Batch<'b>,
    pub signature: &'a Signature,
    /// Made when it is first needed, and kept for later tasks.
    pub copier: &'a mut Option<Copier>,
}

impl Port {
    pub fn new(py: Python<'_>, name: String, dtype: DType) -> Self {
        Self { key: PyString::intern(py, &name).unbind(), name, dtype }
    }
}

impl Signature {
    pub fn output(&self, name: &str) -> pillion::Result<&Port> {
        self.outputs.iter().find(|port| port.name == name).ok_or_else(|| {
            error!(ModelError, "there is no output {name:?}; the offer has {:?}", self.names())
        })
    }

    /// An array, or a `DeviceTensor`.
    pub fn view<'py>(
        &self,
        py: Python<'py>,
        tensor: &BatchTensor,
        is_writable: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let device = self.device.as_ref().filter(|_| tensor.is_on_device());
        let memory = BatchMemory {
            tensor: ManuallyDrop::new(tensor.clone()),
            device: device.cloned(),
            epoch: ForkEpoch::now(),
        };
        let (owner, pointer) = (Bound::new(py, memory)?.into_any(), tensor.as_ptr().cast::<u8>());
        let (dtype, shape) = (tensor.dtype(), tensor.shape());
        let Some(device) = device else {
            // SAFETY: the owner keeps the tensor's memory mapped.
            return unsafe { arrays::at(pointer, dtype, shape, is_writable, owner) };
        };
        let (device, address) = (raw::device_name(device), pointer.expose_provenance());
        py.import("pillion._device")?
            .call_method1("DeviceTensor", (device, address, dtype.name(), shape, owner))
    }

    fn names(&self) -> Vec<&String> {
        self.outputs.iter().map(|port| &port.name).collect()
    }
}

impl Task<'_, '_> {
    /// By name. With `outlast` they are copies, which cost less to keep.
    pub fn inputs<'py>(&mut self, py: Python<'py>, outlast: bool) -> PyResult<Bound<'py, PyDict>> {
        let (inputs, signature) = (PyDict::new(py), self.signature);
        for Port { name, key, dtype } in &signature.inputs {
            let tensor = self.batch.tensor(name).or_raise(py)?;
            let value = if *dtype == DType::Bytes {
                arrays::of_strings(py, &self.batch.strings(name).or_raise(py)?, tensor.shape())?
            } else if !outlast {
                signature.view(py, tensor, false)?
            } else if tensor.is_on_device() {
                let copy = self.on_gpu(py, |copier| copier.duplicate(tensor)).or_raise(py)?;
                signature.view(py, &copy, true)?
            } else {
                signature.view(py, tensor, false)?.call_method0("copy")?
            };
            inputs.set_item(key, value)?;
        }
        Ok(inputs)
    }

    /// Makes what the function returned or yielded the batch's outputs.
    pub fn answer(&mut self, result: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, outputs) = (result.py(), &self.signature.outputs);
        if let Ok(named) = result.cast_exact::<PyDict>() {
            return self.give_all(named);
        } else if let ([only], true) = (&outputs[..], result.is_instance_of::<PyUntypedArray>()) {
            return self.give(only, result);
        }
        let names = self.signature.names();
        let named = py.import("pillion._outputs")?.call_method1("by_name", (result, names))?;
        self.give_all(named.cast()?)
    }

    fn give_all(&mut self, named: &Bound<'_, PyDict>) -> PyResult<()> {
        let (py, signature) = (named.py(), self.signature);
        let mut is_complete = named.len() == signature.outputs.len();
        for port in &signature.outputs {
            match named.get_item(&port.key)? {
                Some(value) => self.give(port, &value)?,
                None => is_complete = false,
            }
        }
        if is_complete {
            return Ok(());
        }
        let (expected, got) = (signature.names(), named.keys());
        Err(error!(ModelError, "expected the outputs {expected:?}, got {got}")).or_raise(py)
    }

    fn give(&mut self, port: &Port, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = value.py();
        if let Some(placement) = dense(value, port.dtype) {
            return self.give_dense(py, port, placement).or_raise(py);
        }
        let arguments = (&port.key, value, port.dtype.name());
        let value = py.import("pillion._outputs")?.call_method1("convert", arguments)?;
        if let Some(placement) = dense(&value, port.dtype) {
            self.give_dense(py, port, placement).or_raise(py)
        } else if let Ok(placed) = value.cast::<Placed>() {
            self.give_dense(py, port, placed.get().placement()).or_raise(py)
        } else if let Ok(Strings { shape, values }) = value.cast::<Strings>().map(Bound::get) {
            self.batch.output_strings(&port.name, shape, values).or_raise(py)
        } else {
            let shape = value.cast::<PyUntypedArray>()?.shape();
            let output = raw::output_to_fill(self.batch, &port.name, port.dtype, shape, false);
            self.signature
                .view(py, &output.or_raise(py)?, true)?
                .set_item(PyEllipsis::get(py), &value)
        }
    }

    fn give_dense(
        &mut self,
        py: Python<'_>,
        Port { name, .. }: &Port,
        Placement { device, pointer, dtype, shape }: Placement<'_>,
    ) -> pillion::Result<()> {
        if let Some(other) = device.filter(|_| device != self.signature.device.as_ref()) {
            let other = raw::device_name(other);
            fail!(
                ModelError,
                "output {name:?} lies on {other}; move it to the host, or offer with device={other:?}"
            );
        }
        let (size, on_device) = (raw::size_of(dtype, shape)?, device.is_some());
        let is_aligned = pointer.addr().is_multiple_of(dtype.size().unwrap_or(1));
        if size > 0 && is_aligned && raw::give(self.batch, name, dtype, shape, pointer, on_device)?
        {
            return Ok(());
        }
        let output = raw::output_to_fill(self.batch, name, dtype, shape, on_device)?;
        let address = pointer.expose_provenance();
        let source = move || ptr::with_exposed_provenance::<u8>(address);
        // SAFETY: both have `size` bytes on the host, and the caller keeps the source.
        let copy = || unsafe { ptr::copy(source(), output.as_ptr().cast(), size) };
        match size {
            0 => {}
            _ if on_device => {
                // SAFETY: likewise, on the provider's GPU.
                self.on_gpu(py, |gpu| unsafe { gpu.fill(&output, source(), true) })?
            }
            LONG_COPY.. => py.detach(copy),
            _ => copy(),
        }
        Ok(())
    }

    fn on_gpu<T: Send>(
        &mut self,
        py: Python<'_>,
        copy: impl FnOnce(&mut Copier) -> pillion::Result<T> + Send,
    ) -> pillion::Result<T> {
        let (kept, device) = (&mut *self.copier, self.signature.device.as_ref());
        py.detach(|| match kept {
            Some(copier) => copy(copier),
            None => copy(kept.insert(copier_on(device)?)),
        })
    }
}

/// `None` unless it is an array whose bytes are just those of a tensor of this type.
fn dense<'a>(value: &'a Bound<'_, PyAny>, dtype: DType) -> Option<Placement<'a>> {
    arrays::placement(value.cast().ok()?).filter(|placement| placement.dtype == dtype)
}

fn copier_on(device: Option<&Device>) -> pillion::Result<Copier> {
    Copier::new(device.ok_or_else(|| error!(InvalidRequest, "the tensor is not on a GPU"))?)
}

impl BatchMemory {
    fn copier(&self, len: usize) -> pillion::Result<Copier> {
        if self.epoch.is_inherited() {
            fail!(Unavailable, "this tensor on a GPU is from before a fork, and is the parent's");
        } else if len != self.tensor.size() {
            fail!(InvalidRequest, "expected {} bytes, got {len}", self.tensor.size());
        }
        copier_on(self.device.as_ref())
    }
}

#[pymethods]
impl BatchMemory {
    fn write(&self, py: Python<'_>, bytes: &[u8]) -> PyResult<()> {
        // SAFETY: `copier` checks that the sizes are equal.
        py.detach(|| unsafe { self.copier(bytes.len())?.fill(&self.tensor, bytes.as_ptr(), false) })
            .or_raise(py)
    }

    fn read<'py>(&self, py: Python<'py>, len: usize) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &py.detach(|| self.copier(len)?.fetch(&self.tensor)).or_raise(py)?))
    }
}

impl Drop for BatchMemory {
    fn drop(&mut self) {
        // A child of `fork` must not call its parent's driver.
        if !self.epoch.is_inherited() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.tensor) }
        }
    }
}
