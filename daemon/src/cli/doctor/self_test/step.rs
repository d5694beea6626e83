//! The steps of the self-test, and what to do when one fails.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::super::finding::{Finding, Subject};

pub const REPORT_IT: &str =
    "see to any warning above; if it still fails, file a bug with this report";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Step {
    Load,
    Staged,
    Pinned,
    Named,
    IpcHandle,
    Descriptor,
    Allocated,
    AfterStream,
    MixedBatch,
    HostCalls,
    DeviceCalls,
}

impl Step {
    /// Each needs [`Step::Load`] before it, and no other.
    pub const AFTER_LOAD: [Self; 10] = [
        Self::Staged,
        Self::Pinned,
        Self::Named,
        Self::IpcHandle,
        Self::Descriptor,
        Self::Allocated,
        Self::AfterStream,
        Self::MixedBatch,
        Self::HostCalls,
        Self::DeviceCalls,
    ];

    pub fn subject(self) -> Subject<'static> {
        Subject(match self {
            Self::Load => "model",
            Self::Staged => "sealed memfd, staged",
            Self::Pinned => "sealed memfd, pinned",
            Self::Named => "named region",
            Self::IpcHandle => "IPC handle",
            Self::Descriptor => "memory descriptor",
            Self::Allocated => "daemon's allocation",
            Self::AfterStream => "after_stream",
            Self::MixedBatch => "mixed batch",
            Self::HostCalls => "calls from the host",
            Self::DeviceCalls => "calls on the device",
        })
    }

    pub fn patience(self) -> Duration {
        Duration::from_secs(if self == Self::Load { 300 } else { 30 })
    }

    /// For a driver that refuses this kind of memory, or else for any failure.
    pub fn cure(self, is_refusal: bool) -> &'static str {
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
