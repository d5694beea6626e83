use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use pillion_onnx::session_options::SessionOptions;
use pillion_protocol::{Result, fail};
use serde::Deserialize;

use super::choices::{Choice, Precision};
use super::pad::Pad;
use super::preprocess::{self, Preprocess};
use super::values::{Count, parse, size, time, wait};

pub const RUN_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_BATCH: usize = 32;
/// `graph_memory` by default is one part in this many of the GPU.
const GRAPHS_SHARE: usize = 16;

/// One `[models.NAME]` table.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table of settings")]
pub struct Settings {
    pub path: Option<PathBuf>,
    pub engine: Option<Choice>,
    /// False keeps every request alone and whole, whatever the check at load finds.
    /// True is the user's word that no row affects another.
    pub batch: Option<bool>,
    /// Only one that is set cuts a larger request.
    pub max_batch: Option<Count<65_536>>,
    /// Setting it, even to 0, keeps batching from tuning itself.
    #[serde(deserialize_with = "wait")]
    pub max_wait: Option<Duration>,
    #[serde(deserialize_with = "time")]
    pub latency_target: Option<Duration>,
    /// By default, one on each GPU that has room, or on the CPU as many as are of use.
    pub instances: Option<Count<64>>,
    /// The most that one run takes on the CPU.
    pub threads: Option<Count<1024>>,
    pub pad: Option<Pad>,
    #[serde(deserialize_with = "preprocess::checked")]
    pub preprocess: Option<Preprocess>,
    /// The initializers that a request may override, as the graph lists them among its inputs too.
    pub optional_inputs: Vec<String>,
    /// Whether ONNX Runtime keeps the memory of its largest run for the next.
    pub keep_memory: bool,
    pub onnxruntime: SessionOptions,
    pub precision: Option<Precision>,
    pub exhaustive_tune: bool,
    /// Whether MIGraphX keeps channels last inside convolutions. By default, it chooses.
    pub nhwc: Option<bool>,
    /// Whether MIGraphX makes one kernel of each attention block. By default, it chooses.
    pub fuse_attention: Option<bool>,
    /// Whether another bucket or the CPU answers for a program that is not compiled.
    pub fallback: bool,
    /// Whether a compiled program must answer as ONNX Runtime does before it serves.
    pub check_answers: bool,
    /// False accepts that a GPU rounds integers above 2^24.
    pub exact_integers: bool,
    /// The most that one instance's programs take of its GPU.
    #[serde(deserialize_with = "size")]
    pub program_memory: Option<ByteSize>,
    /// Whether a run on a GPU that repeats is captured as a graph and replayed.
    pub replay: bool,
    /// The most that one instance's graphs take of its GPU.
    #[serde(deserialize_with = "size")]
    pub graph_memory: Option<ByteSize>,
    /// Whether each engine runs a made-up input before the model is ready.
    pub warm_up: bool,
    /// After a batch has run for this long, its engine counts as hung.
    #[serde(deserialize_with = "time")]
    pub run_timeout: Option<Duration>,
    /// The most that its response cache holds.
    #[serde(deserialize_with = "size")]
    pub cache: Option<ByteSize>,
    /// For each input that a sequence keeps, the output that feeds it.
    pub state: BTreeMap<String, String>,
    /// A sequence ends after this long without a request.
    #[serde(deserialize_with = "time")]
    pub sequence_timeout: Option<Duration>,
    /// Whether the sessions of the model that had its name get this one in its place.
    pub sessions_follow: bool,
    /// The TOML that [`Settings::parse`] gives these from.
    #[serde(skip)]
    pub text: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            path: None,
            engine: None,
            batch: None,
            max_batch: None,
            max_wait: None,
            latency_target: None,
            instances: None,
            threads: None,
            pad: None,
            preprocess: None,
            optional_inputs: Vec::new(),
            keep_memory: true,
            onnxruntime: SessionOptions::default(),
            precision: None,
            exhaustive_tune: false,
            nhwc: None,
            fuse_attention: None,
            fallback: true,
            check_answers: true,
            exact_integers: true,
            program_memory: None,
            replay: true,
            graph_memory: None,
            warm_up: true,
            run_timeout: None,
            cache: None,
            state: BTreeMap::new(),
            sequence_timeout: None,
            sessions_follow: false,
            text: String::new(),
        }
    }
}

impl Settings {
    pub fn max_batch(&self) -> usize {
        self.max_batch.map_or(MAX_BATCH, |rows| rows.0)
    }

    /// On a GPU with so much memory. `None` if nothing is to be replayed.
    pub fn graph_memory(&self, of_gpu: usize) -> Option<usize> {
        self.replay.then(|| self.graph_memory.map_or(of_gpu / GRAPHS_SHARE, |size| size.0 as usize))
    }

    /// For a session's: whether a model with `tuned` gives the same answers, and lacks nothing that
    /// the session has asked for but what its options imply.
    pub fn is_served_by(&self, tuned: &Self) -> bool {
        let deciding = |it: &Self| Self {
            onnxruntime: it.onnxruntime.clone(),
            precision: it.precision,
            exact_integers: it.exact_integers,
            check_answers: it.check_answers,
            ..Self::default()
        };
        let asked = Self { threads: None, keep_memory: true, text: String::new(), ..self.clone() };
        asked == deciding(self) && deciding(tuned) == asked
    }

    /// Those that are set in a load's TOML.
    pub fn keys_of(text: &str) -> Vec<String> {
        text.parse::<toml::Table>().into_iter().flatten().map(|(key, _)| key).collect()
    }

    /// Those of a `load`.
    pub fn parse(text: &str) -> Result<Self> {
        let settings: Self = parse(text)?;
        if settings.path.is_some() {
            fail!(InvalidRequest, "`path` is not a setting of a load; give the file itself");
        }
        Ok(Self { text: text.to_owned(), ..settings })
    }
}
