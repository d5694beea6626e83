//! Whom the supervisor holds responsible for crashes.

use pillion_runtime::observe::Quarantine;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct QuarantineList {
    /// Processes by key, and by fingerprint the models that were loading.
    pub suspects: Vec<u64>,
    /// With the process's key, or the model's fingerprint.
    pub quarantined: Vec<(u64, Quarantine)>,
}

impl QuarantineList {
    pub fn on_client(&self, process: u64) -> Option<&str> {
        self.find(process, true)
    }

    pub fn on_model(&self, fingerprint: u64) -> Option<&str> {
        self.find(fingerprint, false)
    }

    pub fn quarantined(&self) -> impl Iterator<Item = &Quarantine> {
        self.quarantined.iter().map(|(_, quarantine)| quarantine)
    }

    fn find(&self, wanted: u64, is_client: bool) -> Option<&str> {
        let is_it = |(key, quarantine): &&(u64, Quarantine)| {
            *key == wanted && quarantine.uid.is_some() == is_client
        };
        self.quarantined.iter().find(is_it).map(|(_, quarantine)| &*quarantine.reason)
    }
}
