//! What all of a daemon's models are given to work with.

use std::path::PathBuf;
use std::sync::Arc;

use pillion_access::Access;
use pillion_runtime::execute::Devices;
use serde::{Deserialize, Serialize};

use crate::compile::Cache;
use crate::origin::Origin;
use crate::provider::Launcher;

pub struct Services {
    pub devices: Arc<Devices>,
    pub access: Arc<Access>,
    pub cache: Cache,
    pub launcher: Launcher,
    /// For copies of weights.
    pub scratch: PathBuf,
    pub report: Box<Report>,
}

/// Hears what has become of a name, which is all that it takes to restore it after a crash.
type Report = dyn Fn(&str, Change) + Send + Sync;

#[derive(Serialize, Deserialize)]
pub enum Change {
    /// A pipeline or a `model.py` has no `engine`.
    Serving {
        origin: Box<Origin>,
        engine: Option<String>,
    },
    /// By a provider of this user.
    Offered(u32),
    Unloaded,
}

impl Services {
    pub(crate) fn report_serving(&self, name: &str, origin: &Origin, engine: Option<String>) {
        (self.report)(name, Change::Serving { origin: Box::new(origin.clone()), engine });
    }
}
