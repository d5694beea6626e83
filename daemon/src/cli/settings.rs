//! A model's settings as flags, which `load`, `check` and `compile` take.

use std::time::Duration;

use pillion_config::{Choice, Precision, parse_time};
use serde::{Serialize, Serializer};

const BATCHING: &str = "Batching";
const ONNXRUNTIME: &str = "ONNX Runtime";
const MIGRAPHX: &str = "MIGraphX, on AMD GPUs";
const GPUS: &str = "Any GPU";

#[derive(clap::Args, Serialize)]
pub struct SettingFlags {
    /// What runs the model [default: the daemon's, else auto]
    #[arg(long)]
    engine: Option<Choice>,
    /// With false, each request runs alone. True is your word that no row affects another [default: batch if the graph proves that]
    #[arg(long, value_name = "BOOL", hide_possible_values = true, help_heading = BATCHING)]
    batch: Option<bool>,
    /// The most rows in one batch [default: 32]
    #[arg(long, value_name = "ROWS", help_heading = BATCHING)]
    max_batch: Option<u32>,
    /// A fixed time to wait for more requests, such as 2ms. It turns the tuning of batches off [default: wait only when that pays]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, help_heading = BATCHING)]
    #[serde(serialize_with = "time")]
    max_wait: Option<Duration>,
    /// Keep batches and their waits short enough for answers within this time, such as 20ms
    #[arg(long, value_name = "TIME", value_parser = parse_time, help_heading = BATCHING)]
    #[serde(serialize_with = "time")]
    latency_target: Option<Duration>,
    /// How many batches can run at once [default: 1 on each GPU that has room; tuned on the CPU]
    #[arg(long, value_name = "N", help_heading = BATCHING)]
    instances: Option<u32>,
    /// The most threads that one run takes on the CPU [default: tuned, up to the daemon's]
    #[arg(long, value_name = "N", help_heading = ONNXRUNTIME)]
    threads: Option<u32>,
    /// Padding as in pillion.toml: '{ axis = 1, buckets = [32, 64] }', or a list with a table for each axis
    #[arg(long, value_name = "TABLE", help_heading = BATCHING)]
    pad: Option<String>,
    /// Take uint8 frames with their channels last, as in pillion.toml: '{ mean = 127.5, std = 127.5 }'
    #[arg(long, value_name = "TABLE")]
    preprocess: Option<String>,
    /// With false, ONNX Runtime frees its working memory after each run [default: true]
    #[arg(long, value_name = "BOOL", hide_possible_values = true, help_heading = ONNXRUNTIME)]
    keep_memory: Option<bool>,
    /// ONNX Runtime's session options, as in pillion.toml: '{ optimization = "basic" }'
    #[arg(long, value_name = "TABLE", help_heading = ONNXRUNTIME)]
    onnxruntime: Option<String>,
    /// What MIGraphX computes floats in; tf32 is for NVIDIA GPUs [default: the model's own types]
    #[arg(long, help_heading = GPUS)]
    precision: Option<Precision>,
    /// With true, MIGraphX tries every kernel, which compiles for far longer [default: false]
    #[arg(long, value_name = "BOOL", hide_possible_values = true, help_heading = MIGRAPHX)]
    exhaustive_tune: Option<bool>,
    /// Whether MIGraphX keeps channels last inside convolutions [default: its own choice]
    #[arg(long, value_name = "BOOL", hide_possible_values = true, help_heading = MIGRAPHX)]
    nhwc: Option<bool>,
    /// Whether MIGraphX makes one kernel of each attention block [default: its own choice]
    #[arg(long, value_name = "BOOL", hide_possible_values = true, help_heading = MIGRAPHX)]
    fuse_attention: Option<bool>,
    /// With false, a compiled program serves even if ONNX Runtime answers differently [default: true]
    #[arg(long, value_name = "BOOL", hide_possible_values = true, help_heading = MIGRAPHX)]
    check_answers: Option<bool>,
    /// With false, a request fails until its shape is compiled, where a larger program or the CPU would answer it [default: true]
    #[arg(long, value_name = "BOOL", hide_possible_values = true, help_heading = MIGRAPHX)]
    fallback: Option<bool>,
    /// With false, a GPU may round integers above 2^24 [default: true]
    #[arg(long, value_name = "BOOL", hide_possible_values = true, help_heading = MIGRAPHX)]
    exact_integers: Option<bool>,
    /// The most that one instance's programs take of its GPU, such as 2GiB [default: a quarter]
    #[arg(long, value_name = "SIZE", help_heading = MIGRAPHX)]
    program_memory: Option<String>,
    /// With false, no run on a GPU is captured as a graph and replayed [default: true]
    #[arg(long, value_name = "BOOL", hide_possible_values = true, help_heading = GPUS)]
    replay: Option<bool>,
    /// The most that one instance's graphs take of its GPU, such as 1GiB [default: a sixteenth]
    #[arg(long, value_name = "SIZE", help_heading = GPUS)]
    graph_memory: Option<String>,
    /// With false, no made-up input is run before the model is ready [default: true]
    #[arg(long, value_name = "BOOL", hide_possible_values = true)]
    warm_up: Option<bool>,
    /// After a batch has run for this long, the daemon restarts [default: 2m]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    #[serde(serialize_with = "time")]
    run_timeout: Option<Duration>,
    /// Answer repeated requests from a cache of this size, such as 64MiB [default: none]
    #[arg(long, value_name = "SIZE")]
    cache: Option<String>,
    /// For each input that a sequence keeps, the output that feeds it: '{ h = "h_next" }'
    #[arg(long, value_name = "TABLE")]
    state: Option<String>,
    /// A sequence ends after this long without a request [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    #[serde(serialize_with = "time")]
    sequence_timeout: Option<Duration>,
    /// With true, ONNX Runtime sessions of the model that this one replaces move to it [default: false]
    #[arg(long, value_name = "BOOL", hide_possible_values = true)]
    sessions_follow: Option<bool>,
}

impl SettingFlags {
    /// Each that was given, with its value as TOML.
    pub fn pairs(&self) -> impl Iterator<Item = (String, String)> {
        let flags = toml::Table::try_from(self).expect("each is a word, a number or a bool");
        flags.into_iter().map(|(key, value)| match (&*key, value) {
            // These are TOML already.
            ("pad" | "preprocess" | "onnxruntime" | "state", toml::Value::String(table)) => {
                (key, table)
            }
            (_, value) => (key, value.to_string()),
        })
    }
}

fn time<S: Serializer>(time: &Option<Duration>, to: S) -> Result<S::Ok, S::Error> {
    time.map(|time| humantime::format_duration(time).to_string()).serialize(to)
}
