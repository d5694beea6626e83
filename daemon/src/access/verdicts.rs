//! Whom the supervisor holds responsible for crashes.

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Verdicts {
    /// Processes, by key.
    pub suspects: Vec<u64>,
    /// With the process's key, or the model's fingerprint.
    pub quarantined: Vec<(u64, Quarantine)>,
}

/// An entry of `quarantined` in `pillion status --json`. Fields are only ever added.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quarantine {
    /// The model that is quarantined, or else the one that the client was calling.
    pub model: String,
    /// Present for a client.
    pub uid: Option<u32>,
    pub pid: Option<u32>,
    pub reason: String,
}

impl Verdicts {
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
