//! What the loader is asked to do.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pillion_access::Rights;
use pillion_protocol::{ModelInfo, Result};
use pillion_runtime::quota::Claim;

use crate::origin::Origin;

pub enum Task {
    Load(Box<LoadRequest>),
    Unload(String, Option<Arc<Rights>>, Box<dyn FnOnce(Result<()>) + Send>),
    Wake(String),
    /// Something that a load waits for has changed, or the budget has.
    Review,
}

pub struct LoadRequest {
    /// Without one, the model is shared with others of the same content and settings.
    pub name: Option<String>,
    pub origin: Origin,
    pub cause: Cause,
    pub listener: Box<dyn FnMut(Event<'_>) + Send>,
    /// Set once its client no longer waits.
    pub is_abandoned: Arc<AtomicBool>,
}

pub enum Cause {
    /// With its place among that client's loads.
    Client(Arc<Rights>, Claim),
    /// The daemon is not ready until these are done.
    Start,
    /// The configuration was read again, or a quarantine has ended.
    Reload,
    /// A request is waiting for a model that sleeps.
    Wake,
    /// A model is served already, and its check has found that it can be batched or padded.
    Upgrade,
}

pub enum Event<'a> {
    Progress(&'a str),
    Done(Result<&'a ModelInfo>),
}

impl LoadRequest {
    /// One that no client hears the outcome of.
    pub fn unasked(name: String, origin: Origin, cause: Cause) -> Self {
        let (listener, is_abandoned) = (Box::new(|_: Event<'_>| ()), Arc::default());
        Self { name: Some(name), origin, cause, listener, is_abandoned }
    }

    /// Empty while it has none, as no model's is.
    pub(crate) fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    pub(crate) fn rights(&self) -> Option<&Rights> {
        if let Cause::Client(rights, _) = &self.cause { Some(rights) } else { None }
    }

    pub(crate) fn is_wake(&self) -> bool {
        matches!(self.cause, Cause::Wake)
    }

    /// It brings back the model that has its name, and yields to any load of another.
    pub(crate) fn is_renewal(&self) -> bool {
        matches!(self.cause, Cause::Wake | Cause::Upgrade)
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }
}
