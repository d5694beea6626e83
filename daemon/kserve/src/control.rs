//! Lists, loads and unloads the models of repositories, and AMD's workers.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use itertools::Itertools;
use pillion_config::{Config, split_version, without_version};
use pillion_models::{Cause, Event, LoadRequest, ModelState, Origin};
use pillion_repository::{self as repository, Entry, Scope, Worker};
use pillion_runtime::quota::{Claim, Resource};
use serde_json::{Map, Value};
use tokio::sync::{Mutex, oneshot};

use crate::catalog::Catalog;
use crate::fault::{Fault, Result, blocking, fault, invalid, refuse};
use crate::proto::index::Model;
use crate::proto::{Index, ModelName};

pub struct Repositories {
    paths: Vec<PathBuf>,
    /// Held while a worker's endpoint is chosen and loaded.
    workers: Mutex<()>,
}

/// For one request. Its changes run as tasks, which finish even if the client leaves.
#[derive(Clone)]
pub struct ModelControl {
    pub catalog: Catalog,
    pub repositories: Arc<Repositories>,
    pub config: Arc<Config>,
}

impl Repositories {
    pub fn new(paths: Vec<PathBuf>) -> Self {
        Self { paths, workers: Mutex::default() }
    }

    fn folders(&self) -> impl Iterator<Item = PathBuf> {
        self.paths.iter().flat_map(|path| repository::model_folders(path))
    }

    /// By its folder's name, or else by the one that AMD's configuration gives it.
    fn read(&self, name: &str, version: Option<u64>) -> Option<Vec<Entry>> {
        let is_named = |folder: &PathBuf| folder.file_name().is_some_and(|it| it == name);
        self.folders().sorted_by_key(|folder| !is_named(folder)).find_map(|folder| {
            let entries = repository::read_model(&folder, Scope { version, ..Scope::default() });
            (is_named(&folder) || entries.last()?.listing.name == name).then_some(entries)
        })
    }
}

impl ModelControl {
    /// This reads the disk.
    pub fn index(&self, only_ready: bool) -> Index {
        let row = |name: &str, version: Option<u64>, state: &str, reason: &str| {
            let version = version.map(|it| it.to_string()).unwrap_or_default();
            Model { name: name.into(), version, state: state.into(), reason: reason.into() }
        };
        let (rights, states) = (self.catalog.client.rights(), self.catalog.models.states());
        let of_state = |(name, state): &(String, ModelState)| {
            let (plain, version) = (without_version(name), split_version(name).map(|it| it.1));
            match state {
                ModelState::Served(it) => {
                    row(&it.listing.name, Some(it.listing.version), "READY", "")
                }
                ModelState::Loading => row(plain, version, "LOADING", ""),
                ModelState::Failed(reason) => row(plain, version, "UNAVAILABLE", reason),
            }
        };
        let mut models: Vec<_> = states.iter().map(of_state).collect();
        let folders = self.repositories.folders();
        for Entry { listing, .. } in
            folders.flat_map(|it| repository::read_model(&it, Scope::default()))
        {
            if states.iter().all(|(name, _)| without_version(name) != listing.name) {
                models.push(row(&listing.name, Some(listing.version), "UNAVAILABLE", "unloaded"));
            }
        }
        models.retain(|it| rights.may_use(&it.name) && (!only_ready || it.state == "READY"));
        models.sort_by_cached_key(|it| (it.name.clone(), it.version.parse::<u64>().ok()));
        Index { models }
    }

    /// Reads the model's folder again, after loading any missing models that it uses. `parameter`
    /// is the first that the request has.
    pub async fn load(self, model: ModelName, parameter: Option<&String>) -> Result<()> {
        let rights = self.catalog.client.rights();
        rights.check_load().and(rights.check_use(&model.name))?;
        if let Some(key) = parameter {
            refuse!(
                Unimplemented,
                "a load takes no parameters, got {key:?}; change the model's files, and load it again"
            );
        }
        let (claim, version) = (self.claim()?, model.number()?);
        let task = tokio::spawn(async move {
            let (this, _claim) = (self.clone(), claim);
            let [steps, own] =
                blocking(move || this.read_with_steps(&model.name, version)).await??;
            let names: Vec<_> = own.iter().map(|entry| entry.name.clone()).collect();
            self.load_all(steps.into_iter().chain(own)).await?;
            let is_stale = |name: &String| {
                !names.contains(name)
                    && names.iter().any(|it| without_version(it) == without_version(name))
            };
            let stale = self.names().into_iter().filter(|name| version.is_none() && is_stale(name));
            self.unload_all(stale.collect()).await
        });
        task.await?
    }

    /// For a model that is not there, this does nothing.
    pub async fn unload(self, model: ModelName, with_steps: bool) -> Result<()> {
        self.catalog.client.rights().check_unload(&model.name, None)?;
        if self.worker_at(&model.name).is_some() {
            return tokio::spawn(async move { self.remove_instance(&model.name).await }).await?;
        }
        let (repositories, name) = (self.repositories.clone(), model.name.clone());
        let entries = blocking(move || repositories.read(&name, None)).await?.unwrap_or_default();
        let served = self.catalog.find(&model).ok().map(|it| it.listing.clone());
        if entries.is_empty() && served.as_ref().is_some_and(|it| it.folder.is_empty()) {
            refuse!(
                PermissionDenied,
                "{:?} is from no repository, so the gateway could not load it again",
                model.name
            );
        }
        let listings = entries.iter().map(|entry| &entry.listing).chain(served.as_deref());
        let steps =
            entries.iter().filter(|_| with_steps).flat_map(Entry::steps).map(without_version);
        let names: BTreeSet<_> = listings.map(|it| &*it.name).chain(steps).collect();
        let is_that_version = |name: &String| {
            self.catalog.get(name).is_ok_and(|it| it.listing.version.to_string() == model.version)
        };
        let all = self.names().into_iter().filter(|name| names.contains(without_version(name)));
        let chosen = all.filter(|name| model.version.is_empty() || is_that_version(name)).collect();
        tokio::spawn(async move { self.unload_all(chosen).await }).await?
    }

    /// Gives its endpoint, once that is ready.
    pub async fn load_worker(self, name: &str, parameters: &Map<String, Value>) -> Result<String> {
        self.catalog.client.rights().check_load()?;
        let folders = [&self.config.gateway.worker_folders[..], &self.repositories.paths].concat();
        let (worker, shares) = Worker::new(name, parameters, &folders)?;
        let claim = self.claim()?;
        tokio::spawn(async move { self.add_instance(worker, shares, claim).await }).await?
    }

    async fn add_instance(&self, mut worker: Worker, shares: bool, _: Claim) -> Result<String> {
        let (_lock, names) = (self.repositories.workers.lock().await, self.names());
        let alike = |name: &String| self.worker_at(name).filter(|it| it.is_like(&worker));
        let endpoint = match names.iter().find_map(|name| Some((name.clone(), alike(name)?))) {
            Some((endpoint, _)) if shares => return Ok(endpoint),
            Some((endpoint, running)) => {
                worker.instances += running.instances;
                endpoint
            }
            None => {
                Worker::endpoints().find(|it| !self.catalog.models.is_taken(it)).unwrap_or_default()
            }
        };
        self.catalog.client.rights().check_use(&endpoint)?;
        let outcome = self.load_all([Entry::of_worker(worker, &endpoint)]).await;
        if outcome.is_err() && !names.contains(&endpoint) {
            let _ = self.unload_unchecked(&endpoint).await;
        }
        outcome.map(|()| endpoint)
    }

    async fn remove_instance(&self, endpoint: &str) -> Result<()> {
        let _lock = self.repositories.workers.lock().await;
        match self.worker_at(endpoint) {
            Some(mut worker) if worker.instances > 1 => {
                worker.instances -= 1;
                self.load_all([Entry::of_worker(worker, endpoint)]).await
            }
            Some(_) => self.unload_all(vec![endpoint.into()]).await,
            None => Ok(()),
        }
    }

    fn claim(&self) -> Result<Claim> {
        Ok(self.catalog.client.account.claim(Resource::Loads, 1)?)
    }

    fn worker_at(&self, endpoint: &str) -> Option<Worker> {
        self.catalog.get(endpoint).ok()?.listing.worker.clone()
    }

    fn names(&self) -> Vec<String> {
        self.catalog.models.states().into_iter().map(|(name, _)| name).collect()
    }

    /// First come the entries of the models that it needs and that are not served.
    fn read_with_steps(&self, name: &str, version: Option<u64>) -> Result<[Vec<Entry>; 2]> {
        let all = self.repositories.read(name, version);
        let mut all =
            all.ok_or_else(|| fault!(NotFound, "no repository has a model called {name:?}"))?;
        if let Some(version) = version.filter(|&it| all.iter().all(|e| e.listing.version != it)) {
            refuse!(NotFound, "the `version_policy` of {name:?} does not serve version {version}");
        }
        let (own, mut at) = (all.len(), 0);
        while let Some(entry) = all.get(at) {
            let is_missing = |step: &&str| {
                self.catalog.get(step).is_err()
                    && all.iter().all(|it| it.listing.name != without_version(step))
            };
            let missing: BTreeSet<_> =
                entry.steps().filter(is_missing).map(|it| without_version(it).to_owned()).collect();
            all.extend(missing.iter().filter_map(|it| self.repositories.read(it, None)).flatten());
            at += 1;
        }
        Ok([all.drain(own..).rev().collect(), all])
    }

    /// Gives the first failure, once all are over.
    async fn load_all(&self, entries: impl IntoIterator<Item = Entry>) -> Result<()> {
        let mut outcomes = Vec::new();
        for entry in entries {
            let (name, path, (sender, outcome)) =
                (entry.name.clone(), entry.path.clone(), oneshot::channel());
            let mut sender = Some(sender);
            let listener = Box::new(move |event: Event<'_>| {
                if let Event::Done(outcome) = event {
                    sender.take().map(|sender| sender.send(outcome.map(drop)));
                }
            });
            let (settings, listing) = entry.settings(&self.config);
            let file = listing.worker.as_ref().and_then(|it| it.open(&path).ok()).map(Arc::new);
            let origin =
                Origin { file, listing: Some(listing), ..Origin::new(&path, &settings.text) };
            let request = LoadRequest {
                listener,
                ..LoadRequest::unasked(name.clone(), origin, Cause::Reload)
            };
            self.catalog.models.load(request)?;
            outcomes.push((name, outcome));
        }
        let mut first = Ok(());
        for (name, outcome) in outcomes {
            if let Err(error) = outcome.await.map_err(|_| Fault::stopping())? {
                first =
                    first.and(Err(invalid!("model {name:?} failed to load: {}", error.message())));
            }
        }
        first
    }

    async fn unload_all(&self, names: Vec<String>) -> Result<()> {
        for name in names {
            self.catalog.client.rights().check_unload(&name, None)?;
            self.unload_unchecked(&name).await?;
        }
        Ok(())
    }

    async fn unload_unchecked(&self, name: &str) -> Result<()> {
        let (_claim, (sender, outcome)) = (self.claim()?, oneshot::channel());
        // It can only fail if another has unloaded it meanwhile.
        self.catalog.models.unload(name, None, move |_| _ = sender.send(()))?;
        outcome.await.map_err(|_| Fault::stopping())
    }
}
