//! The models that the daemon serves, by name.

mod budget;
mod change;
mod decision;
mod hosted;
mod inspect;
mod loader;
mod model;
mod order;
mod origin;
mod pipelines;
mod probe;
mod providers;
mod rehearsal;
mod reshape;
mod samples;
mod served;
pub mod trial;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use parking_lot::RwLock;
use pillion_protocol::{Error, ErrorKind, ModelInfo, Result, error, fail, limits};

pub use self::change::Change;
pub use self::decision::{Decision, decide, gpus_for};
pub use self::inspect::Inspected;
use self::loader::Task;
pub use self::model::Model;
pub use self::order::{Cause, Event, Order};
pub use self::origin::Origin;
pub use self::providers::LINGER;
pub use self::served::Found;
use self::served::Served;
use crate::access::{Access, Claim, Resource, Rights};
use crate::compile::Cache;
use crate::config::{Choice, split_version};
use crate::directory::{Directory, Target};
use crate::execute::Devices;
use crate::observe::ModelStatus;
use crate::provider::Launcher;
use crate::repository::Card;
use crate::request::later;

const WAITING_TASKS: usize = 4096;
const WAITERS: usize = 4096;

pub type Waiter = Box<dyn FnOnce(Result<&ModelInfo>) + Send + Sync>;

#[derive(Clone)]
pub struct Models {
    entries: Arc<Entries>,
    access: Arc<Access>,
    devices: Arc<Devices>,
    pub launcher: Arc<Launcher>,
    tasks: mpsc::Sender<Task>,
}

/// What all of a daemon's models share.
pub struct Surroundings {
    pub devices: Arc<Devices>,
    pub access: Arc<Access>,
    pub cache: Cache,
    pub launcher: Arc<Launcher>,
    /// For copies of weights.
    pub scratch: PathBuf,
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
    /// The loads that the daemon is not ready without.
    starting: Vec<String>,
    is_closed: bool,
    /// For models that name none.
    engine: Choice,
    budget: Option<usize>,
    /// The names that the daemon's own providers offer, and how long each may take to start.
    promised: BTreeMap<String, std::time::Duration>,
}

#[derive(Default)]
struct Entry {
    model: Option<Served>,
    loads: usize,
    /// Until when a provider is expected to offer it.
    awaited: Option<Instant>,
    progress: Option<String>,
    /// Why a model is not there, where no client has been told.
    failure: Option<Error>,
    waiters: Vec<Waiter>,
    tenure: Option<Tenure>,
    /// Present if its providers run a repository's `model.py`.
    hosted: Option<hosted::Hosted>,
}

/// How a name stands.
pub enum Standing {
    Served(Arc<Card>),
    Loading,
    Failed(String),
}

/// Whose a name is.
struct Tenure {
    /// `None` for the daemon's.
    loader: Option<u32>,
    is_by_default: bool,
    /// It is counted against whoever took the name first.
    _claim: Option<Claim>,
}

impl Models {
    pub fn new(around: Surroundings) -> std::io::Result<Self> {
        let (tasks, waiting) = mpsc::channel();
        let Surroundings { access, devices, launcher, .. } = &around;
        let (access, devices, launcher) = (access.clone(), devices.clone(), launcher.clone());
        let models = Self { entries: Arc::default(), access, devices, launcher, tasks };
        loader::start(&models, around, waiting).map(|()| models)
    }

    pub fn configure(&self, engine: Choice, budget: Option<usize>) {
        let mut table = self.entries.0.write();
        (table.engine, table.budget) = (engine, budget);
        let _ = self.send(Task::Review);
    }

    /// Gives `action` the model, which stays loaded meanwhile. A `fingerprint` of 0 takes any.
    pub fn with<T>(
        &self,
        name: &str,
        fingerprint: u64,
        rights: &Rights,
        action: impl FnOnce(Found<'_>) -> Result<T>,
    ) -> Result<T> {
        rights.check_use(name)?;
        let _hold = later::hold();
        let table = self.entries.0.read();
        match table.model(name, Some(rights)) {
            Ok(_) if table.is_closed => fail!(Unavailable, "the daemon is stopping"),
            Ok(served) if [0, served.info().fingerprint].contains(&fingerprint) => {
                self.lend(Found { served, table: &table }, action)
            }
            Err(error) if fingerprint == 0 || error.kind() != ErrorKind::NotFound => Err(error),
            _ => Err(replaced(name)),
        }
    }

    fn lend<T>(&self, found: Found<'_>, action: impl FnOnce(Found<'_>) -> Result<T>) -> Result<T> {
        let outcome = action(found)?;
        if let Some(model) = found.served.engine().filter(|model| model.take_wake_call()) {
            self.send(Task::Wake(model.info().name.clone()))?;
        }
        Ok(outcome)
    }

    /// Whether a model has been given this name, or is loading under it.
    pub fn has(&self, name: &str) -> bool {
        let is_given =
            |entry: &Entry| !entry.tenure.as_ref().is_some_and(|tenure| tenure.is_by_default);
        let table = self.entries.0.read();
        table
            .by_name
            .get(name)
            .is_some_and(|entry| (entry.model.is_some() || entry.is_coming()) && is_given(entry))
    }

    /// Calls `waiter` now, or when the model has finished loading.
    pub fn when_loaded(&self, name: &str, rights: &Rights, waiter: Waiter) {
        if let Err(error) = rights.check_use(name) {
            return waiter(Err(error));
        }
        let mut table = self.entries.0.write();
        let plain = split_version(name).filter(|_| !table.by_name.contains_key(name));
        let awaited = plain.map_or(name, |(plain, _)| plain);
        match table.by_name.get_mut(awaited).filter(|entry| entry.is_coming()) {
            Some(entry) if entry.waiters.len() < WAITERS => entry.waiters.push(waiter),
            _ => waiter(table.model(name, Some(rights)).map(Served::info)),
        }
    }

    /// Loads and unloads happen one at a time, in the order asked.
    pub fn load(&self, mut order: Order) -> Result<()> {
        let mut table = self.entries.0.write();
        if let Some(name) = &order.name {
            table.check_room(name)?;
            if let Some((rights, loader)) = order.rights().zip(order.origin.loader.as_ref()) {
                rights.check_use(name)?;
                // It is counted later, but a refusal should not wait for its turn.
                self.access
                    .account(loader, rights)
                    .claim(Resource::Models, usize::from(!table.by_name.contains_key(name)))?;
            }
        }
        let ahead = table.tasks;
        table.add_load(&order)?;
        drop(table);
        if ahead > 0 {
            (order.listener)(Event::Progress("waiting for other models to load"));
        }
        self.send(Task::Load(Box::new(order)))
    }

    /// `rights` are those of the client that asks, if one does.
    pub fn unload(
        &self,
        name: &str,
        rights: Option<Arc<Rights>>,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<()> {
        self.entries.0.write().add_task(rights.is_some())?;
        self.send(Task::Unload(name.to_owned(), rights, Box::new(done)))
    }

    /// Refuses new work, and hurries what is queued.
    pub fn close(&self) {
        let mut table = self.entries.0.write();
        table.is_closed = true;
        table.served().for_each(|served| table.close_unless_a_step(served));
    }

    /// Why the daemon is not ready, as far as its models go.
    pub fn unreadiness(&self, may_see: impl Fn(&str) -> bool) -> Option<String> {
        let table = self.entries.0.read();
        let awaited = table.by_name.iter().filter(|(_, entry)| entry.awaited.is_some());
        let promised =
            awaited.map(|(name, _)| name).filter(|name| table.promised.contains_key(*name));
        let mut missing = table.starting.iter().chain(promised).peekable();
        let is_loading = missing.peek().is_some();
        let names: Vec<_> = missing.filter(|name| may_see(name)).take(20).collect();
        let loading = is_loading.then(|| format!("loading {names:?}"));
        table.is_closed.then(|| "stopping".into()).or(loading)
    }

    pub fn status(&self) -> Vec<ModelStatus> {
        let (table, verdicts) = (self.entries.0.read(), self.access.verdicts());
        let status = |(name, entry): (&String, &Entry)| {
            let mut status = entry.model.as_ref().map(Served::status).unwrap_or_default();
            status.name = name.clone();
            status.progress = entry.progress.clone().or(status.progress);
            status.error = entry.failure.as_ref().map(|error| error.message().to_owned());
            let state = match &entry.model {
                Some(_) if entry.engine().is_some_and(Model::is_asleep) => "asleep",
                Some(_) => "ready",
                None if entry.is_coming() => "loading",
                None if verdicts
                    .quarantined()
                    .any(|held| status.error.as_ref() == Some(&held.reason)) =>
                {
                    "quarantined"
                }
                None => "failed",
            };
            ModelStatus { state: state.into(), ..status }
        };
        table.by_name.iter().map(status).collect()
    }

    pub fn standings(&self) -> Vec<(String, Standing)> {
        let standing = |entry: &Entry| match (&entry.model, &entry.failure) {
            (Some(served), _) => Standing::Served(served.card().clone()),
            (None, Some(error)) if !entry.is_coming() => Standing::Failed(error.message().into()),
            _ => Standing::Loading,
        };
        let table = self.entries.0.read();
        table.by_name.iter().map(|(name, entry)| (name.clone(), standing(entry))).collect()
    }

    fn send(&self, task: Task) -> Result<()> {
        self.tasks
            .send(task)
            .map_err(|_| error!(Unavailable, "the daemon can no longer load models"))
    }
}

/// Whoever loaded the pipeline had the right to use its steps. They go on while the daemon stops.
impl Directory for Models {
    fn with_step(
        &self,
        model: &str,
        action: &mut dyn FnMut(&dyn Target) -> Result<()>,
    ) -> Result<()> {
        let _hold = later::hold();
        let table = self.entries.0.read();
        self.lend(Found { served: table.model(model, None)?, table: &table }, |found| {
            action(&found)
        })
    }
}

fn replaced(name: &str) -> Error {
    error!(
        NotFound,
        "the model that was called {name:?} has been unloaded or replaced; load it again"
    )
}

impl Entry {
    fn is_coming(&self) -> bool {
        self.model.is_none() && (self.loads > 0 || self.awaited.is_some())
    }

    fn is_vacant(&self) -> bool {
        self.model.is_none() && !self.is_coming() && self.failure.is_none() && self.hosted.is_none()
    }

    fn engine(&self) -> Option<&Model> {
        self.model.as_ref()?.engine()
    }

    /// For a lookup, whether it waited for the load or came after. The error of a client's load
    /// is for that client alone.
    fn absence(&self, name: &str) -> Error {
        match &self.failure {
            Some(cause) => error!(ModelError, "model {name:?} failed to load: {}", cause.message()),
            None => error!(NotFound, "no model is called {name:?}; its load failed or was ended"),
        }
    }
}

impl Table {
    fn served(&self) -> impl Iterator<Item = &Served> {
        self.by_name.values().filter_map(|entry| entry.model.as_ref())
    }

    fn models(&self) -> impl Iterator<Item = &Model> {
        self.served().filter_map(Served::engine)
    }

    /// The version that has a model's plain name also answers to its number.
    fn entry(&self, name: &str) -> Option<&Entry> {
        self.by_name.get(name).or_else(|| {
            let (plain, version) = split_version(name)?;
            let may_be_it = |entry: &&Entry| {
                entry.model.as_ref().is_none_or(|it| it.listed_version() == version)
            };
            self.by_name.get(plain).filter(may_be_it)
        })
    }

    /// Without `rights`, the error names no other model.
    fn model(&self, name: &str, rights: Option<&Rights>) -> Result<&Served> {
        match self.entry(name) {
            Some(Entry { model: Some(model), .. }) => Ok(model),
            Some(entry) if !entry.is_coming() && entry.failure.is_some() => {
                Err(entry.absence(name))
            }
            Some(_) => fail!(Unavailable, "model {name:?} is still loading"),
            None if rights.is_none() => fail!(NotFound, "no model is called {name:?}"),
            None => Err(self.not_found(name, rights)),
        }
    }

    /// A pipeline's requests must be able to reach their last step.
    fn close_unless_a_step(&self, served: &Served) {
        let is_it = |step| {
            self.model(step, None).is_ok_and(|it| it.info().name == served.info().name)
                || step == served.info().name
        };
        if !self.served().flat_map(Served::steps).any(is_it) {
            served.close();
        }
    }

    fn not_found(&self, name: &str, rights: Option<&Rights>) -> Error {
        let mut seen =
            self.by_name.keys().filter(|name| rights.is_none_or(|rights| rights.may_use(name)));
        let names: Vec<_> = seen.by_ref().take(20).collect();
        let more = if seen.next().is_some() { " and more" } else { "" };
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

    fn add_load(&mut self, order: &Order) -> Result<()> {
        self.add_task(order.rights().is_some())?;
        if let Some(name) = &order.name {
            self.by_name.entry(name.clone()).or_default().loads += 1;
            self.starting.extend(matches!(order.cause, Cause::Start).then(|| name.clone()));
        }
        Ok(())
    }

    fn add_task(&mut self, is_for_a_client: bool) -> Result<()> {
        if is_for_a_client && self.is_closed {
            fail!(Unavailable, "the daemon is stopping");
        }
        if is_for_a_client && self.tasks >= WAITING_TASKS {
            fail!(Overloaded, "{WAITING_TASKS} loads and unloads are waiting, which is the limit");
        }
        self.tasks += 1;
        Ok(())
    }
}
