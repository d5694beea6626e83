//! Requests that have been sent or prepared, and their answers.

use std::sync::OnceLock;

use pillion::{Fallback, Replay, Response, Stats, StepStats, raw};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays;
use crate::errors::{OrRaise, duration};
use crate::memory::DeviceOutput;

#[pyclass(frozen, module = "pillion._native")]
pub struct Pending {
    pending: pillion::Pending,
    outcome: OnceLock<pillion::Result<Response>>,
}

#[pyclass(frozen, module = "pillion._native")]
pub struct Prepared(pub pillion::Prepared);

#[pyclass(frozen, module = "pillion._native")]
pub struct Stream(pub pillion::Stream);

#[pymethods]
impl Prepared {
    fn run<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        answer(py, py.detach(|| raw::run(&self.0)).or_raise(py)?)
    }

    fn submit<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Pending::wrap(py, py.detach(|| raw::submit(&self.0)))
    }
}

impl Pending {
    pub fn wrap(
        py: Python<'_>,
        sent: pillion::Result<pillion::Pending>,
    ) -> PyResult<Bound<'_, PyAny>> {
        Self { pending: sent.or_raise(py)?, outcome: OnceLock::new() }.into_bound_py_any(py)
    }
}

#[pymethods]
impl Pending {
    /// Gives whether it is done.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let limit = duration(timeout.unwrap_or(f64::INFINITY)).or_raise(py)?;
        py.detach(|| self.pending.wait_for(limit)).or_raise(py)
    }

    fn is_done(&self) -> bool {
        self.pending.is_done()
    }

    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.pending.cancel());
    }

    /// Once it is done.
    fn answer<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let take = || self.outcome.get_or_init(|| raw::take(&self.pending)).clone();
        // Taking it may wait for a copy on a GPU.
        answer(py, py.detach(take).or_raise(py)?)
    }
}

#[pymethods]
impl Stream {
    /// `None` at the end. After a wait that a signal ended, the stream goes on.
    fn next<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let part = py.detach(|| raw::next_part(&self.0)).or_raise(py)?;
        part.map(|part| answer(py, part)).transpose()
    }

    /// Whether `next` would return at once.
    fn is_done(&self) -> bool {
        self.0.is_ready()
    }

    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.0.cancel());
    }
}

/// The outputs by name, with `None` for one that went to its place, and the stats.
pub fn answer(py: Python<'_>, mut response: Response) -> PyResult<Bound<'_, PyAny>> {
    let step = |StepStats { name, runs, stats, .. }: &StepStats| {
        (name, figures(stats, runs)).into_bound_py_any(py)
    };
    let steps = match response.steps() {
        [] => None,
        steps => Some(steps.iter().map(step).collect::<PyResult<Vec<_>>>()?),
    };
    let (outputs, stats) = (PyDict::new(py), figures(response.stats(), steps));
    let mut on_device = raw::take_device_outputs(&mut response).into_iter().peekable();
    for (index, (name, tensor)) in raw::outputs(response).into_iter().enumerate() {
        let output = match on_device.next_if(|(at, _)| *at == index) {
            Some((_, tensor)) => Some(DeviceOutput::wrap(py, tensor)),
            None => tensor.map(|tensor| arrays::over(py, tensor)),
        };
        outputs.set_item(name, output.transpose()?)?;
    }
    (outputs, stats).into_bound_py_any(py)
}

type Name = &'static str;
type Figures<Last> = (u32, Name, u64, f64, f64, Option<Name>, Option<u32>, Option<Name>, Last);

/// In the order of the fields of Python's `Stats` and `StepStats`, which differ in the last.
fn figures<Last>(stats: &Stats, last: Last) -> Figures<Last> {
    (
        stats.batch_size,
        stats.batch_reason.name(),
        stats.bytes_copied,
        stats.queue_us,
        stats.compute_us,
        stats.fallback.map(Fallback::name),
        stats.device,
        stats.replay.map(Replay::name),
        last,
    )
}
