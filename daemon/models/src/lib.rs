//! Loads, checks, names and replaces models.
//!
//! It touches model files, engines and child processes, and hands what it loads to the runtime. It
//! knows no client's protocol.

pub mod backends;
mod batch_check;
mod budget;
mod change;
pub mod child;
pub mod compile;
mod decision;
mod engines;
mod files;
pub mod gpus;
mod handles;
mod hosted;
mod inspect;
mod loader;
mod model;
mod order;
mod origin;
pub mod pipeline;
mod pipelines;
pub mod provider;
mod providers;
mod reshape;
pub mod sandbox_load;
mod served;
pub mod supervisor_link;
mod table;
mod warmup;

use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use pillion_access::{Access, Rights};
use pillion_config::{Choice, split_version};
use pillion_protocol::{Error, ModelInfo, Result, error, fail};
use pillion_repository::Card;
use pillion_runtime::endpoint::{Directory, Endpoint};
use pillion_runtime::execute::Devices;
use pillion_runtime::observe::ModelStatus;
use pillion_runtime::quota::Resource;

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
use self::table::{Entries, Entry};
use crate::compile::Cache;
use crate::provider::Launcher;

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

/// How a name stands.
pub enum Standing {
    Served(Arc<Card>),
    Loading,
    Failed(String),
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
        let table = self.entries.0.read();
        match table.model(name, Some(rights)) {
            Ok(_) if table.is_closed => fail!(Unavailable, "the daemon is stopping"),
            Ok(served) if [0, served.info().fingerprint].contains(&fingerprint) => {
                self.lend(Found { served, table: &table }, action)
            }
            Err(error) if fingerprint == 0 || table.entry(name).is_some() => Err(error),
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

    /// Whether a client's repeat of the load that gave `fingerprint` has to yield: a model has been
    /// given this name, is loading under it, or had it when a crash lost it.
    pub fn has_precedence(&self, name: &str, fingerprint: u64) -> bool {
        self.entries.0.read().by_name.get(name).is_some_and(|entry| {
            let has_lost_another = entry.lost().is_some_and(|lost| lost != fingerprint);
            (entry.model.is_some() || entry.is_coming() || has_lost_another) && !entry.is_unnamed()
        })
    }

    pub fn is_taken(&self, name: &str) -> bool {
        self.entries.0.read().by_name.contains_key(name)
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

    /// For loads that no client asked for. All are listed before any starts, or a pipeline could
    /// miss a model that is about to come. Gives those that are refused.
    pub fn load_together(&self, orders: Vec<Order>) -> Vec<(String, Error)> {
        let (mut table, mut refused) = (self.entries.0.write(), Vec::new());
        for order in orders {
            let name = order.name.clone().unwrap_or_default();
            let listed = table.check_room(&name).and_then(|()| table.add_load(&order));
            let sent = listed.and_then(|()| self.send(Task::Load(Box::new(order))));
            refused.extend(sent.err().map(|error| (name, error)));
        }
        refused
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

    /// Of those that were given a name.
    pub fn standings(&self) -> Vec<(String, Standing)> {
        let standing = |entry: &Entry| match (&entry.model, &entry.failure) {
            (Some(served), _) => Standing::Served(served.card().clone()),
            (None, Some(error)) if !entry.is_coming() => Standing::Failed(error.message().into()),
            _ => Standing::Loading,
        };
        let table = self.entries.0.read();
        let named = table.by_name.iter().filter(|(_, entry)| !entry.is_unnamed());
        named.map(|(name, entry)| (name.clone(), standing(entry))).collect()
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
        action: &mut dyn FnMut(&dyn Endpoint) -> Result<()>,
    ) -> Result<()> {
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
