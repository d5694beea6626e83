//! What `pillion status --json` prints. Fields are only ever added.

use std::collections::BTreeMap;

use pillion_engine::replay::Summary;
use pillion_protocol::{ModelInfo, Replay, TensorSpec};
use pillion_tensor::Padding;
use serde::{Deserialize, Serialize};

use super::{Activity, Counts, SequenceCounts, Tally};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    /// The supervisor's, which takes the signals.
    pub pid: u32,
    pub serving_pid: u32,
    /// Since the last restart.
    pub uptime_s: u64,
    pub ready: bool,
    /// Why it is not ready.
    pub reason: Option<String>,
    /// It was started with `--idle-exit`, as `pillion run` starts one.
    pub exits_when_idle: bool,
    pub restarts: u64,
    pub last_crash: Option<String>,
    pub quarantined: Vec<Quarantine>,
    pub resident_bytes: u64,
    pub devices: Vec<DeviceStatus>,
    pub usage: Vec<Usage>,
    /// Of clients' memory, for GPUs to copy from and to.
    pub pinned_bytes: usize,
    pub models: Vec<ModelStatus>,
    /// The batches that are running, the longest first.
    pub running: Vec<RunStatus>,
    /// One for each connection.
    pub clients: Vec<ClientStatus>,
    pub names: Vec<NameStatus>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelStatus {
    pub name: String,
    /// `loading`, `ready`, `asleep`, `failed` or `quarantined`.
    pub state: String,
    pub progress: Option<String>,
    pub error: Option<String>,
    pub path: Option<String>,
    /// BLAKE3, of its file and then of any external weights' hashes.
    pub hash: Option<String>,
    /// Those that it was loaded with, as TOML.
    pub settings: Option<String>,
    /// The connections that have loaded it or looked it up, and still have that handle.
    pub clients: Vec<HolderStatus>,
    /// Since its last request, if it has had any.
    pub idle_s: Option<f64>,
    pub engine: Option<String>,
    pub inputs: Vec<PortStatus>,
    pub outputs: Vec<PortStatus>,
    pub instances: usize,
    /// On the CPU, those of its next batch.
    pub threads: Option<usize>,
    /// The number of each instance's GPU.
    pub devices: Vec<usize>,
    pub programs: Option<ProgramsStatus>,
    /// Present on a GPU.
    pub replay: Option<ReplayStatus>,
    pub max_batch: Option<u32>,
    pub max_wait_us: u64,
    /// The first of `pad_axes`.
    pub pad: Option<PadStatus>,
    pub pad_axes: Vec<PadStatus>,
    pub notes: Vec<String>,
    /// Why a model that may be batched mostly is not.
    pub not_batching: Option<String>,
    /// For a compiled model: the share of its answers that came from the CPU, from 0 to 1.
    pub cpu_share: Option<f64>,
    /// Why that share will stay high, and what to do.
    pub rare_shapes: Option<String>,
    /// What it counts against `model_memory`.
    pub memory_bytes: usize,
    /// What its response caches hold.
    pub cached_bytes: usize,
    /// Of its own cache. A request that waited for an identical one counts as a hit.
    pub cache_hits: u64,
    pub cache_misses: u64,
    pub streams: bool,
    /// For each input that a sequence keeps, the output that feeds it.
    pub state_inputs: BTreeMap<String, String>,
    pub sequences: SequenceCounts,
    #[serde(flatten)]
    pub activity: Activity,
    /// One for each device that it is on.
    pub queues: Vec<Counts>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HolderStatus {
    /// As in [`ClientStatus`].
    pub id: u64,
    pub name: String,
    pub pid: u32,
    pub is_session: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PortStatus {
    pub name: String,
    pub dtype: Option<String>,
    pub shape: Option<Vec<i64>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PadStatus {
    pub axis: usize,
    pub buckets: Vec<usize>,
}

/// A model's `programs`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ProgramsStatus {
    /// Each program's input shapes.
    pub ready: Vec<Vec<Vec<usize>>>,
    /// Those still to come, with the one being compiled.
    pub pending: usize,
    pub compiles: u64,
    pub from_cache: u64,
    /// Of each instance's GPU.
    pub bytes: usize,
    pub requests_on_other_bucket: u64,
    pub requests_on_cpu: u64,
    /// Of those outside the plan that batches have had, up to as many as are remembered.
    pub shapes_without_program: usize,
    pub problems: Vec<String>,
}

/// A model's `replay`, over all of its instances.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ReplayStatus {
    pub graphs: usize,
    /// What they take of their GPUs.
    pub bytes: usize,
    /// By their `stats.replay`.
    pub batches: BTreeMap<String, u64>,
    /// Why some runs, or all, have no graph.
    pub reason: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceStatus {
    pub api: String,
    pub number: usize,
    pub pci_address: String,
    pub name: String,
    pub architecture: String,
    pub total_bytes: usize,
    pub free_bytes: Option<usize>,
    pub running_batches: usize,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunStatus {
    pub model: String,
    /// As in [`Usage::device`], or `provider`.
    pub device: String,
    /// The ids of those that still wait for it.
    pub clients: Vec<u64>,
    pub rows: usize,
    pub threads: usize,
    pub seconds: f64,
    /// The model's requests that wait for this device.
    pub queued: usize,
}

/// How much a device has been used.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    /// `cpu`, or such as `hip:0`.
    pub device: String,
    pub busy_s: f64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ClientStatus {
    pub id: u64,
    pub name: String,
    /// 0 for a process in another PID namespace.
    pub pid: u32,
    pub uid: u32,
    pub weight: u32,
    pub in_flight: usize,
    pub regions: usize,
    pub mapped_bytes: usize,
    /// Whether it has rings beside its socket.
    pub fast_lane: bool,
    pub sequences: SequenceCounts,
    #[serde(flatten)]
    pub tally: Tally,
}

impl ClientStatus {
    pub fn known_pid(&self) -> Option<u32> {
        Some(self.pid).filter(|&pid| pid != 0)
    }
}

/// How a message names a client.
pub fn client_label(name: &str, pid: u32) -> String {
    if pid == 0 { format!("{name} (another container)") } else { format!("{name} ({pid})") }
}

/// The sums for all clients of one user and name, those that have left too.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NameStatus {
    pub name: String,
    /// `None` for the sum of all those for whose names there was no room.
    pub uid: Option<u32>,
    pub connections: usize,
    pub in_flight: usize,
    pub mapped_bytes: usize,
    pub open_sequences: usize,
    #[serde(flatten)]
    pub tally: Tally,
}

impl ModelStatus {
    /// Over all of its devices.
    pub fn tally(&self) -> Tally {
        self.queues.iter().fold(Tally::default(), |all, one| all.plus(1, one.tally))
    }

    pub fn has_sequences(&self) -> bool {
        self.sequences.started > 0 || !self.state_inputs.is_empty()
    }

    pub fn with_padding(self, padding: Option<&Padding>) -> Self {
        let axes = padding.into_iter().flat_map(|padding| &padding.axes);
        let pad_axes: Vec<_> =
            axes.map(|it| PadStatus { axis: it.axis, buckets: it.buckets.clone() }).collect();
        Self { pad: pad_axes.first().cloned(), pad_axes, ..self }
    }

    pub fn of(info: &ModelInfo) -> Self {
        Self {
            engine: Some(info.engine.clone()),
            inputs: info.inputs.iter().map(PortStatus::from).collect(),
            outputs: info.outputs.iter().map(PortStatus::from).collect(),
            max_batch: info.max_batch,
            notes: info.notes.clone(),
            streams: info.streams,
            state_inputs: info.state.iter().cloned().collect(),
            ..Self::default()
        }
    }
}

impl ReplayStatus {
    pub fn note_graphs(&mut self, Summary { graphs, bytes, reason }: Summary) {
        (self.graphs, self.bytes, self.reason) = (graphs, bytes, reason);
    }

    pub fn note_batch(&mut self, replay: Replay) {
        match self.batches.get_mut(replay.name()) {
            Some(count) => *count += 1,
            None => _ = self.batches.insert(replay.name().into(), 1),
        }
    }

    pub fn plus(mut self, Self { graphs, bytes, batches, reason }: Self) -> Self {
        batches
            .into_iter()
            .for_each(|(name, count)| *self.batches.entry(name).or_default() += count);
        Self {
            graphs: self.graphs + graphs,
            bytes: self.bytes + bytes,
            reason: self.reason.or(reason),
            ..self
        }
    }
}

impl From<&TensorSpec> for PortStatus {
    fn from(spec: &TensorSpec) -> Self {
        let dtype = spec.dtype.map(|dtype| dtype.name().to_owned());
        Self { name: spec.name.clone(), dtype, shape: spec.shape.clone() }
    }
}

impl DeviceStatus {
    /// As in [`Usage::device`].
    pub fn label(&self) -> String {
        format!("{}:{}", self.api, self.number)
    }
}

/// An entry of `quarantined` in `pillion status --json`. Fields are only ever added.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quarantine {
    /// The model that is quarantined, or else the one that the client was calling.
    pub model: String,
    /// Present for a client.
    pub uid: Option<u32>,
    pub pid: Option<u32>,
    pub reason: String,
}

impl Status {
    /// Leaves out what would tell this user of others.
    pub fn keep_to_user(&mut self, uid: u32) {
        self.clients.retain(|client| client.uid == uid);
        let is_own = |id: &u64| self.clients.iter().any(|client| client.id == *id);
        self.running.iter_mut().for_each(|run| run.clients.retain(is_own));
        self.models.iter_mut().for_each(|model| model.clients.retain(|it| is_own(&it.id)));
        self.names.retain(|name| name.uid == Some(uid));
        self.quarantined.retain(|entry| entry.uid.is_none_or(|other| other == uid));
        self.models.iter_mut().for_each(|model| model.path = None);
    }
}
