//! A model's settings as flags, which `load`, `check` and `compile` take.

use std::time::Duration;

use clap::ValueEnum;
use pillion_config::{Choice, Precision, parse_time};

#[derive(clap::Args)]
pub struct SettingFlags {
    /// The engine [default: the daemon's]
    #[arg(long)]
    engine: Option<Choice>,
    /// With false, requests run alone; with true, they share batches without a proof too [default: with a proof]
    #[arg(long, value_name = "BOOL")]
    batch: Option<bool>,
    /// The most rows in one batch [default: 32]
    #[arg(long, value_name = "ROWS")]
    max_batch: Option<u32>,
    /// How long a request may wait for others while an engine is free, such as 2ms [default: learned]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    max_wait: Option<Duration>,
    /// Keeps batches and their waits short enough for answers within this time, such as 20ms
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    latency_target: Option<Duration>,
    /// How many batches can run at once [default: 1, on each GPU that has room]
    #[arg(long, value_name = "N")]
    instances: Option<u32>,
    /// Padding as in pillion.toml: '{ axis = 1, buckets = [32, 64] }'
    #[arg(long, value_name = "TABLE")]
    pad: Option<String>,
    /// Takes uint8 frames with their channels last, as in pillion.toml: '{ mean = 127.5, std = 127.5 }'
    #[arg(long, value_name = "TABLE")]
    preprocess: Option<String>,
    /// With false, ONNX Runtime frees its working memory after each run [default: true]
    #[arg(long, value_name = "BOOL")]
    keep_memory: Option<bool>,
    /// ONNX Runtime's session options, as in pillion.toml: '{ optimization = "basic" }'
    #[arg(long, value_name = "TABLE")]
    onnxruntime: Option<String>,
    /// What MIGraphX computes floats in; tf32 is for NVIDIA GPUs [default: the model's own types]
    #[arg(long)]
    precision: Option<Precision>,
    /// With true, MIGraphX tries every kernel, which compiles for far longer [default: false]
    #[arg(long, value_name = "BOOL")]
    exhaustive_tune: Option<bool>,
    /// With false, no other bucket or CPU answers for a program that is not compiled [default: true]
    #[arg(long, value_name = "BOOL")]
    fallback: Option<bool>,
    /// With false, a GPU may round integers above 2^24 [default: true]
    #[arg(long, value_name = "BOOL")]
    exact_integers: Option<bool>,
    /// The most that one instance's programs take of its GPU, such as 2GiB [default: a quarter]
    #[arg(long, value_name = "SIZE")]
    program_memory: Option<String>,
    /// With false, no run on a GPU is captured as a graph and replayed [default: true]
    #[arg(long, value_name = "BOOL")]
    replay: Option<bool>,
    /// The most that one instance's graphs take of its GPU, such as 1GiB [default: a sixteenth]
    #[arg(long, value_name = "SIZE")]
    graph_memory: Option<String>,
    /// With false, no made-up input is run before the model is ready [default: true]
    #[arg(long, value_name = "BOOL")]
    warm_up: Option<bool>,
    /// After a batch has run for this long, the daemon restarts [default: 2m]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    run_timeout: Option<Duration>,
    /// Keeps answers up to this size in all, such as 64MiB [default: none]
    #[arg(long, value_name = "SIZE")]
    cache: Option<String>,
}

impl SettingFlags {
    /// Each that was given, with its value as TOML.
    pub fn pairs(&self) -> impl Iterator<Item = (&'static str, String)> {
        let engine = self.engine.and_then(|engine| engine.to_possible_value());
        let quoted = |time| format!("\"{}\"", humantime::format_duration(time));
        let string = |text: &str| toml::Value::from(text).to_string();
        let values = [
            ("engine", engine.map(|engine| format!("{:?}", engine.get_name()))),
            ("batch", self.batch.map(|batch| batch.to_string())),
            ("max_batch", self.max_batch.map(|rows| rows.to_string())),
            ("max_wait", self.max_wait.map(quoted)),
            ("latency_target", self.latency_target.map(quoted)),
            ("instances", self.instances.map(|count| count.to_string())),
            ("pad", self.pad.clone()),
            ("preprocess", self.preprocess.clone()),
            ("keep_memory", self.keep_memory.map(|is_on| is_on.to_string())),
            ("onnxruntime", self.onnxruntime.clone()),
            ("precision", self.precision.map(|precision| format!("{:?}", precision.name()))),
            ("exhaustive_tune", self.exhaustive_tune.map(|is_on| is_on.to_string())),
            ("fallback", self.fallback.map(|is_on| is_on.to_string())),
            ("exact_integers", self.exact_integers.map(|is_on| is_on.to_string())),
            ("program_memory", self.program_memory.as_deref().map(string)),
            ("replay", self.replay.map(|is_on| is_on.to_string())),
            ("graph_memory", self.graph_memory.as_deref().map(string)),
            ("warm_up", self.warm_up.map(|is_on| is_on.to_string())),
            ("run_timeout", self.run_timeout.map(quoted)),
            ("cache", self.cache.as_deref().map(string)),
        ];
        values.into_iter().filter_map(|(key, value)| Some((key, value?)))
    }
}
