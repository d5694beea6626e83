//! What stands behind each name, or is on its way there.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pillion_access::Rights;
use pillion_config::{Choice, split_version};
use pillion_protocol::{Error, ErrorKind, ModelInfo, Result, error, fail, limits};
use pillion_repository::Listing;
use pillion_runtime::observe::SequenceMeter;
use pillion_runtime::pipeline::Pipeline;
use pillion_runtime::quota::Claim;
use pillion_tensor::signature::fingerprint;

use super::served::{Body, Served, step_models};
use crate::load_request::{Cause, LoadRequest};
use crate::origin::Origin;
use crate::provider::Processes;
use crate::running::Model;

const WAITING_TASKS: usize = 4096;

pub type Waiter = Box<dyn FnOnce(Result<&ModelInfo>) + Send + Sync>;

#[derive(Default)]
pub struct Table {
    pub by_name: BTreeMap<String, Entry>,
    /// Loads and unloads that have not finished.
    pub tasks: usize,
    /// The loads that the daemon is not ready without.
    pub starting: Vec<String>,
    pub is_closed: bool,
    /// For models that name none.
    pub engine: Choice,
    pub budget: Option<usize>,
    pub session_linger: Duration,
    /// The names that the daemon's own providers offer, and how long each may take to start.
    pub own_offers: BTreeMap<String, Duration>,
}

#[derive(Default)]
pub struct Entry {
    pub model: Option<Served>,
    pub loads: usize,
    /// As the last of those will have it, until there is an `owner`.
    awaits_unnamed: bool,
    /// Until when a provider is expected to offer it.
    pub offer_due: Option<Instant>,
    pub progress: Option<String>,
    /// Why a model is not there, where no client has been told.
    pub failure: Option<Error>,
    /// The fingerprint that the load behind `failure` had to give.
    pub failed_fingerprint: Option<u64>,
    pub waiters: Vec<Waiter>,
    pub owner: Option<Owner>,
    /// Present if its providers run a repository's `model.py`.
    pub hosted: Option<Hosted>,
    pub sequences: Arc<SequenceMeter>,
}

/// Whose a name is.
pub struct Owner {
    /// `None` for the daemon's.
    pub uid: Option<u32>,
    is_unnamed: bool,
    /// It is counted against whoever took the name first.
    _claim: Option<Claim>,
}

pub struct Hosted {
    /// With what `auto_complete_config` has added.
    pub listing: Arc<Listing>,
    pub _processes: Processes,
}

impl Owner {
    pub fn new(uid: Option<u32>, claim: Option<Claim>) -> Self {
        Self { uid, is_unnamed: false, _claim: claim }
    }

    pub fn pass_to(&mut self, origin: &Origin) {
        self.uid = origin.loader.as_ref().map(|loader| loader.uid);
        self.is_unnamed = origin.is_unnamed;
    }
}

impl Entry {
    pub fn is_coming(&self) -> bool {
        self.model.is_none() && (self.loads > 0 || self.offer_due.is_some())
    }

    /// Nobody has chosen its name: it is what some program has loaded for itself.
    pub fn is_unnamed(&self) -> bool {
        self.owner.as_ref().map_or(self.awaits_unnamed, |owner| owner.is_unnamed)
    }

    fn is_shown_to(&self, rights: Option<&Rights>) -> bool {
        !(self.is_unnamed() && rights.is_some_and(Rights::is_over_tcp))
    }

    pub fn engine(&self) -> Option<&Model> {
        self.model.as_ref()?.engine()
    }

    /// The fingerprint of a model that was served, and could not be loaded again.
    pub fn lost(&self) -> Option<u64> {
        self.failed_fingerprint.filter(|_| self.failure.is_some())
    }

    /// For a lookup, whether it waited for the load or came after. The error of a client's load
    /// is for that client alone.
    pub fn absence(&self, name: &str) -> Error {
        match &self.failure {
            // A client that has the content can load it again.
            Some(cause) if self.lost().is_some() && cause.kind() == ErrorKind::NotFound => {
                error!(NotFound, "model {name:?} is gone: {}", cause.message())
            }
            Some(cause) => error!(ModelError, "model {name:?} failed to load: {}", cause.message()),
            None => error!(NotFound, "no model is called {name:?}; its load failed or was ended"),
        }
    }
}

impl Table {
    pub fn served(&self) -> impl Iterator<Item = &Served> {
        self.by_name.values().filter_map(|entry| entry.model.as_ref())
    }

    pub fn served_mut(&mut self, name: &str) -> Option<&mut Served> {
        self.by_name.get_mut(name)?.model.as_mut()
    }

    pub fn engine_mut(&mut self, name: &str) -> Option<&mut Model> {
        if let Body::Engine(model) = &mut self.served_mut(name)?.body { Some(model) } else { None }
    }

    pub fn models(&self) -> impl Iterator<Item = &Model> {
        self.served().filter_map(Served::engine)
    }

    pub fn entry_mut(&mut self, name: &str) -> &mut Entry {
        self.by_name.entry(name.to_owned()).or_default()
    }

    pub fn remove_if_vacant(&mut self, name: &str) {
        let Some(it) = self.by_name.get(name) else { return };
        if it.model.is_none() && !it.is_coming() && it.failure.is_none() && it.hosted.is_none() {
            self.by_name.remove(name);
        }
    }

    pub fn find(&self, name: &str) -> Option<&Served> {
        self.entry(name)?.model.as_ref()
    }

    /// The version that has a model's plain name also answers to its number.
    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.by_name.get(name).or_else(|| {
            let (plain, version) = split_version(name)?;
            let is_it = |it: &Served| it.listing().map_or(1, |listing| listing.version) == version;
            self.by_name.get(plain).filter(|entry| entry.model.as_ref().is_none_or(is_it))
        })
    }

    /// Without `rights`, the error names no other model.
    pub fn model(&self, name: &str, rights: Option<&Rights>) -> Result<&Served> {
        match self.entry(name).filter(|entry| entry.is_shown_to(rights)) {
            Some(Entry { model: Some(model), .. }) => Ok(model),
            Some(it) if !it.is_coming() && it.failure.is_some() => Err(it.absence(name)),
            Some(_) => fail!(Unavailable, "model {name:?} is still loading"),
            None if rights.is_none() => fail!(NotFound, "no model is called {name:?}"),
            None => Err(self.not_found(name, rights)),
        }
    }

    /// A pipeline's requests must be able to reach their last step.
    pub fn close_unless_a_step(&self, served: &Served) {
        let name = &served.info().name;
        let is_it =
            |step| step == name || self.find(step).is_some_and(|it| it.info().name == *name);
        if !self.served().flat_map(Served::steps).any(is_it) {
            served.close();
        }
    }

    pub fn not_found(&self, name: &str, rights: Option<&Rights>) -> Error {
        let shown = self.by_name.iter().filter(|(_, entry)| entry.is_shown_to(rights));
        let may_use = |name: &&String| rights.is_none_or(|rights| rights.may_use(name));
        let mut seen = shown.map(|(name, _)| name).filter(may_use);
        let names: Vec<_> = seen.by_ref().take(20).collect();
        let more = if seen.next().is_some() { " and more" } else { "" };
        error!(NotFound, "no model is called {name:?}; the daemon has {names:?}{more}")
    }

    pub fn check_room(&self, name: &str) -> Result<()> {
        let (limit, most) = (limits::NAME_BYTES, limits::MODELS);
        if name.is_empty() || name.len() > limit || name.contains(char::is_control) {
            fail!(
                InvalidRequest,
                "a model's name has 1 to {limit} bytes and no control characters, got {name:?}"
            );
        } else if self.by_name.len() >= most && !self.by_name.contains_key(name) {
            fail!(Overloaded, "{most} models are loaded, which is the limit; unload one");
        }
        Ok(())
    }

    pub fn add_load(&mut self, request: &LoadRequest) -> Result<()> {
        self.add_task(request.rights().is_some())?;
        if let Some(name) = &request.name {
            let entry = self.entry_mut(name);
            (entry.loads, entry.awaits_unnamed) = (entry.loads + 1, request.origin.is_unnamed);
            self.starting.extend(matches!(request.cause, Cause::Start).then(|| name.clone()));
        }
        Ok(())
    }

    pub fn add_task(&mut self, is_for_a_client: bool) -> Result<()> {
        if is_for_a_client && self.is_closed {
            fail!(Unavailable, "the daemon is stopping");
        } else if is_for_a_client && self.tasks >= WAITING_TASKS {
            fail!(Overloaded, "{WAITING_TASKS} loads and unloads are waiting, which is the limit");
        }
        self.tasks += 1;
        Ok(())
    }

    /// For [`ModelInfo::steps`].
    pub fn step_hashes(&self, pipeline: &Pipeline) -> Vec<u64> {
        let steps = self.reached_from(step_models(pipeline), |_, _| true);
        steps.into_iter().map(|(name, step)| step_hash(name, step)).collect()
    }

    /// Brings each pipeline's [`ModelInfo::steps`] up to date.
    pub fn renew_step_hashes(&mut self) {
        let hashed = |it: &Pipeline| (it.info.name.clone(), self.step_hashes(it));
        for (name, steps) in Vec::from_iter(self.served().filter_map(Served::pipeline).map(hashed))
        {
            if let Some(Served { body: Body::Pipeline(pipeline, _), .. }) = self.served_mut(&name) {
                pipeline.info.steps = steps;
            }
        }
    }

    /// The models of these steps and of theirs, but none that fails `counts` or lies behind one.
    pub fn reached_from<'a>(
        &'a self,
        steps: impl Iterator<Item = &'a str>,
        counts: impl Fn(&str, &Served) -> bool,
    ) -> BTreeMap<&'a str, &'a Served> {
        let (mut reached, mut next) = (BTreeMap::new(), Vec::from_iter(steps));
        while let Some(name) = next.pop() {
            if let Some(step) = self.find(name)
                && counts(name, step)
                && reached.insert(name, step).is_none()
            {
                next.extend(step.steps());
            }
        }
        reached
    }
}

pub fn step_hash(name: &str, step: &Served) -> u64 {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&step.info().fingerprint.to_le_bytes()).update(name.as_bytes());
    fingerprint(hasher.finalize().as_bytes())
}
