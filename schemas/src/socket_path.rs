//! Where both sides look for the socket, and who is at its other end.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::{env, io};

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

/// Its `pid` is 0 for a process outside our PID namespace, which rustix's type cannot hold.
pub fn peer(socket: BorrowedFd<'_>) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (mut len, place) = (size_of_val(&peer) as libc::socklen_t, (&raw mut peer).cast());
    // SAFETY: the place has the length that is given.
    match unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len)
    } {
        0 => Ok(peer),
        _ => Err(io::Error::last_os_error()),
    }
}
