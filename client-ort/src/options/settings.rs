//! Applies the rules to a session's options: they become a model's settings, or an obstacle.

use std::env;
use std::ffi::c_int;
use std::sync::atomic::Ordering;

use ort_sys::OrtExecutionProviderDevicePolicy::*;
use ort_sys::OrtSessionOptions;
use pillion::LoadOptions;
use serde_json::{Map, Value, json};

use super::providers::CPU;
use super::session::{FOR_ALL, HAS_PLUGIN, SessionRequest};
use super::{Provider, SESSIONS, UNSEEN};
use crate::rules::{self, cannot_honour};

const SETTINGS_VARIABLE: &str = "PILLION_SESSION_SETTINGS";
const TIMES: [&str; 3] = ["max_wait", "latency_target", "run_timeout"];
const CUDA: &str = "CUDAExecutionProvider";
const MIGRAPHX: &str = "MIGraphXExecutionProvider";

/// How a session is shared.
pub struct Plan {
    pub settings: LoadOptions,
    pub gpu: GpuRequest,
    pub optimizes: bool,
}

#[derive(Default)]
pub struct GpuRequest {
    /// The first for a GPU, if it comes before the CPU's.
    pub provider: Option<String>,
    /// The program's own, in which it would have had the model run. 0 is the default one.
    pub stream: usize,
    precision: Option<&'static str>,
}

impl Plan {
    /// Or else why the model must stay in process. The daemon refuses config entries itself.
    pub fn of(options: *const OrtSessionOptions) -> Result<Self, String> {
        let asked = match options.is_null() {
            true => SessionRequest::default(),
            false => SESSIONS.get(options.addr()).ok_or(UNSEEN)?,
        };
        asked.check()?;
        let gpu = GpuRequest::of(&asked.chosen_providers()?)?;
        let mut settings = asked.settings();
        settings.extend(gpu.precision.map(|precision| ("precision".into(), precision.into())));
        settings.extend(from_environment()?);
        let optimizes = asked.value("graph_optimization_level") != Some(0);
        Ok(Self { settings: load_options(&settings), gpu, optimizes })
    }
}

impl SessionRequest {
    fn value(&self, name: &str) -> Option<c_int> {
        self.values.get(name).copied()
    }

    fn check(&self) -> Result<(), String> {
        let is_obstacle = |name: &str, value| match rules::lists("only_in_process", name) {
            true => value != 0,
            false => !rules::lists("session_options", name) && !rules::lists("heeded", name),
        };
        let own = self.values.iter().filter(|(name, value)| is_obstacle(name, **value));
        let mut names: Vec<_> =
            own.map(|(name, _)| &**name).chain(FOR_ALL.get().copied()).collect();
        if env::var_os("ORT_LOAD_CONFIG_FROM_MODEL").is_some_and(|value| value == "1") {
            names.push("read_config_from_model");
        }
        if names.is_empty() { Ok(()) } else { Err(cannot_honour(&names.join(" or "))) }
    }

    /// A policy counts only where no provider was added.
    fn chosen_providers(&self) -> Result<Vec<Provider>, String> {
        let on_cpu =
            [OrtExecutionProviderDevicePolicy_DEFAULT, OrtExecutionProviderDevicePolicy_PREFER_CPU];
        let on_gpu = [
            OrtExecutionProviderDevicePolicy_PREFER_GPU,
            OrtExecutionProviderDevicePolicy_MAX_PERFORMANCE,
        ];
        match self.value("set_provider_selection_policy").filter(|_| self.providers.is_empty()) {
            None => Ok(self.providers.clone()),
            Some(policy) if on_cpu.map(|it| it as c_int).contains(&policy) => Ok(Vec::new()),
            Some(_) if HAS_PLUGIN.load(Ordering::Relaxed) => {
                Err(cannot_honour("a policy that chooses among plugins"))
            }
            Some(policy) if on_gpu.map(|it| it as c_int).contains(&policy) => {
                Provider::available().map_err(|cause| cause.to_string())
            }
            Some(_) => Ok(Vec::new()),
        }
    }

    fn settings(&self) -> Map<String, Value> {
        let is_passed_over = |key: &str, value: &str| {
            rules::lists("session_entries", key)
                || rules::get("default_session_entries")[key] == value
        };
        let config = self.entries.iter().filter(|(key, value)| !is_passed_over(key, value));
        let config: Map<_, _> = config.map(|(key, value)| (key.clone(), json!(value))).collect();
        let level = self.value("graph_optimization_level").map(|level| level.to_string());
        let level = level.map(|it| rules::get("levels").get(&it).cloned().unwrap_or(json!(it)));
        let is_deterministic = self.value("use_deterministic_compute").is_some_and(|it| it != 0);
        let engine = present([
            ("optimization", level.filter(|level| level != "all")),
            ("deterministic", is_deterministic.then_some(json!(true))),
            ("config", (!config.is_empty()).then_some(config.into())),
        ]);
        let threads = self.value("intra_op_num_threads").filter(|&threads| threads > 0);
        let most = rules::get("most_threads").as_i64();
        present([
            ("onnxruntime", (!engine.is_empty()).then_some(engine.into())),
            ("threads", threads.map(|threads| json!(Some(threads.into()).min(most)))),
            (
                "keep_memory",
                (self.value("enable_cpu_mem_arena") == Some(0)).then_some(json!(false)),
            ),
        ])
    }
}

impl GpuRequest {
    fn of(providers: &[Provider]) -> Result<Self, String> {
        // The CPU's takes every node that is left.
        let count = providers.iter().position(|it| it.name == CPU).map_or(usize::MAX, |at| at + 1);
        let mut request = Self::default();
        for Provider { name, options } in providers.iter().take(count) {
            let is_on = |key| options.get(key).map(|value| is_on(value));
            let unheeded = options.keys().find(|&key| {
                let is_off = rules::lists("provider_switches", key) && is_on(&**key) == Some(false);
                let is_heeded = rules::get("heeded_provider_options")[name] == **key;
                !(is_off || is_heeded || rules::lists("provider_options", key))
            });
            if let Some(key) = unheeded {
                return Err(cannot_honour(&format!("{name}'s {key}")));
            }
            if !rules::lists("gpu_providers", name) {
                continue;
            }
            request.provider.get_or_insert_with(|| name.clone());
            if request.stream == 0 {
                let stream = options.get("user_compute_stream").and_then(|it| it.parse().ok());
                request.stream = stream.unwrap_or(0);
            }
            // With this, NVIDIA's libraries would have turned it off in process.
            let allows_tf32 = env::var_os("NVIDIA_TF32_OVERRIDE").is_none_or(|value| value != "0");
            if name == MIGRAPHX && is_on("migraphx_fp16_enable") == Some(true) {
                request.precision = Some("fp16");
            } else if name == CUDA && is_on("use_tf32") != Some(false) && allows_tf32 {
                request.precision.get_or_insert("tf32");
            }
        }
        Ok(request)
    }
}

fn is_on(value: &str) -> bool {
    value != "0" && !value.eq_ignore_ascii_case("false")
}

fn present<const N: usize>(entries: [(&str, Option<Value>); N]) -> Map<String, Value> {
    entries.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
}

fn from_environment() -> Result<Map<String, Value>, String> {
    let text = env::var_os(SETTINGS_VARIABLE).filter(|text| !text.is_empty());
    let Some(text) = text else { return Ok(Map::new()) };
    serde_json::from_slice(text.as_encoded_bytes()).map_err(|_| {
        format!(r#"{SETTINGS_VARIABLE}: expected a JSON object such as {{"max_batch": 8}}, got {text:?}"#)
    })
}

fn load_options(settings: &Map<String, Value>) -> LoadOptions {
    let given = settings.iter().filter(|(_, value)| !value.is_null());
    given.fold(LoadOptions::new(), |options, (key, value)| {
        let value = match value.as_f64().filter(|_| TIMES.contains(&key.as_str())) {
            Some(seconds) => format!("\"{:.0}ns\"", seconds * 1e9),
            None => toml(value),
        };
        options.set(toml(&json!(key)), value)
    })
}

fn toml(value: &Value) -> String {
    match value {
        Value::Array(items) => {
            format!("[{}]", items.iter().map(toml).collect::<Vec<_>>().join(", "))
        }
        Value::Object(entries) => {
            let entry = |(key, value)| format!("{} = {}", toml(&json!(key)), toml(value));
            format!("{{ {} }}", entries.iter().map(entry).collect::<Vec<_>>().join(", "))
        }
        // JSON's escapes are TOML's, but for this one.
        other => other.to_string().replace('\x7f', "\\u007f"),
    }
}
