use std::os::fd::AsRawFd;
use std::path::PathBuf;

use numpy::PyUntypedArray;
use pillion::{ConnectOptions, Device, ErrorKind, LoadOptions, raw};
use pyo3::prelude::*;

use crate::arrays::{self, dtype_named};
use crate::errors::{OrRaise, duration};
use crate::memory::{DeviceMemory, Listing, Placed};
use crate::model::Model;

#[pyclass(frozen, module = "pillion._native")]
pub struct Client(pub pillion::Client);

#[pymethods]
impl Client {
    #[new]
    fn new(
        py: Python<'_>,
        socket: Option<PathBuf>,
        name: String,
        timeout: f64,
        reconnect_timeout: f64,
    ) -> PyResult<Self> {
        let options = ConnectOptions::new().name(name).timeout(duration(timeout).or_raise(py)?);
        let options = socket.into_iter().fold(options, ConnectOptions::socket);
        let options =
            raw::with_reconnect_timeout(options, duration(reconnect_timeout).or_raise(py)?);
        py.detach(|| options.connect()).map(Self).or_raise(py)
    }

    fn model(&self, py: Python<'_>, name: &str, is_pinned: bool) -> PyResult<Model> {
        let model = py.detach(|| self.0.model(name)).or_raise(py)?;
        Ok(Model::new(if is_pinned { raw::pin(model) } else { model }))
    }

    /// With `content`, `path` is only a file's name.
    fn load(
        &self,
        py: Python<'_>,
        path: PathBuf,
        content: Option<&[u8]>,
        name: Option<String>,
        settings: Vec<(String, String)>,
        is_session: bool,
    ) -> PyResult<Model> {
        let options =
            if is_session { LoadOptions::new().for_session() } else { LoadOptions::new() };
        let options = name.into_iter().fold(options, LoadOptions::name);
        let options =
            settings.into_iter().fold(options, |options, (key, value)| options.set(key, value));
        let load = || match content {
            Some(bytes) => self.0.load_bytes(&path.to_string_lossy(), bytes, &options),
            None => self.0.load(&path, &options),
        };
        py.detach(load).map(Model::new).or_raise(py)
    }

    fn load_pipeline(&self, py: Python<'_>, name: &str, definition: &str) -> PyResult<Model> {
        py.detach(|| self.0.load_pipeline(name, definition)).map(Model::new).or_raise(py)
    }

    fn unload(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        py.detach(|| self.0.unload(name)).or_raise(py)
    }

    fn status(&self, py: Python<'_>) -> PyResult<String> {
        py.detach(|| self.0.status_json()).or_raise(py)
    }

    fn empty<'py>(
        &self,
        py: Python<'py>,
        shape: Vec<usize>,
        dtype: &str,
    ) -> PyResult<Bound<'py, PyAny>> {
        arrays::over(
            py,
            dtype_named(dtype)
                .and_then(|dtype| raw::allocate(&self.0, dtype, &shape))
                .or_raise(py)?,
        )
    }

    fn allocate_on(
        &self,
        py: Python<'_>,
        device: &str,
        shape: Vec<usize>,
        dtype: &str,
    ) -> PyResult<DeviceMemory> {
        let allocate = || {
            let (device, size) =
                (Device::open(device)?, raw::size_of(dtype_named(dtype)?, &shape)?);
            let buffer = self.0.allocate_on(&device, size.max(1))?;
            Ok(DeviceMemory { _listing: raw::Listing::of_buffer(&self.0, &buffer), buffer, device })
        };
        py.detach(allocate).or_raise(py)
    }

    /// `None` for memory that came from this client, and for that on a GPU which the daemon cannot
    /// open, and which is therefore copied at each use.
    fn register(&self, py: Python<'_>, tensor: &Placed) -> PyResult<Option<Listing>> {
        let register = || {
            let raw::Placement { device, pointer, dtype, shape } = tensor.placement();
            let size = raw::size_of(dtype, shape)?;
            let is_ours = device.is_none() && raw::is_in_a_tensor(&self.0, pointer, size);
            match (!is_ours).then(|| raw::register(&self.0, device, pointer, size)).transpose() {
                Err(error) if device.is_some() && error.kind() == ErrorKind::InvalidRequest => {
                    Ok(None)
                }
                outcome => outcome.map(|listing| listing.map(Listing)),
            }
        };
        py.detach(register).or_raise(py)
    }

    /// Whether the daemon can use the array where it lies.
    fn shares(&self, array: &Bound<'_, PyUntypedArray>) -> PyResult<bool> {
        let view = arrays::placement(array).map(|placement| raw::locate(&self.0, placement));
        Ok(view.transpose().or_raise(array.py())?.flatten().is_some())
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<i32> {
        self.0.poll_fd().map(|file| file.as_raw_fd()).or_raise(py)
    }

    /// The end of the connection shows in its requests.
    fn progress(&self, py: Python<'_>) {
        let _ = py.detach(|| self.0.progress());
    }

    /// False once it is closed, and in a child of `fork`.
    fn is_open(&self) -> bool {
        raw::check_open(&self.0).is_ok()
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}
