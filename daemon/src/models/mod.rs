//! The models that the daemon serves, by name.

mod inspect;
mod loader;
mod model;
mod probe;
mod samples;
pub mod trial;

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use parking_lot::RwLock;
use pillion_protocol::{Error, ErrorKind, ModelInfo, Result, error, fail, limits};

pub use self::inspect::Inspected;
use self::loader::Task;
pub use self::loader::{Event, Order};
pub use self::model::{Model, ModelStatus};
use crate::compile::Cache;
use crate::engine::Choice;
use crate::execute::Watchlist;
use crate::request::Ticket;

const WAITING_TASKS: usize = 256;
const WAITERS: usize = 4096;

pub type Waiter = Box<dyn FnOnce(Result<&ModelInfo>) + Send + Sync>;

pub struct Models {
    entries: Arc<Entries>,
    tasks: mpsc::Sender<Task>,
}

/// A model is only taken out under the write lock, so a request that found it under the read
/// lock gets into its queue.
#[derive(Default)]
struct Entries(RwLock<Table>);

#[derive(Default)]
struct Table {
    by_name: BTreeMap<String, Entry>,
    /// Loads and unloads that have not finished.
    tasks: usize,
    is_closed: bool,
}

#[derive(Default)]
struct Entry {
    model: Option<Model>,
    loads: usize,
    progress: Option<String>,
    /// Why a model is not there, where no client has been told.
    failure: Option<Error>,
    waiters: Vec<Waiter>,
}

impl Models {
    pub fn new(engine: Choice, cache: Cache, reader: Arc<Watchlist>) -> std::io::Result<Self> {
        let entries = Arc::new(Entries::default());
        Ok(Self { tasks: loader::start(entries.clone(), engine, cache, reader)?, entries })
    }

    /// Gives `action` the model, which stays loaded meanwhile. A `fingerprint` of 0 takes any.
    pub fn with<T>(
        &self,
        name: &str,
        fingerprint: u64,
        action: impl FnOnce(&Model) -> Result<T>,
    ) -> Result<T> {
        let table = self.entries.0.read();
        match table.model(name) {
            Ok(model) if [0, model.info().fingerprint].contains(&fingerprint) => action(model),
            Err(error) if fingerprint == 0 || error.kind() == ErrorKind::ModelError => Err(error),
            _ => fail!(
                NotFound,
                "the model that was called {name:?} has been unloaded or replaced; load it again"
            ),
        }
    }

    /// Calls `waiter` now, or when the model has finished loading.
    pub fn when_loaded(&self, name: &str, waiter: Waiter) {
        let mut table = self.entries.0.write();
        match table.by_name.get_mut(name).filter(|entry| entry.is_coming()) {
            Some(entry) if entry.waiters.len() < WAITERS => entry.waiters.push(waiter),
            _ => waiter(table.model(name).map(Model::info)),
        }
    }

    /// Loads and unloads happen one at a time, in the order asked.
    pub fn load(&self, mut order: Order) -> Result<()> {
        let mut table = self.entries.0.write();
        if let Some(name) = &order.name {
            table.check_room(name)?;
        }
        let ahead = table.tasks;
        table.add_task(order.is_from_start)?;
        if let Some(name) = &order.name {
            table.by_name.entry(name.clone()).or_default().loads += 1;
        }
        drop(table);
        if ahead > 0 {
            (order.listener)(Event::Progress("waiting for other models to load"));
        }
        self.send(Task::Load(Box::new(order)))
    }

    pub fn unload(&self, name: &str, done: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
        self.entries.0.write().add_task(false)?;
        self.send(Task::Unload(name.to_owned(), Box::new(done)))
    }

    /// Fails the matching requests that no engine has yet.
    pub fn cancel(&self, matches: impl Fn(&Ticket) -> bool) {
        self.entries.0.read().models().for_each(|model| model.runner.cancel(&matches));
    }

    /// Refuses new work, and hurries what is queued.
    pub fn close(&self) {
        let mut table = self.entries.0.write();
        table.is_closed = true;
        table.models().for_each(|model| model.runner.close());
    }

    pub fn status(&self) -> Vec<ModelStatus> {
        let table = self.entries.0.read();
        let status = |(name, entry): (&String, &Entry)| {
            let mut status = entry.model.as_ref().map(Model::status).unwrap_or_default();
            status.name = name.clone();
            status.progress = entry.progress.clone().or(status.progress);
            status.error = entry.failure.as_ref().map(|error| error.message().to_owned());
            status.state = match entry.model {
                Some(_) => "ready".into(),
                None if entry.loads > 0 => "loading".into(),
                None => "failed".into(),
            };
            status
        };
        table.by_name.iter().map(status).collect()
    }

    fn send(&self, task: Task) -> Result<()> {
        self.tasks
            .send(task)
            .map_err(|_| error!(Unavailable, "the daemon can no longer load models"))
    }
}

impl Entry {
    fn is_coming(&self) -> bool {
        self.model.is_none() && self.loads > 0
    }
}

impl Table {
    fn models(&self) -> impl Iterator<Item = &Model> {
        self.by_name.values().filter_map(|entry| entry.model.as_ref())
    }

    fn model(&self, name: &str) -> Result<&Model> {
        match self.by_name.get(name) {
            Some(Entry { model: Some(model), .. }) => Ok(model),
            Some(Entry { loads: 0, failure: Some(failure), .. }) => {
                fail!(ModelError, "model {name:?} failed to load: {}", failure.message())
            }
            Some(_) => fail!(Unavailable, "model {name:?} is still loading"),
            None => Err(self.not_found(name)),
        }
    }

    fn not_found(&self, name: &str) -> Error {
        let names: Vec<_> = self.by_name.keys().take(20).collect();
        let more = if names.len() < self.by_name.len() { " and more" } else { "" };
        error!(NotFound, "no model is called {name:?}; the daemon has {names:?}{more}")
    }

    fn check_room(&self, name: &str) -> Result<()> {
        if name.is_empty() || name.len() > limits::NAME_BYTES || name.contains(char::is_control) {
            let limit = limits::NAME_BYTES;
            fail!(
                InvalidRequest,
                "a model's name has 1 to {limit} bytes and no control characters, got {name:?}"
            );
        }
        if self.by_name.len() >= limits::MODELS && !self.by_name.contains_key(name) {
            fail!(
                Overloaded,
                "{} models are loaded, which is the limit; unload one",
                limits::MODELS
            );
        }
        Ok(())
    }

    fn add_task(&mut self, is_from_start: bool) -> Result<()> {
        if self.is_closed {
            fail!(Unavailable, "the daemon is stopping");
        }
        if self.tasks >= WAITING_TASKS && !is_from_start {
            fail!(Overloaded, "{WAITING_TASKS} loads and unloads are waiting, which is the limit");
        }
        self.tasks += 1;
        Ok(())
    }
}
