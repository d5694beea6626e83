//! The settings of a provider's offer, and `[providers.NAME]`.

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de};

use super::values::{self, Count, size, time, wait};

pub const START_TIMEOUT: Duration = Duration::from_secs(120);

/// As in [`super::Settings`].
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OfferSettings {
    pub max_batch: Option<Count<65_536>>,
    /// No request is split, even one of more rows than `max_batch`.
    pub whole_requests: bool,
    #[serde(deserialize_with = "wait")]
    pub max_wait: Option<Duration>,
    #[serde(deserialize_with = "time")]
    pub latency_target: Option<Duration>,
    #[serde(deserialize_with = "time")]
    pub run_timeout: Option<Duration>,
    #[serde(deserialize_with = "size")]
    pub cache: Option<ByteSize>,
    pub state: BTreeMap<String, String>,
    #[serde(deserialize_with = "time")]
    pub sequence_timeout: Option<Duration>,
}

/// Processes that the daemon keeps running.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with a `command`")]
pub struct Program {
    /// Never empty.
    #[serde(deserialize_with = "command")]
    pub command: Vec<String>,
    pub count: Option<Count<64>>,
    offers: Option<Vec<String>>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default, deserialize_with = "time")]
    start_timeout: Option<Duration>,
}

impl OfferSettings {
    pub fn parse(text: &str) -> pillion_protocol::Result<Self> {
        values::parse(text)
    }
}

impl Program {
    /// `name` is that of its table.
    pub fn offers(&self, name: &str) -> Vec<String> {
        self.offers.clone().unwrap_or_else(|| vec![name.to_owned()])
    }

    pub fn start_timeout(&self) -> Duration {
        self.start_timeout.unwrap_or(START_TIMEOUT)
    }
}

fn command<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let words = toml::Value::deserialize(deserializer)?.try_into::<Vec<String>>().ok();
    words.filter(|words| words.first().is_some_and(|program| !program.is_empty())).ok_or_else(|| {
        de::Error::custom(
            "expected a program and its arguments as a list, such as [\"python\", \"steps.py\"]",
        )
    })
}
