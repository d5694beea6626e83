//! A model, and requests to it.

use std::{ptr, slice};

use numpy::PyUntypedArray;
use pillion::raw::{self, Placement, error};
use pillion::{Client, Destination, Device, Input, ModelInfo, Request, TensorSpec, View};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyList, PyString};
use smallvec::SmallVec;

use crate::answer::{self, Places};
use crate::arrays::{self, Strings};
use crate::calls::{Pending, Prepared, Stream};
use crate::errors::{OrRaise, duration};
use crate::memory::Placed;

#[pyclass(frozen, module = "pillion._native")]
pub struct Model {
    pub model: pillion::Model,
    pub client: Client,
}

/// What to do with a request. They give a `Result`, a `Pending`, a `Prepared`, a `Stream` and
/// the `Model` of a sequence.
#[pyclass(frozen, from_py_object, module = "pillion._native")]
#[derive(Clone, Copy)]
pub enum Mode {
    Infer,
    Submit,
    Prepare,
    Stream,
    StartSequence,
}

type Entries<'py> = SmallVec<[(PyBackedStr, Bound<'py, PyAny>); 2]>;

/// `None` unless it is a dict with strings for keys.
fn entries<'py>(dict: &Bound<'py, PyAny>) -> Option<Entries<'py>> {
    let dict = dict.cast::<PyDict>().ok()?;
    dict.iter().map(|(name, value)| Some((name.extract().ok()?, value))).collect()
}

/// `None` unless it is a list of one or more strings.
fn names(list: &Bound<'_, PyAny>) -> Option<Vec<PyBackedStr>> {
    list.cast::<PyList>().ok().filter(|list| !list.is_empty())?.extract().ok()
}

impl Model {
    pub fn new(model: pillion::Model) -> Self {
        Self { client: raw::client_of(&model), model }
    }

    /// `None` if the value needs converting.
    fn input<'a>(&self, name: &str, value: &'a Bound<'_, PyAny>) -> PyResult<Option<Input<'a>>> {
        let Ok(array) = value.cast::<PyUntypedArray>() else {
            return Ok(match value.cast::<Strings>().map(Bound::get) {
                Ok(Strings { shape, values }) => Some(Input::strings(shape, values)),
                Err(_) => value.cast().ok().map(|placed| self.on_device(placed)).transpose()?,
            });
        };
        let spec = self.model.info().inputs.iter().find(|spec| spec.name == name);
        let wanted = spec.and_then(|spec| spec.dtype);
        let fits = |placement: &Placement<'_>| wanted.is_none_or(|dtype| dtype == placement.dtype);
        // SAFETY: `value` keeps the array.
        let input = arrays::placement(array).filter(fits).map(|it| unsafe { self.input_at(it) });
        input.transpose().or_raise(value.py())
    }

    /// # Safety
    /// `placement` must be that of an array which lives for `'a`.
    pub unsafe fn input_at<'a>(&self, placement: Placement<'a>) -> pillion::Result<Input<'a>> {
        if let Some(view) = raw::locate(&self.client, placement)? {
            return Ok((&view).into());
        }
        let Placement { pointer, dtype, shape, .. } = placement;
        let size = raw::size_of(dtype, shape)?;
        // SAFETY: the caller's promise. The bytes are only copied.
        let bytes = if size == 0 { &[] } else { unsafe { slice::from_raw_parts(pointer, size) } };
        Ok(Input::bytes(dtype, shape, bytes))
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

    /// Asks for the outputs in `names`, else for all, and then for any others in `out`. Gives `None`
    /// if a place needs converting. One on a GPU does unless the request `follows_a_stream`.
    fn ask<'a>(
        &'a self,
        mut request: Request<'a>,
        names: Option<&'a [PyBackedStr]>,
        out: &'a Entries<'_>,
        follows_a_stream: bool,
    ) -> PyResult<Option<(Request<'a>, Places)>> {
        let mut names: SmallVec<[&str; 4]> = match names {
            Some(names) => names.iter().map(|name| &**name).collect(),
            None if out.is_empty() => return Ok(Some((request, Places::new()))),
            None => self.model.info().outputs.iter().map(|spec| &*spec.name).collect(),
        };
        for (name, _) in out {
            if !names.contains(&&**name) {
                names.push(name);
            }
        }
        let mut places = Places::new();
        for (index, name) in names.into_iter().enumerate() {
            let destination = match out.iter().find(|(known, _)| known == name) {
                None => None,
                Some((_, place)) => match place.cast::<PyUntypedArray>() {
                    Ok(array) if arrays::is_writable(array) => {
                        places.push((index, array.clone().unbind()));
                        let view = arrays::placement(array).map(|it| raw::locate(&self.client, it));
                        view.transpose().or_raise(place.py())?.flatten().as_ref().map(Into::into)
                    }
                    Err(_) if follows_a_stream => self.place_on_device(place)?,
                    _ => return Ok(None),
                },
            };
            request = match destination {
                Some(destination) => request.output_into(name, destination),
                None => request.output(name),
            };
        }
        Ok(Some((request, places)))
    }

    /// For a GPU's name or a `Placed`. `None` for an empty tensor.
    fn place_on_device(&self, place: &Bound<'_, PyAny>) -> PyResult<Option<Destination>> {
        if let Ok(device) = place.cast::<PyString>() {
            return Ok(Some((&Device::open(&device.to_cow()?).or_raise(place.py())?).into()));
        }
        Ok(self.locate(place.cast()?)?.as_ref().map(Into::into))
    }
}

#[pymethods]
impl Model {
    #[getter]
    fn fingerprint(&self) -> u64 {
        self.model.info().fingerprint
    }

    #[getter]
    fn stands_for(&self) -> u64 {
        self.model.info().stands_for()
    }

    #[getter]
    fn streams(&self) -> bool {
        self.model.info().streams
    }

    #[getter]
    fn state(&self) -> Vec<(String, String)> {
        self.model.info().state.clone()
    }

    fn close_sequence(&self, py: Python<'_>) {
        py.detach(|| raw::close_sequence(&self.model));
    }

    fn resending(&self) -> Self {
        Self::new(raw::resending(&self.model))
    }

    fn forget_source(&self) {
        raw::forget_source(&self.model);
    }

    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let ModelInfo { name, engine, max_batch, notes, properties, metadata, .. } =
            self.model.info();
        (name, engine, max_batch, notes, properties, metadata).into_bound_py_any(py)
    }

    /// Its inputs, and its outputs.
    fn specs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let ModelInfo { inputs, outputs, .. } = self.model.info();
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
        (specs(inputs), specs(outputs)).into_bound_py_any(py)
    }

    /// Gives `None` if an argument needs converting, and nothing was sent. `after` is a GPU, and
    /// the address of one of its streams.
    #[expect(clippy::too_many_arguments, reason = "a tuple would cost each call an allocation")]
    #[pyo3(signature = (mode, inputs, outputs, out, timeout, priority, latest_of, after = None, prefetch = 0, triton_parameters = None))]
    fn call<'py>(
        &self,
        mode: Mode,
        inputs: &Bound<'py, PyAny>,
        outputs: Option<&Bound<'py, PyAny>>,
        out: Option<&Bound<'py, PyAny>>,
        timeout: Option<f64>,
        priority: i32,
        latest_of: Option<&str>,
        after: Option<(PyBackedStr, usize)>,
        prefetch: i64,
        triton_parameters: Option<&str>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (py, named) = (inputs.py(), entries(inputs));
        let inputs: SmallVec<[(&str, _); 4]> = match (&named, &self.model.info().inputs[..]) {
            (Some(named), _) => named.iter().map(|(name, value)| (&**name, value)).collect(),
            (None, [only]) => [(&*only.name, inputs)].into_iter().collect(),
            (None, _) => return Ok(None),
        };
        let outputs = outputs.map_or(Some(None), |outputs| names(outputs).map(Some));
        let (Some(outputs), Some(out)) = (outputs, out.map_or(Some(Entries::new()), entries))
        else {
            return Ok(None);
        };

        let mut request = self.model.request().priority(priority);
        for (name, value) in inputs {
            let Some(input) = self.input(name, value)? else { return Ok(None) };
            request = request.input(name, input);
        }
        let asked = self.ask(request, outputs.as_deref(), &out, after.is_some())?;
        let Some((mut request, places)) = asked else { return Ok(None) };
        if let Some(stream_key) = latest_of {
            request = request.latest_only(stream_key);
        }
        if let Some(parameters) = triton_parameters {
            request = raw::as_in_triton(request, parameters);
        }
        if let Some(timeout) = timeout {
            request = request.timeout(duration(timeout).or_raise(py)?);
        }
        if let Some((device, stream)) = after {
            let device = Device::open(&device).or_raise(py)?;
            // SAFETY: the Python side passes the default stream, or one that the user vouches for.
            request =
                unsafe { request.after_stream(&device, ptr::with_exposed_provenance_mut(stream)) };
        }
        let made = match mode {
            Mode::Infer => answer::result(py, py.detach(|| request.infer()).or_raise(py)?, &places),
            Mode::Submit => Pending::wrap(py, py.detach(|| request.submit()), places),
            Mode::Prepare => {
                Prepared(request.prepare().or_raise(py)?, places).into_bound_py_any(py)
            }
            Mode::StartSequence => {
                let sequence = py.detach(|| request.start_sequence()).or_raise(py)?;
                Self::new(raw::model_of(sequence)).into_bound_py_any(py)
            }
            Mode::Stream => {
                let prefetch = usize::try_from(prefetch)
                    .map_err(|_| error!(InvalidRequest, "`prefetch` is 1 or more, got {prefetch}"));
                let stream = py.detach(|| request.stream(prefetch?));
                Stream(stream.or_raise(py)?).into_bound_py_any(py)
            }
        };
        made.map(Some)
    }
}
