//! What the supervisor and its child tell each other. Both are the same build.

use std::collections::BTreeMap;
use std::ffi::OsString;

use pillion_access::QuarantineList;
use pillion_config::Port;
use pillion_models::{Change, Origin};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Instruction {
    /// Comes first. Its files are the listener, the crash record, the trace, and one for each port.
    Start(Box<Startup>),
    /// By name, with a file for each. The first of these also starts the service.
    Load(Vec<(String, Origin)>),
    Unload(String),
    /// The configuration's new text.
    Configure(String),
    Quarantine(QuarantineList),
    /// With the socket that takes the place of one whose file has gone.
    Listen,
    /// The same, for Frigate's.
    ListenForFrigate,
    /// It is answered with [`Report::Alive`].
    Heartbeat,
    Stop,
}

#[derive(Serialize, Deserialize)]
pub struct Startup {
    pub config_path: OsString,
    /// The last that was good.
    pub config_text: String,
    pub socket: OsString,
    pub ports: Vec<Port>,
    /// A folder that the child may make, and that the supervisor removes.
    pub scratch: OsString,
    pub quarantine: QuarantineList,
    pub past: Past,
}

/// What a child is told of those before it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Past {
    pub restarts: u64,
    pub last_crash: Option<String>,
    /// By model. Without their GPUs, the daemon would serve from the CPU from then on.
    pub engines: BTreeMap<String, String>,
    /// The names that providers had offered, with their users. They are about to do so again.
    pub offered: BTreeMap<String, u32>,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// It accepts clients.
    Started,
    /// The models that it started with have loaded, or failed to.
    Ready,
    Alive,
    /// It has been idle for `--idle-exit`.
    Stopping,
    /// With the fingerprint of the model at fault, if that is known.
    Dying(String, Option<u64>),
    /// By name. One that is now served comes with its file.
    Model(String, Change),
}
