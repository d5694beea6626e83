use std::os::fd::OwnedFd;

use pillion_memory::device::Share;
use pillion_protocol::{ModelInfo, Result};

use crate::Response;
use crate::errors::broken;

/// What the daemon has answered a call with.
pub(crate) enum Reply {
    Done,
    /// With the number of the connection that has it.
    Model(Box<ModelInfo>, u64),
    Status(String),
    Infer(Response),
    /// Likewise.
    Allocated(Share, u64),
    Channel(OwnedFd),
}

impl Reply {
    pub fn into_response(self) -> Result<Response> {
        match self {
            Self::Infer(response) => Ok(response),
            other => other.unexpected(),
        }
    }

    pub fn unexpected<T>(self) -> Result<T> {
        Err(broken("a reply is of the wrong kind"))
    }
}
