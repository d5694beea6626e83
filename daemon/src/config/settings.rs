use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use pillion_protocol::{Result, error, fail};
use serde::{Deserialize, Deserializer, de};

use super::pad::Pad;
use super::preprocess::{self, Preprocess};
use super::{Choice, Precision, diagnose};

pub const RUN_TIMEOUT: Duration = Duration::from_secs(120);
pub const LONGEST_WAIT: Duration = Duration::from_secs(60);
const LONGEST_TIME: Duration = Duration::from_secs(30 * 24 * 3600);

/// One `[models.NAME]` table.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table of settings")]
pub struct Settings {
    pub path: Option<PathBuf>,
    pub engine: Option<Choice>,
    /// False keeps every request alone and whole, whatever the check at load finds.
    pub batch: bool,
    pub max_batch: Count<65_536>,
    /// Setting it, even to 0, keeps batching from tuning itself.
    #[serde(deserialize_with = "wait")]
    pub max_wait: Option<Duration>,
    #[serde(deserialize_with = "time")]
    pub latency_target: Option<Duration>,
    /// By default, one on each GPU that has room, or one on the CPU.
    pub instances: Option<Count<64>>,
    pub pad: Option<Pad>,
    #[serde(deserialize_with = "preprocess::checked")]
    pub preprocess: Option<Preprocess>,
    /// Whether ONNX Runtime keeps the memory of its largest run for the next.
    pub keep_memory: bool,
    pub precision: Option<Precision>,
    pub exhaustive_tune: bool,
    /// Whether another bucket or the CPU answers for a program that is not compiled.
    pub fallback: bool,
    /// False accepts that a GPU rounds integers above 2^24.
    pub exact_integers: bool,
    /// The most that one instance's programs take of its GPU.
    #[serde(deserialize_with = "size")]
    pub program_memory: Option<ByteSize>,
    /// Whether each engine runs a made-up input before the model is ready.
    pub warm_up: bool,
    /// After a batch has run for this long, its engine counts as hung.
    #[serde(deserialize_with = "time")]
    pub run_timeout: Option<Duration>,
    /// The most that its response cache holds.
    #[serde(deserialize_with = "size")]
    pub cache: Option<ByteSize>,
    /// The TOML that [`Settings::parse`] gives these from.
    #[serde(skip)]
    pub text: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            path: None,
            engine: None,
            batch: true,
            max_batch: Count(32),
            max_wait: None,
            latency_target: None,
            instances: None,
            pad: None,
            preprocess: None,
            keep_memory: true,
            precision: None,
            exhaustive_tune: false,
            fallback: true,
            exact_integers: true,
            program_memory: None,
            warm_up: true,
            run_timeout: None,
            cache: None,
            text: String::new(),
        }
    }
}

impl Settings {
    /// Those of a `load`.
    pub fn parse(text: &str) -> Result<Self> {
        let settings: Self = parse(text)?;
        if settings.path.is_some() {
            fail!(InvalidRequest, "`path` is not a setting of a load; give the file itself");
        }
        Ok(Self { text: text.to_owned(), ..settings })
    }
}

/// Of settings that a client has sent.
pub(super) fn parse<T: de::DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        error!(InvalidRequest, "setting {}", diagnose::explain(text, &error, false))
    })
}

/// A whole number from `MIN` to `MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Count<const MAX: usize, const MIN: usize = 1>(pub usize);

impl<'de, const MAX: usize, const MIN: usize> Deserialize<'de> for Count<MAX, MIN> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_i64(Self(0))
    }
}

impl<const MAX: usize, const MIN: usize> de::Visitor<'_> for Count<MAX, MIN> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a whole number from {MIN} to {MAX}")
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self, E> {
        let count = usize::try_from(number).ok().filter(|count| (MIN..=MAX).contains(count));
        count.map(Self).ok_or_else(|| E::invalid_value(de::Unexpected::Signed(number), &self))
    }
}

pub(super) fn wait<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    let wait = match toml::Value::deserialize(deserializer)? {
        toml::Value::Integer(0) => Some(Duration::ZERO),
        toml::Value::String(text) => humantime::parse_duration(text.trim()).ok(),
        _ => None,
    };
    wait.filter(|&wait| wait <= LONGEST_WAIT).map(Some).ok_or_else(|| {
        de::Error::custom(
            "expected a time of at most 60s with its unit, such as \"2ms\" or \"500us\"",
        )
    })
}

pub(super) fn time<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    parse_time(value.as_str().unwrap_or_default()).map(Some).map_err(de::Error::custom)
}

pub fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text.trim()).ok();
    time.filter(|time| !time.is_zero() && *time <= LONGEST_TIME)
        .ok_or("expected a time above zero and of at most 30 days, with its unit, such as \"10ms\" or \"2m\"")
}

/// A bare number is refused, as whoever writes 20 rarely means bytes.
pub(super) fn size<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<ByteSize>, D::Error> {
    let size = match toml::Value::deserialize(deserializer)? {
        toml::Value::Integer(0) => Some(ByteSize(0)),
        toml::Value::String(text) if text.contains(char::is_alphabetic) => text.trim().parse().ok(),
        _ => None,
    };
    size.map(Some).ok_or_else(|| {
        de::Error::custom("expected a size with its unit, such as \"2 GiB\" or \"500MB\"")
    })
}
