//! What a model's `parameters` and `--backend-config` say.

use std::collections::BTreeMap;
use std::time::Duration;

use pillion::raw::{error, fail};
use pillion::{ConnectOptions, Result};
use serde_json::Value;

const DEFAULT_WAIT_SECONDS: f64 = 30.0;
const LONGEST_WAIT_SECONDS: f64 = 3600.0;

pub struct Parameters {
    pub connect: ConnectOptions,
    /// The name of a model that the daemon has.
    pub model: Option<String>,
    /// The settings of a model to load, with their values in TOML.
    pub settings: BTreeMap<String, String>,
}

impl Parameters {
    pub fn read(config: &Value, backend_config: &Value) -> Result<Self> {
        let mut given: BTreeMap<&str, &str> = (config["parameters"]
            .as_object()
            .into_iter()
            .flatten())
        .map(|(key, value)| (key.as_str(), value["string_value"].as_str().unwrap_or_default()))
        .collect();
        let mut either = |key| given.remove(key).or(backend_config["cmdline"][key].as_str());

        let mut connect = ConnectOptions::new().timeout(wait(either("wait_seconds"))?);
        if let Some(socket) = either("socket") {
            connect = connect.socket(socket);
        }
        let model = given.remove("model").map(str::to_owned);
        // These are for Triton itself, and for clients that read the configuration.
        given.retain(|key, _| !key.starts_with("TRITON_") && *key != "metadata");
        let settings = given.into_iter().map(|(key, value)| (key.to_owned(), as_toml(value)));
        Ok(Self { connect, model, settings: settings.collect() })
    }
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
