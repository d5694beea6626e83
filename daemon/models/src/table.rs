//! What stands behind each name, or is on its way there.

use std::collections::BTreeMap;
use std::time::Instant;

use parking_lot::RwLock;
use pillion_access::Rights;
use pillion_config::{Choice, split_version};
use pillion_protocol::{Error, ErrorKind, Result, error, fail, limits};
use pillion_runtime::quota::Claim;

use super::hosted::Hosted;
use super::served::Served;
use super::{Cause, Model, Order, Origin, Waiter};

const WAITING_TASKS: usize = 4096;

/// A model is only taken out under the write lock, so a request that found it under the read
/// lock gets into its queue.
#[derive(Default)]
pub(super) struct Entries(pub RwLock<Table>);

#[derive(Default)]
pub(super) struct Table {
    pub by_name: BTreeMap<String, Entry>,
    /// Loads and unloads that have not finished.
    pub tasks: usize,
    /// The loads that the daemon is not ready without.
    pub starting: Vec<String>,
    pub is_closed: bool,
    /// For models that name none.
    pub engine: Choice,
    pub budget: Option<usize>,
    /// The names that the daemon's own providers offer, and how long each may take to start.
    pub promised: BTreeMap<String, std::time::Duration>,
}

#[derive(Default)]
pub(super) struct Entry {
    pub model: Option<Served>,
    pub loads: usize,
    /// As the last of those will have it, until there is a `tenure`.
    awaits_unnamed: bool,
    /// Until when a provider is expected to offer it.
    pub awaited: Option<Instant>,
    pub progress: Option<String>,
    /// Why a model is not there, where no client has been told.
    pub failure: Option<Error>,
    /// The fingerprint that the load behind `failure` had to give.
    pub failed_fingerprint: Option<u64>,
    pub waiters: Vec<Waiter>,
    pub tenure: Option<Tenure>,
    /// Present if its providers run a repository's `model.py`.
    pub hosted: Option<Hosted>,
}

/// Whose a name is.
pub(super) struct Tenure {
    /// `None` for the daemon's.
    pub loader: Option<u32>,
    pub is_by_default: bool,
    /// It is counted against whoever took the name first.
    pub _claim: Option<Claim>,
}

impl Tenure {
    pub fn pass_to(&mut self, origin: &Origin) {
        self.loader = origin.loader.as_ref().map(|loader| loader.uid);
        self.is_by_default = origin.is_unnamed;
    }
}

impl Entry {
    pub fn is_coming(&self) -> bool {
        self.model.is_none() && (self.loads > 0 || self.awaited.is_some())
    }

    /// Nobody has chosen its name: it is what some program has loaded for itself.
    pub fn is_unnamed(&self) -> bool {
        self.tenure.as_ref().map_or(self.awaits_unnamed, |tenure| tenure.is_by_default)
    }

    fn is_shown_to(&self, rights: Option<&Rights>) -> bool {
        !(self.is_unnamed() && rights.is_some_and(Rights::is_over_tcp))
    }

    pub fn is_vacant(&self) -> bool {
        self.model.is_none() && !self.is_coming() && self.failure.is_none() && self.hosted.is_none()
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

    pub fn models(&self) -> impl Iterator<Item = &Model> {
        self.served().filter_map(Served::engine)
    }

    /// The version that has a model's plain name also answers to its number.
    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.by_name.get(name).or_else(|| {
            let (plain, version) = split_version(name)?;
            let may_be_it = |entry: &&Entry| {
                entry.model.as_ref().is_none_or(|it| it.listed_version() == version)
            };
            self.by_name.get(plain).filter(may_be_it)
        })
    }

    /// Without `rights`, the error names no other model.
    pub fn model(&self, name: &str, rights: Option<&Rights>) -> Result<&Served> {
        match self.entry(name).filter(|entry| entry.is_shown_to(rights)) {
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
    pub fn close_unless_a_step(&self, served: &Served) {
        let is_it = |step| {
            self.model(step, None).is_ok_and(|it| it.info().name == served.info().name)
                || step == served.info().name
        };
        if !self.served().flat_map(Served::steps).any(is_it) {
            served.close();
        }
    }

    pub fn not_found(&self, name: &str, rights: Option<&Rights>) -> Error {
        let shown = self.by_name.iter().filter(|(_, entry)| entry.is_shown_to(rights));
        let mut seen = shown
            .map(|(name, _)| name)
            .filter(|name| rights.is_none_or(|rights| rights.may_use(name)));
        let names: Vec<_> = seen.by_ref().take(20).collect();
        let more = if seen.next().is_some() { " and more" } else { "" };
        error!(NotFound, "no model is called {name:?}; the daemon has {names:?}{more}")
    }

    pub fn check_room(&self, name: &str) -> Result<()> {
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

    pub fn add_load(&mut self, order: &Order) -> Result<()> {
        self.add_task(order.rights().is_some())?;
        if let Some(name) = &order.name {
            let entry = self.by_name.entry(name.clone()).or_default();
            (entry.loads, entry.awaits_unnamed) = (entry.loads + 1, order.origin.is_unnamed);
            self.starting.extend(matches!(order.cause, Cause::Start).then(|| name.clone()));
        }
        Ok(())
    }

    pub fn add_task(&mut self, is_for_a_client: bool) -> Result<()> {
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
