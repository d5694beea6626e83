//! The handle that the rest of the daemon has on its models.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::RwLock;
use pillion_access::Rights;
use pillion_config::{Choice, split_version};
use pillion_protocol::{Result, error, fail};
use pillion_repository::Metadata;
use pillion_runtime::endpoint::{Directory, Endpoint};
use pillion_runtime::observe::{HolderStatus, ModelStatus, Quarantine, SequenceMeter};
use pillion_runtime::quota::Resource;

use super::found::Found;
use super::holders::Holders;
use super::served::Served;
use super::table::{Entry, Table, Waiter};
use crate::load_request::{Cause, LoadRequest, Task};
use crate::origin::Origin;
use crate::running::{Model, replaced};
use crate::services::Services;

const WAITERS: usize = 4096;

#[derive(Clone)]
pub struct Models {
    /// A model is only taken out under the write lock, so a request that found it under the read
    /// lock gets into its queue.
    pub(crate) table: Arc<RwLock<Table>>,
    pub(crate) holders: Arc<Holders>,
    pub(crate) services: Arc<Services>,
    /// Counts those that requests name by a correlation id, which only the gateway's do.
    pub sequences_by_id: Arc<SequenceMeter>,
    pub(crate) tasks: mpsc::Sender<Task>,
}

/// Where an ensemble finds its steps: as [`Found::as_configured`] gives them.
pub struct AsConfigured(pub Models);

pub enum ModelState {
    Served(Arc<Metadata>),
    Loading,
    Failed(String),
}

impl Models {
    pub fn configure(&self, engine: Choice, budget: Option<usize>, session_linger: Duration) {
        let mut table = self.table.write();
        (table.engine, table.budget, table.session_linger) = (engine, budget, session_linger);
        let _ = self.send(Task::Review);
    }

    /// For a connection that has been told of the model. Any lock may be held.
    pub fn hold(&self, name: &str, holder: HolderStatus) {
        self.holders.add(name, holder);
    }

    /// Ends its hold on one model, or on all.
    pub fn release(&self, connection: u64, name: Option<&str>) {
        if self.holders.remove(connection, name) {
            let _ = self.send(Task::Review);
        }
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
        let table = self.table.read();
        match table.model(name, Some(rights)) {
            Ok(_) if table.is_closed => fail!(Unavailable, "the daemon is stopping"),
            Ok(served) if [0, served.info().fingerprint].contains(&fingerprint) => {
                self.lend(Found::new(served, &table, self), action)
            }
            Err(error) if fingerprint == 0 || table.entry(name).is_some() => Err(error),
            _ => Err(replaced(name)),
        }
    }

    /// As [`Models::with`], for work that has been allowed and accepted before.
    pub(crate) fn with_any<T>(
        &self,
        name: &str,
        action: impl FnOnce(Found<'_>) -> Result<T>,
    ) -> Result<T> {
        let table = self.table.read();
        self.lend(Found::new(table.model(name, None)?, &table, self), action)
    }

    fn lend<T>(&self, found: Found<'_>, action: impl FnOnce(Found<'_>) -> Result<T>) -> Result<T> {
        let outcome = action(found)?;
        if let Some(model) = found.served.engine().filter(|model| model.take_wake_call()) {
            self.send(Task::Wake(model.info.name.clone()))?;
        }
        Ok(outcome)
    }

    /// Whether a client's repeat of the load that gave `fingerprint` has to yield: a model has been
    /// given this name, is loading under it, or had it when a crash lost it.
    pub fn has_precedence(&self, name: &str, fingerprint: u64) -> bool {
        self.table.read().by_name.get(name).is_some_and(|entry| {
            let has_lost_another = entry.lost().is_some_and(|lost| lost != fingerprint);
            (entry.model.is_some() || entry.is_coming() || has_lost_another) && !entry.is_unnamed()
        })
    }

    pub fn is_taken(&self, name: &str) -> bool {
        self.table.read().by_name.contains_key(name)
    }

    /// Calls `waiter` now, or when the model has finished loading.
    pub fn when_loaded(&self, name: &str, rights: &Rights, waiter: Waiter) {
        if let Err(error) = rights.check_use(name) {
            return waiter(Err(error));
        }
        let mut table = self.table.write();
        let plain = split_version(name).filter(|_| !table.by_name.contains_key(name));
        let awaited = plain.map_or(name, |(plain, _)| plain);
        match table.by_name.get_mut(awaited).filter(|entry| entry.is_coming()) {
            Some(entry) if entry.waiters.len() < WAITERS => entry.waiters.push(waiter),
            _ => waiter(table.model(name, Some(rights)).map(Served::info)),
        }
    }

    /// Loads run side by side, but those of one name in the order asked.
    pub fn load(&self, request: LoadRequest) -> Result<()> {
        let mut table = self.table.write();
        if let Some(name) = &request.name {
            table.check_room(name)?;
            if let Some((rights, loader)) = request.rights().zip(request.origin.loader.as_ref()) {
                rights.check_use(name)?;
                // It is counted later, but a refusal should not wait for its turn.
                let more = usize::from(!table.by_name.contains_key(name));
                self.services.access.account(loader, rights).claim(Resource::Models, more)?;
            }
        }
        table.add_load(&request)?;
        drop(table);
        self.send(Task::Load(Box::new(request)))
    }

    /// For loads that no client asked for. All are listed before any starts, or a pipeline could
    /// miss a model that is about to come.
    pub fn load_together(&self, all: Vec<(String, Origin)>, cause: fn() -> Cause) {
        let mut table = self.table.write();
        for (model, origin) in all {
            let request = LoadRequest::unasked(model.clone(), origin, cause());
            let listed = table.check_room(&model).and_then(|()| table.add_load(&request));
            if let Err(error) = listed.and_then(|()| self.send(Task::Load(Box::new(request)))) {
                tracing::error!(model, "cannot load: {}", error.message());
            }
        }
    }

    /// `rights` are those of the client that asks, if one does.
    pub fn unload(
        &self,
        name: &str,
        rights: Option<Arc<Rights>>,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<()> {
        self.table.write().add_task(rights.is_some())?;
        self.send(Task::Unload(name.to_owned(), rights, Box::new(done)))
    }

    /// Refuses new work, and hurries what is queued.
    pub fn close(&self) {
        let mut table = self.table.write();
        table.is_closed = true;
        table.served().for_each(|served| table.close_unless_a_step(served));
        table.served().filter_map(Served::sequences).for_each(|it| it.end_backlog());
    }

    /// Why the daemon is not ready, as far as its models go.
    pub fn unreadiness(&self, may_see: impl Fn(&str) -> bool) -> Option<String> {
        let table = self.table.read();
        let is_awaited =
            |name: &&String| table.by_name.get(*name).is_some_and(|it| it.offer_due.is_some());
        let offers = table.own_offers.keys().filter(is_awaited);
        let mut missing = table.starting.iter().chain(offers).peekable();
        let is_loading = missing.peek().is_some();
        let names: Vec<_> = missing.filter(|name| may_see(name)).take(20).collect();
        let loading = is_loading.then(|| format!("loading {names:?}"));
        table.is_closed.then(|| "stopping".into()).or(loading)
    }

    pub fn status(&self) -> Vec<ModelStatus> {
        let (table, quarantine) = (self.table.read(), self.services.access.quarantine());
        let status = |(name, entry): (&String, &Entry)| {
            let mut status = entry.model.as_ref().map(Served::status).unwrap_or_default();
            (status.name, status.clients) = (name.clone(), self.holders.of(name));
            status.sequences = entry.sequences.counts();
            let last_use = status.queues.iter().filter_map(|queue| queue.last_active).max();
            status.idle_s = last_use.map(|it| it.elapsed().as_secs_f64());
            status.progress = entry.progress.clone().or(status.progress);
            status.error = entry.failure.as_ref().map(|error| error.message().to_owned());
            let explains = |it: &Quarantine| status.error.as_ref() == Some(&it.reason);
            let state = match &entry.model {
                Some(_) if entry.engine().is_some_and(Model::is_asleep) => "asleep",
                Some(_) => "ready",
                None if entry.is_coming() => "loading",
                None if quarantine.quarantined().any(explains) => "quarantined",
                None => "failed",
            };
            ModelStatus { state: state.into(), ..status }
        };
        table.by_name.iter().map(status).collect()
    }

    /// Of those that were given a name.
    pub fn states(&self) -> Vec<(String, ModelState)> {
        let state = |entry: &Entry| match (&entry.model, &entry.failure) {
            (Some(served), _) => ModelState::Served(served.metadata().clone()),
            (None, Some(error)) if !entry.is_coming() => ModelState::Failed(error.message().into()),
            _ => ModelState::Loading,
        };
        let table = self.table.read();
        let named = table.by_name.iter().filter(|(_, entry)| !entry.is_unnamed());
        named.map(|(name, entry)| (name.clone(), state(entry))).collect()
    }

    /// Gives a function that has the loader look at its pending loads again.
    pub fn reviewer(&self) -> impl Fn() + Send + Sync + use<> {
        let tasks = self.tasks.clone();
        move || _ = tasks.send(Task::Review)
    }

    pub(super) fn send(&self, task: Task) -> Result<()> {
        let sent = self.tasks.send(task);
        sent.map_err(|_| error!(Unavailable, "the daemon can no longer load models"))
    }
}

/// Whoever loaded the pipeline had the right to use its steps. They go on while the daemon stops.
impl Directory for Models {
    fn with_step(
        &self,
        model: &str,
        action: &mut dyn FnMut(&dyn Endpoint) -> Result<()>,
    ) -> Result<()> {
        self.with_any(model, |it| action(&it))
    }
}

impl Directory for AsConfigured {
    fn with_step(
        &self,
        model: &str,
        action: &mut dyn FnMut(&dyn Endpoint) -> Result<()>,
    ) -> Result<()> {
        self.0.with_any(model, |it| action(&it.as_configured()))
    }
}
