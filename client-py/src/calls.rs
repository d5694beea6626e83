//! Requests that have been sent or prepared.

use std::sync::OnceLock;

use pillion::{Response, raw};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::answer::{self, Places};
use crate::errors::{OrRaise, duration};

#[pyclass(frozen, module = "pillion._native")]
pub struct Pending {
    pending: pillion::Pending,
    places: Places,
    outcome: OnceLock<pillion::Result<Response>>,
}

#[pyclass(frozen, module = "pillion._native")]
pub struct Prepared(pub pillion::Prepared, pub Places);

#[pyclass(frozen, module = "pillion._native")]
pub struct Stream(pub pillion::Stream);

#[pymethods]
impl Prepared {
    fn run<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        answer::result(py, py.detach(|| raw::run(&self.0)).or_raise(py)?, &self.1)
    }

    fn submit<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let places = self.1.iter().map(|(at, place)| (*at, place.clone_ref(py))).collect();
        Pending::wrap(py, py.detach(|| raw::submit(&self.0)), places)
    }
}

impl Pending {
    pub fn wrap(
        py: Python<'_>,
        sent: pillion::Result<pillion::Pending>,
        places: Places,
    ) -> PyResult<Bound<'_, PyAny>> {
        Self { pending: sent.or_raise(py)?, places, outcome: OnceLock::new() }.into_bound_py_any(py)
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

    /// For a caller that will never see an answer that is here already.
    fn revoke(&self, py: Python<'_>) {
        py.detach(|| raw::revoke(&self.pending));
    }

    /// Once it is done.
    fn answer<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let take = || self.outcome.get_or_init(|| raw::take(&self.pending)).clone();
        // Taking it may wait for a copy on a GPU.
        answer::result(py, py.detach(take).or_raise(py)?, &self.places)
    }
}

#[pymethods]
impl Stream {
    /// `None` at the end. After a wait that a signal ended, the stream goes on.
    fn next<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let part = py.detach(|| raw::next_part(&self.0)).or_raise(py)?;
        part.map(|part| answer::result(py, part, &[])).transpose()
    }

    /// Whether `next` would return at once.
    fn is_done(&self) -> bool {
        self.0.is_ready()
    }

    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.0.cancel());
    }
}
