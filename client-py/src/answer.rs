//! A response as the package's `Result`.

use std::ptr;

use numpy::PyUntypedArray;
use pillion::{AnyTensor, Fallback, Replay, Response, Stats, StepStats, raw};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};
use pyo3::{IntoPyObjectExt, intern};

use crate::arrays;
use crate::memory::DeviceOutput;

/// The arrays in `out`, each with the index of its output in the request.
pub type Places = Vec<(usize, Py<PyUntypedArray>)>;

/// An output that went to a place on a GPU is `None` in it.
pub fn result<'py>(
    py: Python<'py>,
    mut response: Response,
    places: &[(usize, Py<PyUntypedArray>)],
) -> PyResult<Bound<'py, PyAny>> {
    convert(py, &mut response, places).inspect_err(|_| py.detach(|| raw::undo(&response)))
}

fn convert<'py>(
    py: Python<'py>,
    response: &mut Response,
    places: &[(usize, Py<PyUntypedArray>)],
) -> PyResult<Bound<'py, PyAny>> {
    let (result, mut stats) = (empty(py)?, *response.stats());
    let mut on_device = raw::take_device_outputs(response).into_iter().peekable();
    let mut places = places.iter().peekable();
    for (index, (name, tensor)) in raw::outputs(response).iter().enumerate() {
        let output = if let Some((_, tensor)) = on_device.next_if(|(at, _)| *at == index) {
            Some(DeviceOutput::wrap(py, tensor)?)
        } else if let Some((_, place)) = places.next_if(|(at, _)| *at == index) {
            let place = place.bind(py);
            // It comes with a tensor if the daemon cannot see its place.
            stats.bytes_copied += tensor.as_ref().map_or(Ok(0), |it| fill(name, place, it))? as u64;
            Some(place.clone().into_any())
        } else {
            tensor.clone().map(|tensor| arrays::over(py, tensor)).transpose()?
        };
        result.set_item(name, output)?;
    }
    set_stats(&result, &stats, response.steps())?;
    Ok(result.into_any())
}

pub fn empty(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    static RESULT: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    Ok(RESULT.import(py, "pillion._result", "Result")?.call0()?.cast_into()?)
}

pub fn set_stats(result: &Bound<'_, PyDict>, stats: &Stats, steps: &[StepStats]) -> PyResult<()> {
    let py = result.py();
    let step = |StepStats { name, runs, stats, .. }: &StepStats| {
        (name, figures(stats, runs)).into_bound_py_any(py)
    };
    let steps = match steps {
        [] => None,
        steps => Some(steps.iter().map(step).collect::<PyResult<Vec<_>>>()?),
    };
    result.setattr(intern!(py, "_stats"), figures(stats, steps))
}

/// Copies an output to its place, and gives its size.
fn fill(name: &str, place: &Bound<'_, PyUntypedArray>, output: &AnyTensor) -> PyResult<usize> {
    let (py, size) = (place.py(), raw::byte_len(output));
    let is_plain = place.is_exact_instance_of::<PyUntypedArray>() && arrays::is_writable(place);
    match arrays::placement(place).filter(|_| is_plain) {
        Some(to) if (to.dtype, to.shape) == (output.dtype(), output.shape()) => {
            // SAFETY: both have this type and shape, and the array is dense and writable.
            unsafe { ptr::copy(raw::pointer(output), to.pointer, size) };
            Ok(size)
        }
        _ => {
            let arguments = (name, place, arrays::over(py, output.clone())?);
            py.import("pillion._request")?.call_method1("fill", arguments)?.extract()
        }
    }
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
