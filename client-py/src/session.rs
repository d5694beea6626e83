//! `InferenceSession.run` for plain arrays. A run that keeps its shapes becomes a prepared call.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ptr;
use std::sync::Mutex;

use numpy::PyUntypedArray;
use pillion::raw::{self, Placement};
use pillion::{AnyTensor, DType, ErrorKind, Prepared, Response, TensorSpec, View};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use smallvec::SmallVec;

use crate::errors::OrRaise;
use crate::model::Model;
use crate::{answer, arrays};

/// Up to this size, copying a tensor costs less than describing it to the daemon.
const SMALL_BYTES: usize = 4096;
/// How many like runs in a row are worth preparing.
const FIRST_THRESHOLD: u32 = 4;

#[pyclass(frozen, module = "pillion._native")]
pub struct Session {
    model: Py<Model>,
    /// In the model's order.
    input_names: Vec<Py<PyString>>,
    /// Each output's index by its name.
    output_indices: Py<PyDict>,
    /// It is only ever tried. A thread that finds it taken makes a plain call.
    repeats: Mutex<Repeats>,
}

/// One run's arguments.
struct Run<'py> {
    /// In the model's order, each of the model's type.
    inputs: SmallVec<[Bound<'py, PyUntypedArray>; 4]>,
    /// Indices among the model's, no two alike.
    outputs: SmallVec<[usize; 4]>,
}

struct Repeats {
    call: Option<PreparedRun>,
    /// Of the last plain run's shapes and outputs.
    digest: u64,
    /// How many plain runs in a row had that digest.
    count: u32,
    /// It doubles whenever a prepared call fails.
    threshold: u32,
}

/// A prepared call on tensors of its own, to and from which each run copies.
struct PreparedRun {
    call: Prepared,
    inputs: Vec<AnyTensor>,
    outputs: Vec<usize>,
    /// One for each of those. `None` if it is large, or its shape may depend on values.
    places: Vec<Option<AnyTensor>>,
}

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python<'_>, model: Py<Model>) -> PyResult<Self> {
        let (info, indices) = (model.get().model.info(), PyDict::new(py));
        for (index, spec) in info.outputs.iter().enumerate() {
            indices.set_item(PyString::intern(py, &spec.name), index)?;
        }
        let intern = |spec: &TensorSpec| PyString::intern(py, &spec.name).unbind();
        let input_names = info.inputs.iter().map(intern).collect();
        let repeats = Repeats { call: None, digest: 0, count: 0, threshold: FIRST_THRESHOLD };
        Ok(Self { model, input_names, output_indices: indices.unbind(), repeats: repeats.into() })
    }

    /// Gives `None` if nothing ran: an argument needs converting, or the model must be found again.
    /// Unless a GPU ran it, `on_cpu` is called with a `Result` that has only stats.
    fn run<'py>(
        &self,
        names: &Bound<'py, PyAny>,
        feed: &Bound<'py, PyAny>,
        on_cpu: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Option<Bound<'py, PyList>>> {
        let (py, model) = (feed.py(), self.model.get());
        let is_open = raw::check_open(&model.client).is_ok();
        let Some(run) = self.parse(names, feed).filter(|_| is_open) else { return Ok(None) };
        let mut repeats = self.repeats.try_lock().ok();
        let repeated = repeats.as_mut().and_then(|repeats| repeats.run(py, &run));
        let is_repeat = repeated.is_some();
        let response = match repeated.unwrap_or_else(|| run.infer(py, model)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            response => response.or_raise(py)?,
        };

        let call = repeats.as_ref().filter(|_| is_repeat).and_then(|it| it.call.as_ref());
        let (list, mut unplaced) = (PyList::empty(py), response.outputs());
        for at in 0..run.outputs.len() {
            let place = call.and_then(|call| call.places[at].as_ref());
            let Some(tensor) = place.or_else(|| Some(unplaced.next()?.1)) else { break };
            list.append(match is_small(raw::byte_len(tensor)) {
                true => arrays::copy_of(py, tensor)?,
                false => arrays::over(py, tensor.clone())?,
            })?;
        }
        if let Some(mut repeats) = repeats.filter(|_| !is_repeat) {
            repeats.note(py, model, &run, &response);
        }
        if let Some(on_cpu) = on_cpu.filter(|_| response.stats().device.is_none()) {
            let result = answer::empty(py)?;
            answer::set_stats(&result, response.stats(), &[])?;
            on_cpu.call1((result,))?;
        }
        Ok(Some(list))
    }
}

impl Session {
    fn parse<'py>(&self, names: &Bound<'py, PyAny>, feed: &Bound<'py, PyAny>) -> Option<Run<'py>> {
        let (py, info) = (feed.py(), self.model.get().model.info());
        let feed = feed.cast_exact::<PyDict>().ok()?;
        let mut run = Run { inputs: SmallVec::new(), outputs: SmallVec::new() };
        for (name, spec) in self.input_names.iter().zip(&info.inputs) {
            let array = feed.get_item(name).ok()??.cast_into().ok()?;
            arrays::placement(&array).filter(|placement| spec.dtype == Some(placement.dtype))?;
            run.inputs.push(array);
        }
        if names.is_exact_instance_of::<PyList>() || names.is_exact_instance_of::<PyTuple>() {
            for name in names.try_iter().ok()? {
                let index = self.output_indices.bind(py).get_item(name.ok()?).ok()??;
                run.outputs.push(index.extract().ok().filter(|it| !run.outputs.contains(it))?);
            }
        } else if !names.is_none() {
            return None;
        }
        if run.outputs.is_empty() {
            run.outputs.extend(0..info.outputs.len());
        }
        let is_numbers = |&at: &usize| info.outputs[at].dtype.is_some_and(|it| it != DType::Bytes);
        (feed.len() == run.inputs.len() && run.outputs.iter().all(is_numbers)).then_some(run)
    }
}

impl Run<'_> {
    fn placements(&self) -> impl Iterator<Item = Placement<'_>> {
        self.inputs.iter().filter_map(arrays::placement)
    }

    fn infer(&self, py: Python<'_>, model: &Model) -> pillion::Result<Response> {
        let (info, mut request) = (model.model.info(), model.model.request());
        for (spec, placement) in info.inputs.iter().zip(self.placements()) {
            // SAFETY: `self` keeps the array.
            request = request.input(&spec.name, unsafe { model.input_at(placement) }?);
        }
        if !self.outputs.iter().copied().eq(0..info.outputs.len()) {
            for &at in &self.outputs {
                request = request.output(&info.outputs[at].name);
            }
        }
        py.detach(|| request.infer())
    }

    fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.placements().for_each(|placement| placement.shape.hash(&mut hasher));
        self.outputs.hash(&mut hasher);
        hasher.finish()
    }
}

impl Repeats {
    /// `None` if a plain call must answer.
    fn run(&mut self, py: Python<'_>, run: &Run<'_>) -> Option<pillion::Result<Response>> {
        let PreparedRun { call, inputs, outputs, .. } = self.call.as_ref()?;
        if outputs[..] != run.outputs[..] {
            return None;
        }
        for (own, given) in inputs.iter().zip(&run.inputs) {
            let given = arrays::placement(given)?;
            if (given.dtype, given.shape) != (own.dtype(), own.shape()) {
                return None;
            }
            // SAFETY: both have this type and shape, and no run of the call is in flight.
            unsafe { ptr::copy(given.pointer, raw::pointer(own), raw::byte_len(own)) };
        }
        self.count = 0;
        let outcome = py.detach(|| raw::run(call));
        let Err(error) = &outcome else { return Some(outcome) };
        // The daemon may still be using its tensors.
        self.call = None;
        self.threshold = self.threshold.saturating_mul(2);
        // A plain call may do better: an output may lack the shape that the model declares, or the
        // connection may have too many prepared calls.
        let is_refusal = matches!(error.kind(), ErrorKind::InvalidRequest | ErrorKind::Overloaded);
        (!is_refusal).then_some(outcome)
    }

    /// Counts a plain run, and prepares it if it keeps coming.
    fn note(&mut self, py: Python<'_>, model: &Model, run: &Run<'_>, response: &Response) {
        let digest = run.digest();
        self.count = if digest == self.digest { self.count.saturating_add(1) } else { 1 };
        self.digest = digest;
        if self.count == self.threshold
            && let Some(call) = PreparedRun::new(model, run, response)
        {
            let earlier = self.call.replace(call);
            py.detach(|| drop(earlier));
        }
    }
}

impl PreparedRun {
    /// `response` is the answer to `run`. `None` if an input is not small, or memory is short.
    fn new(Model { model, client }: &Model, run: &Run<'_>, response: &Response) -> Option<Self> {
        let allocate = |dtype, shape: &[usize]| -> Option<(AnyTensor, View)> {
            raw::size_of(dtype, shape).ok().filter(|&size| is_small(size))?;
            let tensor = raw::allocate(client, dtype, shape).ok()?;
            raw::view(client, &tensor).map(|view| (tensor, view))
        };
        let (info, mut request) = (model.info(), model.request());
        let (mut inputs, mut places) = (Vec::new(), Vec::new());
        for (spec, Placement { dtype, shape, .. }) in info.inputs.iter().zip(run.placements()) {
            let (tensor, view) = allocate(dtype, shape)?;
            request = request.input(&spec.name, &view);
            inputs.push(tensor);
        }
        for (&at, (_, last)) in run.outputs.iter().zip(response.outputs()) {
            let spec = &info.outputs[at];
            let place =
                follows_from(spec, &info.inputs).then(|| allocate(last.dtype(), last.shape()));
            let (tensor, view) = place.flatten().unzip();
            request = match view {
                Some(view) => request.output_into(&spec.name, &view),
                None => request.output(&spec.name),
            };
            places.push(tensor);
        }
        let outputs = run.outputs.to_vec();
        let call = request.prepare().ok().filter(|_| places.len() == outputs.len())?;
        Some(Self { call, inputs, outputs, places })
    }
}

fn is_small(size: usize) -> bool {
    (1..=SMALL_BYTES).contains(&size)
}

/// Whether each free axis of `output` has the name of one of an input's.
fn follows_from(output: &TensorSpec, inputs: &[TensorSpec]) -> bool {
    let is_known = |(at, &length): (usize, &i64)| {
        let name = output.axis_names.get(at).filter(|name| !name.is_empty());
        length >= 0 || name.is_some_and(|name| inputs.iter().any(|it| it.axis_names.contains(name)))
    };
    output.shape.as_ref().is_some_and(|shape| shape.iter().enumerate().all(is_known))
}
