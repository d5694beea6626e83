//! A request to load a model.

use std::sync::Arc;

use pillion_access::Rights;
use pillion_protocol::{ModelInfo, Result};
use pillion_runtime::quota::Claim;

use super::Origin;

pub struct Order {
    /// Without one, the model is shared with others of the same content and settings.
    pub name: Option<String>,
    pub origin: Origin,
    pub cause: Cause,
    pub listener: Box<dyn FnMut(Event<'_>) + Send>,
}

pub enum Cause {
    Client {
        rights: Arc<Rights>,
        _place_among_its_loads: Claim,
    },
    /// The daemon is not ready until these are done.
    Start,
    /// The configuration was read again, or a quarantine has ended.
    Reload,
    /// A request is waiting for a model that sleeps.
    Wake,
}

pub enum Event<'a> {
    Progress(&'a str),
    Done(Result<&'a ModelInfo>),
}

impl Order {
    /// One that no client hears the outcome of.
    pub fn unasked(name: String, origin: Origin, cause: Cause) -> Self {
        Self { name: Some(name), origin, cause, listener: Box::new(|_| ()) }
    }

    pub(super) fn rights(&self) -> Option<&Rights> {
        match &self.cause {
            Cause::Client { rights, .. } => Some(rights),
            _ => None,
        }
    }

    pub(super) fn loader(&self) -> Option<u32> {
        self.origin.loader.as_ref().map(|loader| loader.uid)
    }
}
