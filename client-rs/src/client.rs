use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use pillion_protocol::{ErrorKind, Result, fail, shape};

use crate::call::Call;
use crate::errors::about;
use crate::link::{Control, Link, Outgoing, Reply};
use crate::load::ModelSource;
use crate::memory::Memory;
use crate::named;
use crate::{AnyTensor, ConnectOptions, DType, Element, LoadOptions, Model, Region, TensorMut};

/// A connection to the daemon. Clones share it, and any number of threads may use it at once.
///
/// If the daemon goes, requests in flight fail with `Unavailable`, and the next call reconnects.
/// Models, tensors and regions stay usable.
///
/// It closes when the last clone, [`Model`] and pending request is dropped. In a child of `fork`
/// it fails at once, while its tensors keep their values there as private memory.
#[derive(Clone)]
pub struct Client {
    pub(crate) link: Arc<Link>,
}

impl Client {
    /// Connects to `PILLION_SOCKET`, else to this user's daemon. [`ConnectOptions`] has more.
    pub fn connect() -> Result<Self> {
        ConnectOptions::new().connect()
    }

    /// Finds a model by name. Waits while it is loading.
    pub fn model(&self, name: &str) -> Result<Model> {
        Model::new(
            &self.link,
            self.ask(Control::GetModel(name.into()))?.wait_for_model(name)?,
            None,
        )
    }

    /// Sends a model file to the daemon, and waits until it is ready. After 2 s it says on standard
    /// error what it waits for, unless `PILLION_QUIET` is set.
    pub fn load(&self, path: impl AsRef<Path>, options: &LoadOptions) -> Result<Model> {
        self.load_source(options.source(path.as_ref())?, None)
    }

    /// [`Client::load`], calling `report` with a line of text as each stage starts.
    pub fn load_with_progress(
        &self,
        path: impl AsRef<Path>,
        options: &LoadOptions,
        mut report: impl FnMut(&str),
    ) -> Result<Model> {
        self.load_source(options.source(path.as_ref())?, Some(&mut report))
    }

    /// [`Client::load`] of a model in memory. `file_name` gives its format and its default name.
    pub fn load_bytes(
        &self,
        file_name: &str,
        bytes: &[u8],
        options: &LoadOptions,
    ) -> Result<Model> {
        self.load_source(options.source_of_bytes(file_name, bytes)?, None)
    }

    /// Serves a pipeline under `name`, in place of any other model. `definition` is TOML: what
    /// `[pipelines.NAME]` holds in `pillion.toml`.
    pub fn load_pipeline(&self, name: &str, definition: &str) -> Result<Model> {
        self.load_source(ModelSource::of_pipeline(name, definition), None)
    }

    /// Removes a model for every client, once the requests that it has accepted are answered. A run
    /// that goes on for another second is stopped.
    pub fn unload(&self, name: &str) -> Result<()> {
        let outcome = self.ask(Control::Unload(name.into())).and_then(Call::wait).map(drop);
        // Whether or not a daemon heard of it, no later one should get the model from this client.
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
            self.link.check_own()?;
            self.link.outbox.lock().inventory.note_unload(name);
        }
        outcome
    }

    /// The daemon's models and clients, as `pillion status --json` prints them.
    pub fn status_json(&self) -> Result<String> {
        match self.ask(Control::GetStatus)?.wait()? {
            Reply::Status(json) => Ok(json),
            other => other.unexpected(),
        }
    }

    /// A tensor in shared memory, holding whatever this client last left there.
    pub fn empty<T: Element>(&self, shape: &[usize]) -> Result<TensorMut<T>> {
        let size = shape::checked_size(T::DTYPE, shape)?.unwrap_or_default();
        Ok(TensorMut::new(shape, self.link.allocate(size)?))
    }

    /// A tensor in shared memory, holding `values`.
    pub fn tensor<T: Element>(&self, shape: &[usize], values: &[T]) -> Result<TensorMut<T>> {
        let mut tensor = self.empty(shape)?;
        if tensor.len() != values.len() {
            let (expected, got) = (tensor.len(), values.len());
            fail!(InvalidRequest, "shape {shape:?} holds {expected} values, got {got}");
        }
        tensor.copy_from_slice(values);
        Ok(tensor)
    }

    /// A read-only tensor of any type in shared memory, holding `bytes` as
    /// [`AnyTensor::as_bytes`] gives them.
    pub fn tensor_from_bytes(
        &self,
        dtype: DType,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<AnyTensor> {
        shape::check_len(dtype, shape, bytes.len())?;
        self.link.share(dtype, shape, bytes)
    }

    /// Registers part of a POSIX shared memory object, by the name that `shm_open` takes.
    pub fn register_named(&self, name: &str, offset: usize, size: usize) -> Result<Region> {
        let region = named::open(name).and_then(|file| self.register_file(file, offset, size));
        region.map_err(|cause| about(format_args!("shared memory {name:?}"), &cause))
    }

    /// Registers part of a memfd that is sealed with `F_SEAL_SHRINK`.
    pub fn register_memfd(&self, memfd: impl AsFd, offset: usize, size: usize) -> Result<Region> {
        Region::of_file(&self.link, Memory::Sealed, memfd.as_fd(), offset, size)
    }

    /// Registers part of any file in memory: a memfd, or one that `shm_open` gave.
    pub fn register_file(&self, file: impl AsFd, offset: usize, size: usize) -> Result<Region> {
        Region::of_file(&self.link, Memory::File, file.as_fd(), offset, size)
    }

    /// Ends the connection for every clone and model. Requests in flight fail with `Unavailable`,
    /// and tensors stay valid.
    pub fn close(&self) {
        self.link.close();
    }

    /// For a program with its own event loop: when this is readable, call [`Client::progress`].
    /// It stays the same when the client reconnects.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.link.poller()?.as_fd())
    }

    /// Sends, receives and times out all that it can without blocking. [`crate::Pending::is_done`]
    /// then tells which requests have their answer. It also reconnects, so it fails only after
    /// [`Client::close`] and in a child of `fork`.
    pub fn progress(&self) -> Result<()> {
        self.link.progress()
    }

    pub(crate) fn ask(&self, control: Control) -> Result<Call> {
        Call::control(&self.link, Outgoing::Control(control))
    }

    fn load_source(
        &self,
        source: Arc<ModelSource>,
        report: Option<&mut dyn FnMut(&str)>,
    ) -> Result<Model> {
        let call = self.ask(Control::Load(source.clone()))?;
        let reply = match report {
            Some(report) => call.wait_with_progress(report)?,
            None => call.wait_for_model(source.name.as_ref().unwrap_or(&source.path))?,
        };
        Model::new(&self.link, reply, Some(source))
    }
}

#[cfg(feature = "tokio")]
impl Client {
    /// [`Client::model`] without blocking the thread.
    pub async fn model_async(&self, name: &str) -> Result<Model> {
        Model::new(&self.link, self.ask(Control::GetModel(name.into()))?.await?, None)
    }

    /// [`Client::load`] without blocking the thread.
    pub async fn load_async(&self, path: impl AsRef<Path>, options: &LoadOptions) -> Result<Model> {
        let source = options.source(path.as_ref())?;
        Model::new(&self.link, self.ask(Control::Load(source.clone()))?.await?, Some(source))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}
