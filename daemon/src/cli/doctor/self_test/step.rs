//! The steps of the self-test, what to do when one fails, and its client's messages.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::super::finding::{Finding, Subject};
use super::super::probe::GpuEngine;

pub const REPORT_IT: &str =
    "see to any warning above; if it still fails, file a bug with this report";

/// Each needs the first before it, and no other.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, strum::EnumIter)]
pub enum Step {
    Load,
    Arena,
    Staged,
    Pinned,
    Named,
    IpcHandle,
    Descriptor,
    Allocated,
    AfterStream,
    MixedBatch,
    HostReplay,
    DeviceReplay,
    Priorities,
    HostCalls,
    DeviceCalls,
}

/// What the client is to do.
#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub engine: GpuEngine,
    pub pci: String,
    pub steps: Vec<Step>,
}

/// The client's report on one step.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub finding: Finding,
    pub loss: Option<Loss>,
}

/// What became of the daemon during a step.
#[derive(Serialize, Deserialize)]
pub enum Loss {
    /// With its supervisor's account.
    Crashed(String),
    Silent,
}

impl Step {
    pub fn subject(self) -> Subject<'static> {
        Subject(match self {
            Self::Load => "model",
            Self::Arena => "library's memory",
            Self::Staged => "sealed memfd, staged",
            Self::Pinned => "sealed memfd, pinned",
            Self::Named => "named region",
            Self::IpcHandle => "IPC handle",
            Self::Descriptor => "memory descriptor",
            Self::Allocated => "daemon's allocation",
            Self::AfterStream => "after_stream",
            Self::MixedBatch => "mixed batch",
            Self::HostReplay => "replay from the host",
            Self::DeviceReplay => "replay on the device",
            Self::Priorities => "stream priorities",
            Self::HostCalls => "calls from the host",
            Self::DeviceCalls => "calls on the device",
        })
    }

    pub fn timeout(self) -> Duration {
        Duration::from_secs(if self == Self::Load { 300 } else { 30 })
    }

    /// For a driver that refuses this kind of memory, or else for any failure.
    pub fn fix(self, is_refusal: bool) -> &'static str {
        match self {
            Self::Named if is_refusal => "see to /dev/shm, or use sealed regions",
            Self::IpcHandle if is_refusal => {
                "use memory from the daemon, or with ROCm try the other value of HSA_ENABLE_IPC_MODE_LEGACY: 0 on a mainline kernel"
            }
            Self::Descriptor if is_refusal => {
                "use IPC handles or memory from the daemon, or install a newer driver"
            }
            Self::Allocated if is_refusal => {
                "it needs memory descriptors or IPC handles: see to either"
            }
            _ => REPORT_IT,
        }
    }

    pub fn failed(self, why: impl Into<String>) -> Finding {
        self.subject().problem(why, REPORT_IT)
    }
}
