use serde::{Deserialize, Serialize};

use super::Tally;
use crate::execute::Usage;
use crate::gpus::DeviceStatus;
use crate::models::ModelStatus;
use crate::supervise::Quarantine;

/// `pillion status --json`. Fields are only ever added.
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
    pub restarts: u64,
    pub last_crash: Option<String>,
    pub quarantined: Vec<Quarantine>,
    pub resident_bytes: u64,
    pub devices: Vec<DeviceStatus>,
    pub usage: Vec<Usage>,
    /// Of clients' memory, for GPUs to copy from and to.
    pub pinned_bytes: usize,
    pub models: Vec<ModelStatus>,
    /// One for each connection.
    pub clients: Vec<ClientStatus>,
    pub names: Vec<NameStatus>,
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
    #[serde(flatten)]
    pub tally: Tally,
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
    #[serde(flatten)]
    pub tally: Tally,
}
