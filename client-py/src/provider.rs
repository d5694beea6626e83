//! Serves a Python function or generator. The GIL is held only while a batch is worked on.

use std::cell::RefCell;
use std::sync::Arc;

use pillion::raw::{Copier, error};
use pillion::{Batch, Device, Offer, Outcome};
use pyo3::exceptions::{PyKeyboardInterrupt, PySystemExit};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyIterator};

use crate::arrays::dtype_named;
use crate::batch::{Port, Signature, Task};
use crate::client::Client;
use crate::errors::OrRaise;
use crate::out::Out;

/// It holds no object that could refer back to it, since the collector would not see that.
#[pyclass(frozen, module = "pillion._native")]
pub struct Provider {
    provider: pillion::Provider,
    signature: Arc<Signature>,
    streams: bool,
}

/// A name, a type and a shape.
type Spec<Shape> = (String, String, Shape);

/// What the thread that serves a provider keeps.
struct Server<'a> {
    provider: &'a Provider,
    function: &'a Py<PyAny>,
    takes_out: bool,
    /// Logs an exception, and gives whether it is the request's fault, and the caller's message.
    report: &'a Py<PyAny>,
    copier: RefCell<Option<Copier>>,
    /// What the function raised to end the program.
    exit: RefCell<Option<PyErr>>,
}

/// It is closed when it is dropped.
struct Generator<'a> {
    server: &'a Server<'a>,
    parts: Py<PyIterator>,
    out: Option<Py<Out>>,
}

#[pymethods]
impl Provider {
    #[new]
    fn new(
        client: &Bound<'_, Client>,
        name: &str,
        inputs: Vec<Spec<Vec<i64>>>,
        outputs: Vec<Spec<Option<Vec<i64>>>>,
        settings: Vec<(String, String)>,
        streams: bool,
        device: Option<&str>,
    ) -> PyResult<Self> {
        let (py, client) = (client.py(), &client.get().0);
        let device = py.detach(|| device.map(Device::open).transpose()).or_raise(py)?;
        let mut offer = device.iter().fold(Offer::new(), Offer::on_device);
        offer = settings.into_iter().fold(offer, |offer, (key, value)| offer.set(key, value));
        offer = if streams { offer.streams() } else { offer };
        let mut signature = Signature { inputs: Vec::new(), outputs: Vec::new(), device };
        for (name, dtype, shape) in inputs {
            let dtype = dtype_named(&dtype).or_raise(py)?;
            offer = offer.input(&name, dtype, &shape);
            signature.inputs.push(Port::new(py, name, dtype));
        }
        for (name, dtype, shape) in outputs {
            let dtype = dtype_named(&dtype).or_raise(py)?;
            offer = match shape {
                Some(shape) => offer.output(&name, dtype, &shape),
                None => offer.output_of_any_shape(&name, dtype),
            };
            signature.outputs.push(Port::new(py, name, dtype));
        }
        let provider = py.detach(|| client.provide(name, &offer)).or_raise(py)?;
        Ok(Self { provider, signature: Arc::new(signature), streams })
    }

    /// Blocks until `stop`.
    fn serve(
        &self,
        py: Python<'_>,
        function: Py<PyAny>,
        takes_out: bool,
        report: Py<PyAny>,
    ) -> PyResult<()> {
        let (served, exit) = py.detach(|| {
            let (function, report, (copier, exit)) = (&function, &report, Default::default());
            let server = Server { provider: self, function, takes_out, report, copier, exit };
            let served = match self.streams {
                false => self.provider.serve(|batch| server.call(batch)),
                true => self.provider.serve_streams(|batch| {
                    let generator = server.open(batch)?;
                    Ok(move |batch: &Batch<'_>| generator.advance(batch))
                }),
            };
            (served, server.exit.take())
        });
        exit.map_or_else(|| served.or_raise(py), Err)
    }

    fn stop(&self) {
        self.provider.stop();
    }
}

impl Server<'_> {
    fn call(&self, batch: &Batch<'_>) -> Outcome {
        self.run_task(batch, |py, task| {
            let arguments = task.inputs(py, false)?;
            let out = self.add_out(&arguments)?;
            let call = || self.function.bind(py).call((), Some(&arguments));
            let result = lending(py, out.as_ref(), task, call)?;
            task.answer(&result)
        })
    }

    fn open(&self, batch: &Batch<'_>) -> Outcome<Generator<'_>> {
        self.run_task(batch, |py, task| {
            let arguments = task.inputs(py, true)?;
            let out = self.add_out(&arguments)?;
            let parts = self.function.bind(py).call((), Some(&arguments))?.try_iter()?.unbind();
            Ok(Generator { server: self, parts, out })
        })
    }

    fn add_out(&self, arguments: &Bound<'_, PyDict>) -> PyResult<Option<Py<Out>>> {
        if !self.takes_out {
            return Ok(None);
        }
        let py = arguments.py();
        let out = Py::new(py, Out::new(self.provider.signature.clone()))?;
        arguments.set_item(intern!(py, "out"), &out)?;
        Ok(Some(out))
    }

    fn run_task<T>(
        &self,
        batch: &Batch<'_>,
        work: impl FnOnce(Python<'_>, &mut Task) -> PyResult<T>,
    ) -> Outcome<T> {
        crate::parameters::take_from(batch);
        let (signature, copier) = (&*self.provider.signature, &mut *self.copier.borrow_mut());
        let mut task = Task { batch, signature, copier };
        let outcome =
            Python::try_attach(|py| work(py, &mut task).map_err(|raised| self.failure(py, raised)));
        Ok(outcome.unwrap_or_else(|| Err(error!(Unavailable, "its process is ending")))?)
    }

    fn failure(&self, py: Python<'_>, raised: PyErr) -> pillion::Error {
        if raised.is_instance_of::<PySystemExit>(py)
            || raised.is_instance_of::<PyKeyboardInterrupt>(py)
        {
            self.exit.replace(Some(raised.clone_ref(py)));
            self.provider.stop();
        }
        let report = self.report.bind(py).call1((raised.into_value(py),));
        match report.and_then(|report| report.extract::<(bool, String)>()) {
            Ok((true, message)) => error!(InvalidRequest, "{message}"),
            Ok((false, message)) => error!(ModelError, "{message}"),
            Err(raised) => error!(ModelError, "it raised, and reporting that raised {raised}"),
        }
    }
}

fn lending<T>(py: Python<'_>, out: Option<&Py<Out>>, task: &Task, action: impl FnOnce() -> T) -> T {
    match out {
        Some(out) => out.get().during(py, task, action),
        None => action(),
    }
}

impl Generator<'_> {
    /// Gives whether there was a further part.
    fn advance(&self, batch: &Batch<'_>) -> Outcome<bool> {
        self.server.run_task(batch, |py, task| {
            let part = lending(py, self.out.as_ref(), task, || self.parts.bind(py).clone().next());
            part.map_or(Ok(false), |part| task.answer(&part?).map(|()| true))
        })
    }
}

impl Drop for Generator<'_> {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            if let Err(raised) = self.parts.call_method0(py, intern!(py, "close")) {
                self.server.failure(py, raised);
            }
        });
    }
}
