//! What the supervisor and its child tell each other. Both are the same build.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::access::Verdicts;
use crate::backends::Kind;
use crate::config::Port;
use crate::models::{Change, Origin};
use crate::uplink::Stage;

#[derive(Serialize, Deserialize)]
pub enum Instruction {
    /// Comes first.
    Brief(Briefing),
    /// Each of these comes with its descriptor, before the first `Go`.
    Listener,
    BlackBox,
    Port(Port),
    Trace,
    /// May come with the model's file.
    Load(String, Box<Origin>),
    /// Starts the loads that came since the last one, together. The first also starts the service.
    Go,
    Unload(String),
    /// The configuration's new text.
    Configure(String),
    Verdicts(Verdicts),
    Stop,
}

#[derive(Serialize, Deserialize)]
pub struct Briefing {
    /// The file, and its last good text.
    pub config: (OsString, String),
    pub verdicts: Verdicts,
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

/// The child sends either kind bare, through `uplink::report`.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Report {
    Stage(Stage),
    Change(Change),
}
