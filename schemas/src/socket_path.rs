//! Where both sides look for the socket.

use std::env;
use std::path::{Path, PathBuf};

use rustix::net::SocketAddrUnix;

use crate::{Result, error};

/// The argument, else `PILLION_SOCKET`. `None` leaves the choice to [`per_user`].
pub fn chosen(argument: Option<&Path>) -> Option<PathBuf> {
    argument.map(Path::to_owned).or_else(|| variable("PILLION_SOCKET"))
}

pub fn per_user() -> PathBuf {
    let folder = match variable("XDG_RUNTIME_DIR") {
        Some(runtime) => runtime.join("pillion"),
        None => PathBuf::from(format!("/tmp/pillion-{}", rustix::process::geteuid().as_raw())),
    };
    folder.join("pillion.sock")
}

pub fn address(path: &Path) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new(path).map_err(|_| {
        error!(InvalidRequest, "a socket's path has at most 107 bytes and no NUL, got {path:?}")
    })
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
