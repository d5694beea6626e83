//! Lists, loads and unloads the models of repositories, and AMD's workers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use pillion_config::{split_version, without_version};
use pillion_models::{Cause, Event, LoadRequest, ModelState, Origin};
use pillion_repository::proto::index::Model;
use pillion_repository::proto::{Index, ModelName};
use pillion_repository::{self as repository, Entry, Scope, Value, Worker};
use pillion_runtime::quota::Resource;
use tokio::sync::oneshot;

use super::fault::{Result, fault};
use super::visitor::Visitor;

/// Runs `work` where it holds up no other connection.
pub async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|_| fault!(Internal, "a bug in pillion; please report it"))
}

/// Sees `work` through, even if its caller leaves.
async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.map_err(|_| fault!(Internal, "a bug in pillion; please report it"))?
}

impl Visitor {
    /// This reads the disk.
    pub fn index(&self, only_ready: bool) -> Index {
        let model = |name: &str, version: Option<u64>, state: &str, reason: &str| {
            let version = version.map(|it| it.to_string()).unwrap_or_default();
            Model { name: name.into(), version, state: state.into(), reason: reason.into() }
        };
        let (rights, states) = (self.rights(), self.gateway.models.states());
        let of_state = |(name, state): &(String, ModelState)| {
            let version = split_version(name).map(|(_, version)| version);
            match state {
                ModelState::Served(card) => {
                    model(&card.listing.name, Some(card.listing.version), "READY", "")
                }
                ModelState::Loading => model(without_version(name), version, "LOADING", ""),
                ModelState::Failed(reason) => {
                    model(without_version(name), version, "UNAVAILABLE", reason)
                }
            }
        };
        let mut models: Vec<_> = states.iter().map(of_state).collect();
        let all =
            self.folders().into_iter().flat_map(|it| repository::read_model(&it, Scope::default()));
        let is_known = |entry: &Entry| {
            states.iter().any(|(name, _)| without_version(name) == entry.listing.name)
        };
        let unloaded = all.filter(|entry| !is_known(entry));
        models.extend(unloaded.map(|it| {
            model(&it.listing.name, Some(it.listing.version), "UNAVAILABLE", "unloaded")
        }));
        models.retain(|it| rights.may_use(&it.name) && (!only_ready || it.state == "READY"));
        models.sort_by_cached_key(|it| (it.name.clone(), it.version.parse::<u64>().ok()));
        Index { models }
    }

    /// Reads the model's folder again, after loading any missing models that it uses.
    pub async fn load(self: Arc<Self>, model: ModelName, parameters: Vec<String>) -> Result<()> {
        let rights = self.rights();
        rights.check_load().and(rights.check_use(&model.name))?;
        if let Some(key) = parameters.first() {
            return Err(fault!(
                Unimplemented,
                "a load takes no parameters, got {key:?}; change the model's files, and load it again"
            ));
        }
        let claim = self.account.claim(Resource::Loads, 1)?;
        let version =
            Some(&model.version).filter(|it| !it.is_empty()).map(|it| it.parse()).transpose();
        let version = version.map_err(|_| {
            fault!(InvalidArgument, "expected a number as the version, got {:?}", model.version)
        })?;
        to_the_end(async move {
            let (visitor, _claim) = (self.clone(), claim);
            let (steps, own) =
                aside(move || visitor.read_with_steps(&model.name, version)).await??;
            let names: Vec<_> = own.iter().map(|entry| entry.name.clone()).collect();
            self.load_all(steps.into_iter().chain(own)).await?;
            let is_stale = |name: &String| {
                !names.contains(name)
                    && names.iter().any(|it| without_version(it) == without_version(name))
            };
            let stale = self.names().into_iter().filter(|name| version.is_none() && is_stale(name));
            self.unload_all(stale.collect()).await
        })
        .await
    }

    /// For a model that is not there, this does nothing.
    pub async fn unload(self: Arc<Self>, model: ModelName, with_steps: bool) -> Result<()> {
        self.rights().check_unload(&model.name, None)?;
        if self.worker_at(&model.name).is_some() {
            return to_the_end(async move { self.remove_instance(&model.name).await }).await;
        }
        let (visitor, name) = (self.clone(), model.name.clone());
        let entries = aside(move || visitor.read(&name, None)).await?.unwrap_or_default();
        let card = self.card_of(&model).ok();
        if entries.is_empty() && card.as_ref().is_some_and(|it| it.listing.folder.is_empty()) {
            return Err(fault!(
                PermissionDenied,
                "{:?} is from no repository, so the gateway could not load it again",
                model.name
            ));
        }
        let mut names: BTreeSet<_> = entries.iter().map(|it| it.listing.name.clone()).collect();
        names.extend(card.map(|it| it.listing.name.clone()));
        names.extend(
            entries
                .iter()
                .filter(|_| with_steps)
                .flat_map(Entry::steps)
                .map(|it| without_version(it).into()),
        );
        let is_that_version = |name: &String| {
            self.card(name).is_ok_and(|it| it.listing.version.to_string() == model.version)
        };
        let all = self.names().into_iter().filter(|name| names.contains(without_version(name)));
        let chosen = all.filter(|name| model.version.is_empty() || is_that_version(name)).collect();
        to_the_end(async move { self.unload_all(chosen).await }).await
    }

    /// Gives its endpoint, once that is ready.
    pub async fn load_worker(
        self: Arc<Self>,
        name: &str,
        parameters: &BTreeMap<String, Value>,
    ) -> Result<String> {
        self.rights().check_load()?;
        let named = self.gateway.policy().config.gateway.worker_folders.clone();
        let folders = [named, self.gateway.repositories.clone()].concat();
        let ((mut worker, shares), claim) =
            (Worker::new(name, parameters, &folders)?, self.account.claim(Resource::Loads, 1)?);
        to_the_end(async move {
            let (_turn, _claim, names) = (self.gateway.workers.lock().await, claim, self.names());
            let alike = names.iter().find_map(|name| {
                Some((name, self.worker_at(name).filter(|it| it.is_like(&worker))?))
            });
            let endpoint = match alike {
                Some((endpoint, _)) if shares => return Ok(endpoint.clone()),
                Some((endpoint, running)) => {
                    worker.instances += running.instances;
                    endpoint.clone()
                }
                None => Worker::endpoints()
                    .find(|it| !self.gateway.models.is_taken(it))
                    .unwrap_or_default(),
            };
            self.rights().check_use(&endpoint)?;
            let outcome = self.load_all([worker.entry(&endpoint)]).await;
            if outcome.is_err() && !names.contains(&endpoint) {
                let _ = self.unload_unchecked(&endpoint).await;
            }
            outcome.map(|()| endpoint)
        })
        .await
    }

    async fn remove_instance(&self, endpoint: &str) -> Result<()> {
        let _turn = self.gateway.workers.lock().await;
        match self.worker_at(endpoint) {
            Some(mut worker) if worker.instances > 1 => {
                worker.instances -= 1;
                self.load_all([worker.entry(endpoint)]).await
            }
            Some(_) => self.unload_all(vec![endpoint.into()]).await,
            None => Ok(()),
        }
    }

    fn worker_at(&self, endpoint: &str) -> Option<Worker> {
        self.card(endpoint).ok()?.listing.worker.clone()
    }

    fn names(&self) -> Vec<String> {
        self.gateway.models.states().into_iter().map(|(name, _)| name).collect()
    }

    fn folders(&self) -> Vec<PathBuf> {
        self.gateway.repositories.iter().flat_map(|it| repository::model_folders(it)).collect()
    }

    /// By its folder's name, or else by the one that AMD's configuration gives it.
    fn read(&self, name: &str, version: Option<u64>) -> Option<Vec<Entry>> {
        let mut folders = self.folders();
        let is_named = |folder: &PathBuf| folder.file_name().is_some_and(|it| it == name);
        folders.sort_by_key(|folder| !is_named(folder));
        folders.iter().find_map(|folder| {
            let entries = repository::read_model(folder, Scope { version, ..Scope::default() });
            (is_named(folder) || entries.last()?.listing.name == name).then_some(entries)
        })
    }

    /// First come the entries of the models that it needs and that are not served.
    fn read_with_steps(
        &self,
        name: &str,
        version: Option<u64>,
    ) -> Result<(Vec<Entry>, Vec<Entry>)> {
        let mut all = self
            .read(name, version)
            .ok_or_else(|| fault!(NotFound, "no repository has a model called {name:?}"))?;
        if let Some(version) =
            version.filter(|&it| all.iter().all(|entry| entry.listing.version != it))
        {
            return Err(fault!(
                NotFound,
                "the `version_policy` of {name:?} does not serve version {version}"
            ));
        }
        let (own, mut at) = (all.len(), 0);
        while let Some(entry) = all.get(at) {
            let is_missing = |step: &&str| {
                self.card(step).is_err()
                    && all.iter().all(|it| it.listing.name != without_version(step))
            };
            let missing: BTreeSet<_> =
                entry.steps().filter(is_missing).map(|it| without_version(it).to_owned()).collect();
            all.extend(missing.iter().filter_map(|step| self.read(step, None)).flatten());
            at += 1;
        }
        let mut steps = all.split_off(own);
        steps.reverse();
        Ok((steps, all))
    }

    /// Gives the first failure, once all are over.
    async fn load_all(&self, entries: impl IntoIterator<Item = Entry>) -> Result<()> {
        let (config, mut outcomes) = (self.gateway.policy().config.clone(), Vec::new());
        for entry in entries {
            let (name, path, (sender, outcome)) =
                (entry.name.clone(), entry.path.clone(), oneshot::channel());
            let mut sender = Some(sender);
            let listener = Box::new(move |event: Event<'_>| {
                if let Event::Done(outcome) = event {
                    sender.take().map(|sender| sender.send(outcome.map(drop)));
                }
            });
            let (settings, listing) = entry.settings(&config);
            let file = listing.worker.as_ref().and_then(|it| it.open(&path).ok()).map(Arc::new);
            let origin =
                Origin { file, listing: Some(listing), ..Origin::new(&path, &settings.text) };
            self.gateway.models.load(LoadRequest {
                listener,
                ..LoadRequest::unasked(name.clone(), origin, Cause::Reload)
            })?;
            outcomes.push((name, outcome));
        }
        let mut first = Ok(());
        for (name, outcome) in outcomes {
            let outcome =
                outcome.await.map_err(|_| fault!(Unavailable, "the daemon is stopping"))?;
            first = first.and(outcome.map_err(|error| {
                fault!(InvalidArgument, "model {name:?} failed to load: {}", error.message())
            }));
        }
        first
    }

    async fn unload_all(&self, names: Vec<String>) -> Result<()> {
        for name in names {
            self.rights().check_unload(&name, None)?;
            self.unload_unchecked(&name).await?;
        }
        Ok(())
    }

    async fn unload_unchecked(&self, name: &str) -> Result<()> {
        let (_claim, (sender, outcome)) =
            (self.account.claim(Resource::Loads, 1)?, oneshot::channel());
        // It can only fail if another has unloaded it meanwhile.
        self.gateway.models.unload(name, None, move |_| _ = sender.send(()))?;
        outcome.await.map_err(|_| fault!(Unavailable, "the daemon is stopping"))
    }
}
