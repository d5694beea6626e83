//! What the supervisor and its child tell each other. Both are the same build.

use std::ffi::OsString;

use pillion_access::QuarantineList;
use pillion_config::Port;
use pillion_models::backends::Kind;
use pillion_models::supervisor_link::Stage;
use pillion_models::{Change, Origin};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Instruction {
    /// Comes first.
    Brief(Briefing),
    /// Each of these comes with its descriptor, before the first `Go`.
    Listener,
    CrashRecord,
    Port(Port),
    Trace,
    /// May come with the model's file.
    Load(String, Box<Origin>),
    /// Starts the loads that came since the last one, together. The first also starts the service.
    Go,
    Unload(String),
    /// The configuration's new text.
    Configure(String),
    QuarantineList(QuarantineList),
    Stop,
}

#[derive(Serialize, Deserialize)]
pub struct Briefing {
    /// The file, and its last good text.
    pub config: (OsString, String),
    pub verdicts: QuarantineList,
    pub restarts: u64,
    pub last_crash: Option<String>,
    /// Those that were in use. Without their GPUs, the daemon would serve from the CPU from then on.
    pub engines: Vec<Kind>,
    /// A folder that the child may make, and that the supervisor removes.
    pub scratch: OsString,
    pub socket: OsString,
    /// The names that providers had offered, with their users. They are about to do so again.
    pub offered: Vec<(String, u32)>,
    /// `None` if there is no gateway.
    pub gateway_is_on_loopback: Option<bool>,
}

/// The child sends either kind bare, through `supervisor_link::report`.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Report {
    Stage(Stage),
    Change(Change),
}
