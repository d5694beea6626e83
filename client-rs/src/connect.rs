use std::path::PathBuf;
use std::time::Duration;

use pillion_protocol::{Result, socket_path};

use crate::Client;
use crate::call::Call;
use crate::link::{Dialer, Link, Outgoing};

/// How to reach the daemon.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConnectOptions {
    socket: Option<PathBuf>,
    name: Option<String>,
    timeout: Duration,
    /// In place of `timeout`, for a daemon that was lost.
    pub(crate) reconnect_timeout: Option<Duration>,
}

impl ConnectOptions {
    /// The defaults, which [`Client::connect`] uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// The daemon's socket. By default `PILLION_SOCKET`, else this user's.
    pub fn socket(self, path: impl Into<PathBuf>) -> Self {
        Self { socket: Some(path.into()), ..self }
    }

    /// What `pillion status` calls this client. By default the program's name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// How long to wait for the daemon: for one that has not started yet, and for its successor
    /// each time that it is found to be gone. By default not at all.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Connects and greets the daemon.
    pub fn connect(&self) -> Result<Client> {
        let chosen = socket_path::chosen(self.socket.as_deref());
        let name = self.name.clone().unwrap_or_else(program_name);
        let reconnect_timeout = self.reconnect_timeout.unwrap_or(self.timeout);
        let link = Link::new(Dialer::new(chosen, name, self.timeout, reconnect_timeout)?)?;
        Call::control(&link, Outgoing::Ready(None))?.wait()?;
        Ok(Client { link })
    }
}

fn program_name() -> String {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    program.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
