//! The daemon at the chosen socket, if there is one.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use pillion::ErrorKind;
use pillion_protocol::socket_path;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::finding::{Finding, Subject};
use super::host::Host;
use super::namespaces::Namespaces;
use super::probe::Release;
use crate::cli::socket::Socket;

const SUBJECT: Subject = Subject("daemon");

/// Says whether it answers, and compares this process with it.
pub fn check(host: &Host, socket: &Socket, release: Option<Release>) -> Vec<Finding> {
    let path = socket_path::chosen(socket.socket.as_deref()).unwrap_or_else(socket_path::per_user);
    let ours = Namespaces::of(host, "self");
    let alone = |finding| vec![finding, ours.check_alone(host.is_container())];
    let connected = connect(&path);
    if matches!(connected, Err(Errno::NOENT | Errno::CONNREFUSED)) {
        return alone(SUBJECT.ok(format!("none listens at {}", path.display())));
    }
    if let Err(error) = socket.connect() {
        let fix = match error.kind() {
            ErrorKind::PermissionDenied => {
                "run as the daemon's user, or name your own daemon's socket with --socket"
            }
            _ if connected.is_ok() => "restart the daemon, from the same release as this program",
            _ => "name the daemon's socket with --socket or PILLION_SOCKET",
        };
        return alone(SUBJECT.problem(error.message(), fix));
    }
    let pid = connected.ok().and_then(|socket| {
        Some(socket_path::peer(socket.as_fd()).ok()?.pid).filter(|&pid| pid > 0)
    });
    let theirs = pid.map(|pid| Namespaces::of(host, &pid.to_string()));
    let answers = SUBJECT.ok(format!("answers at {}", path.display()));
    [vec![answers], ours.check_against(theirs.as_ref(), release)].concat()
}

fn connect(path: &Path) -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&socket, &net::SocketAddrUnix::new(path)?)?;
    Ok(socket)
}
