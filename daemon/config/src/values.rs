//! Reads the counts, times and sizes that any table may hold.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use pillion_protocol::{Result, error};
use serde::{Deserialize, Deserializer, de};

use super::diagnose;

pub const LONGEST_WAIT: Duration = Duration::from_secs(60);
const LONGEST_TIME: Duration = Duration::from_secs(30 * 24 * 3600);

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

pub(super) fn word<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text.trim().to_owned(),
        other => other.to_string(),
    })
}
