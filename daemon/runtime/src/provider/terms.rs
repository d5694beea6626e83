//! What all who offer one name must agree on.

use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use pillion_protocol::ModelInfo;
use pillion_tensor::signature::Signature;

use crate::sequence::StateSettings;

#[derive(Clone, Debug)]
pub struct Terms {
    pub signature: Arc<Signature>,
    pub settings: Settings,
    pub streams: bool,
    /// The address of the GPU that it wants its inputs on.
    pub pci: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub max_batch: Option<usize>,
    /// Whether a request of more rows than that may be split.
    pub splits: bool,
    pub max_wait: Option<Duration>,
    pub latency_target: Option<Duration>,
    pub run_timeout: Duration,
    pub cache: Option<ByteSize>,
    pub state: StateSettings,
}

impl Terms {
    pub fn describe(&self, name: &str) -> ModelInfo {
        let mut info = self.signature.describe(name, "provider", &format!("{self:?}"));
        info.max_batch = self.settings.max_batch.map(|rows| rows as u32);
        info.streams = self.streams;
        info.state = self.settings.state.pairs.clone().into_iter().collect();
        info
    }

    /// What `other` differs in, if anything.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let differences = [
            ("inputs", self.signature.inputs != other.signature.inputs),
            ("outputs", self.signature.outputs != other.signature.outputs),
            ("settings", self.settings != other.settings),
            ("way of answering", self.streams != other.streams),
            ("device", self.pci != other.pci),
        ];
        differences.into_iter().find_map(|(what, differs)| differs.then_some(what))
    }
}
