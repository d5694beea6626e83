//! `--socket`, which every command takes, and the models behind it.

use std::path::{Path, PathBuf};

use pillion::{Client, ConnectOptions, Error, ErrorKind, Model};

#[derive(clap::Args)]
pub struct Socket {
    /// The daemon's socket [default: $PILLION_SOCKET, else this user's]
    #[arg(long, global = true, value_name = "PATH", display_order = 100)]
    pub socket: Option<PathBuf>,
}

impl Socket {
    pub fn connect(&self) -> pillion::Result<Client> {
        self.socket.iter().fold(ConnectOptions::new(), ConnectOptions::socket).connect()
    }
}

/// Other commands take a model's file, so people give one here too.
pub fn find_model(client: &Client, name: &str) -> pillion::Result<Model> {
    client.model(name).map_err(|error| match error.kind() {
        kind @ ErrorKind::NotFound if Path::new(name).is_file() => {
            let cure = "`pillion load` that file, and then give the model's name";
            Error::new(kind, format!("{}; {cure}", error.message()))
        }
        _ => error,
    })
}
