//! pillion's errors as exceptions, and Ctrl-C during a wait.

use std::cell::RefCell;
use std::time::Duration;

use pillion::raw::error;
use pyo3::prelude::*;

thread_local! {
    /// What a signal handler raised, until the wait that it ended has returned.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Gives whether one of them raised.
pub fn run_signal_handlers() -> bool {
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    raised.map(|raised| RAISED.set(Some(raised))).is_some()
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for pillion::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.or_else(|error| {
            if let Some(raised) = RAISED.take() {
                return Err(raised);
            }
            let errors = py.import("pillion._errors")?;
            let class = errors
                .getattr(format!("{:?}", error.kind()))
                .or_else(|_| errors.getattr("Error"))?;
            Err(PyErr::from_value(class.call1((error.message(),))?))
        })
    }
}

/// A time that has passed already is zero.
pub fn duration(seconds: f64) -> pillion::Result<Duration> {
    if seconds.is_nan() {
        return Err(error!(InvalidRequest, "expected a time in seconds, got nan"));
    }
    Ok(Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX))
}
