//! What a model's `parameters` and `--backend-config` say.

use std::collections::BTreeMap;
use std::time::Duration;

use pillion::raw::{error, fail};
use pillion::{ConnectOptions, Result};
use serde_json::Value;

const DEFAULT_WAIT_SECONDS: f64 = 30.0;
const LONGEST_WAIT_SECONDS: f64 = 3600.0;

pub type Settings = BTreeMap<String, String>;

pub struct Parameters {
    pub connect: ConnectOptions,
    /// The name of a model that the daemon has.
    pub model: Option<String>,
    /// The settings of a model to load, with their values in TOML.
    pub settings: Settings,
    /// Likewise, for all models.
    pub default_settings: Settings,
}

impl Parameters {
    pub fn read(config: &Value, backend_config: &Value) -> Result<Self> {
        let mut own = texts(&config["parameters"], |value| &value["string_value"]);
        let mut common = texts(&backend_config["cmdline"], |value| value);
        let mut either = |key| own.remove(key).or(common.remove(key));

        let mut connect = ConnectOptions::new().timeout(wait(either("wait_seconds"))?);
        if let Some(socket) = either("socket") {
            connect = connect.socket(socket);
        }
        let model = own.remove("model").map(str::to_owned);
        // These are for Triton itself, and for clients that read the configuration.
        own.retain(|key, _| !key.starts_with("TRITON_") && *key != "metadata");
        // Triton adds keys of its own, such as `backend-directory`.
        common.retain(|key, _| !key.contains('-'));
        Ok(Self { connect, model, settings: settings(own), default_settings: settings(common) })
    }
}

fn texts(object: &Value, text_of: fn(&Value) -> &Value) -> BTreeMap<&str, &str> {
    let entries = object.as_object().into_iter().flatten();
    entries
        .map(|(key, value)| (key.as_str(), text_of(value).as_str().unwrap_or_default()))
        .collect()
}

fn settings(texts: BTreeMap<&str, &str>) -> Settings {
    texts.into_iter().map(|(key, value)| (key.to_owned(), as_toml(value))).collect()
}

fn wait(given: Option<&str>) -> Result<Duration> {
    let seconds = given.map_or(Ok(DEFAULT_WAIT_SECONDS), |text| {
        text.parse().map_err(|_| error!(InvalidRequest, "`wait_seconds` is a number, got {text:?}"))
    })?;
    if !(0.0..=LONGEST_WAIT_SECONDS).contains(&seconds) {
        fail!(InvalidRequest, "`wait_seconds` is from 0 to {LONGEST_WAIT_SECONDS}, got {seconds}");
    }
    Ok(Duration::from_secs_f64(seconds))
}

/// Plain text such as `5ms` needs no quotes of its own.
fn as_toml(value: &str) -> String {
    let is_toml = value.starts_with(['[', '{']) || serde_json::from_str::<Value>(value).is_ok();
    if is_toml { value.to_owned() } else { Value::from(value).to_string() }
}
