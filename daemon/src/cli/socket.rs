//! `--socket`, which every command takes.

use std::path::PathBuf;

use pillion::{Client, ConnectOptions};

#[derive(clap::Args)]
pub struct Socket {
    /// The daemon's socket [default: $PILLION_SOCKET, else this user's]
    #[arg(long, global = true, value_name = "PATH")]
    pub socket: Option<PathBuf>,
}

impl Socket {
    pub fn connect(&self) -> pillion::Result<Client> {
        self.socket.iter().fold(ConnectOptions::new(), ConnectOptions::socket).connect()
    }
}
