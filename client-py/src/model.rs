//! A model, and requests to it.

use std::{ptr, slice};

use numpy::PyUntypedArray;
use pillion::raw::{self, Placement, error};
use pillion::{Client, Destination, Device, Input, ModelInfo, Request, TensorSpec, View};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyString};

use crate::arrays::{self, Strings};
use crate::calls::{Pending, Prepared, Stream, answer};
use crate::errors::{OrRaise, duration};
use crate::memory::Placed;

#[pyclass(frozen, module = "pillion._native")]
pub struct Model {
    model: pillion::Model,
    client: Client,
}

/// Each output's name, and its place or its GPU if it has one.
type Outputs<'py> = Vec<(PyBackedStr, Option<Bound<'py, PyAny>>)>;
/// A GPU, and the address of one of its streams.
type GpuStream = (PyBackedStr, usize);

impl Model {
    pub fn new(model: pillion::Model) -> Self {
        Self { client: raw::client_of(&model), model }
    }

    /// Builds a request for `start`. Gives `None` if an input needs converting.
    #[expect(clippy::too_many_arguments, reason = "they are those of `call`")]
    fn send<T>(
        &self,
        inputs: &Bound<'_, PyAny>,
        outputs: Option<Outputs<'_>>,
        timeout: Option<f64>,
        priority: i32,
        latest_of: Option<&str>,
        after: Option<GpuStream>,
        start: impl FnOnce(Request<'_>) -> PyResult<T>,
    ) -> PyResult<Option<T>> {
        let (py, Ok(inputs)) = (inputs.py(), inputs.cast::<PyDict>()) else { return Ok(None) };
        let named =
            inputs.iter().map(|(name, value)| Some((name.extract::<PyBackedStr>().ok()?, value)));
        let Some(inputs) = named.collect::<Option<Vec<_>>>() else { return Ok(None) };
        let mut request = self.model.request().priority(priority);
        request = latest_of.into_iter().fold(request, Request::latest_only);
        for (name, value) in &inputs {
            let Some(input) = self.input(name, value)? else { return Ok(None) };
            request = request.input(name, input);
        }
        for (name, place) in outputs.iter().flatten() {
            request = match place {
                Some(place) => request.output_into(name, self.place(place)?),
                None => request.output(name),
            };
        }
        request = timeout
            .map(duration)
            .transpose()
            .or_raise(py)?
            .into_iter()
            .fold(request, Request::timeout);
        if let Some((device, stream)) = after {
            let device = Device::open(&device).or_raise(py)?;
            // SAFETY: the Python side passes the default stream, or one that the user vouches for.
            request =
                unsafe { request.after_stream(&device, ptr::with_exposed_provenance_mut(stream)) };
        }
        start(request).map(Some)
    }

    /// `None` if the value needs converting.
    fn input<'a>(&self, name: &str, value: &'a Bound<'_, PyAny>) -> PyResult<Option<Input<'a>>> {
        let Ok(array) = value.cast::<PyUntypedArray>() else {
            return Ok(match value.cast::<Strings>().map(Bound::get) {
                Ok(Strings { shape, values }) => Some(Input::strings(shape, values)),
                Err(_) => value.cast().ok().map(|placed| self.on_device(placed)).transpose()?,
            });
        };
        let wanted = self
            .model
            .info()
            .inputs
            .iter()
            .find(|spec| spec.name == name)
            .and_then(|spec| spec.dtype);
        let fits = |placement: &Placement<'_>| wanted.is_none_or(|dtype| dtype == placement.dtype);
        let Some(placement @ Placement { pointer, dtype, shape, .. }) =
            arrays::placement(array).filter(fits)
        else {
            return Ok(None);
        };
        if let Some(view) = raw::locate(&self.client, placement).or_raise(value.py())? {
            return Ok(Some((&view).into()));
        }
        let size = raw::size_of(dtype, shape).or_raise(value.py())?;
        // SAFETY: the array has so many bytes, and `value` keeps it. They are only copied.
        let bytes = if size == 0 { &[] } else { unsafe { slice::from_raw_parts(pointer, size) } };
        Ok(Some(Input::bytes(dtype, shape, bytes)))
    }

    fn on_device(&self, tensor: &Bound<'_, Placed>) -> PyResult<Input<'static>> {
        let Placement { dtype, shape, .. } = tensor.get().placement();
        Ok(self
            .locate(tensor)?
            .map_or_else(|| Input::bytes(dtype, shape, &[]), |view| (&view).into()))
    }

    /// `None` for an empty tensor.
    fn locate(&self, tensor: &Bound<'_, Placed>) -> PyResult<Option<View>> {
        let (py, tensor) = (tensor.py(), tensor.get());
        let locate = || match &tensor.strides {
            None => raw::locate(&self.client, tensor.placement()),
            Some(strides) => raw::locate_strided(&self.client, tensor.placement(), strides),
        };
        let view = py.detach(locate).or_raise(py)?;
        // Its library would hand the memory out again while a request that timed out still uses it.
        Ok(view.map(|view| raw::keep(view, tensor.owner.clone())))
    }

    fn place(&self, place: &Bound<'_, PyAny>) -> PyResult<Destination> {
        if let Ok(device) = place.cast::<PyString>() {
            return Ok((&Device::open(&device.to_cow()?).or_raise(place.py())?).into());
        }
        let view = match place.cast::<PyUntypedArray>() {
            Ok(array) => arrays::placement(array)
                .map_or(Ok(None), |placement| raw::locate(&self.client, placement)),
            Err(_) => Ok(self.locate(place.cast()?)?),
        };
        view.and_then(|view| {
            let view = view.as_ref().map(Destination::from);
            view.ok_or_else(|| error!(InvalidRequest, "an output's place is not shared"))
        })
        .or_raise(place.py())
    }
}

#[pymethods]
impl Model {
    #[getter]
    fn fingerprint(&self) -> u64 {
        self.model.info().fingerprint
    }

    #[getter]
    fn streams(&self) -> bool {
        self.model.info().streams
    }

    fn forget_source(&self) {
        raw::forget_source(&self.model);
    }

    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let ModelInfo {
            name, engine, inputs, outputs, max_batch, notes, properties, metadata, ..
        } = self.model.info();
        let specs = |specs: &[TensorSpec]| -> Vec<_> {
            let describe = |spec: &TensorSpec| {
                (
                    spec.name.clone(),
                    spec.dtype.map(|dtype| dtype.name()),
                    spec.shape.clone(),
                    spec.axis_names.clone(),
                )
            };
            specs.iter().map(describe).collect()
        };
        (name, engine, specs(inputs), specs(outputs), max_batch, notes, properties, metadata)
            .into_bound_py_any(py)
    }

    /// Gives the answer, a `Pending`, or a `Prepared` if `waits` is `None`. Gives `None` if an input
    /// needs converting, and nothing was sent.
    #[expect(clippy::too_many_arguments, reason = "a tuple would cost each call an allocation")]
    fn call<'py>(
        &self,
        inputs: &Bound<'py, PyAny>,
        outputs: Option<Outputs<'py>>,
        timeout: Option<f64>,
        priority: i32,
        latest_of: Option<&str>,
        after: Option<GpuStream>,
        waits: Option<bool>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = inputs.py();
        self.send(inputs, outputs, timeout, priority, latest_of, after, |request| match waits {
            Some(true) => answer(py, py.detach(|| request.infer()).or_raise(py)?),
            Some(false) => Pending::wrap(py, py.detach(|| request.submit())),
            None => Prepared(request.prepare().or_raise(py)?).into_bound_py_any(py),
        })
    }

    /// Gives `None` if an input needs converting.
    fn stream(
        &self,
        inputs: &Bound<'_, PyAny>,
        outputs: Option<Outputs<'_>>,
        timeout: Option<f64>,
        priority: i32,
        after: Option<GpuStream>,
        prefetch: i64,
    ) -> PyResult<Option<Stream>> {
        let py = inputs.py();
        let prefetch = usize::try_from(prefetch)
            .map_err(|_| error!(InvalidRequest, "`prefetch` is 1 or more, got {prefetch}"))
            .or_raise(py)?;
        self.send(inputs, outputs, timeout, priority, None, after, |request| {
            py.detach(|| request.stream(prefetch)).map(Stream).or_raise(py)
        })
    }
}
