use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use pillion_protocol::{Result, VERSION, body, error, fail, socket_path};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::call::Call;
use crate::link::Link;
use crate::loan::Loan;
use crate::waiting;
use crate::{Client, ErrorKind};

const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// The least time that a daemon which is listening gets to answer.
const GREETING_TIME: Duration = Duration::from_secs(10);

/// How to reach the daemon.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConnectOptions {
    socket: Option<PathBuf>,
    name: Option<String>,
    timeout: Duration,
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

    /// How long to wait for a daemon that has not started yet. By default not at all.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Connects and greets the daemon.
    pub fn connect(&self) -> Result<Client> {
        let started = Instant::now();
        let chosen = socket_path::chosen(self.socket.as_deref());
        let path = chosen.clone().unwrap_or_else(socket_path::per_user);
        let socket = self.open(&path, started)?;
        if chosen.is_none() {
            require_own_daemon(&socket, &path)?;
        }

        let link = Link::new(socket);
        let name = self.name.clone().unwrap_or_else(program_name);
        let deadline = started.checked_add(self.timeout.max(started.elapsed() + GREETING_TIME));
        let hello = Call::open(&link, deadline, Loan::default())?.send(None, |builder| {
            body!(
                builder,
                Hello,
                HelloArgs {
                    version: VERSION,
                    name: Some(builder.create_string(&name)),
                    process: std::process::id(),
                    container: pid_namespace(),
                }
            )
        });
        match hello?.wait() {
            Err(error) if error.kind() == ErrorKind::DeadlineExceeded => {
                fail!(Unavailable, "something listens at {path:?}, but it does not answer")
            }
            greeted => greeted.map(|_| Client { link }),
        }
    }

    fn open(&self, path: &Path, started: Instant) -> Result<OwnedFd> {
        let address = socket_path::address(path)?;
        let attempt = || {
            // Without NONBLOCK, a stalled daemon's full queue would hold `connect` for ever.
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
            net::connect(&socket, &address)?;
            Ok(socket)
        };
        loop {
            match attempt() {
                Ok(socket) => return Ok(socket),
                Err(Errno::AGAIN) if started.elapsed() < self.timeout.max(GREETING_TIME) => {}
                Err(Errno::NOENT | Errno::CONNREFUSED) if started.elapsed() < self.timeout => {}
                Err(Errno::NOENT | Errno::CONNREFUSED) => fail!(
                    Unavailable,
                    "no daemon listens at {path:?}; start one with `pillion serve`, or set \
                     PILLION_SOCKET to its socket"
                ),
                Err(Errno::ACCESS | Errno::PERM) => {
                    fail!(PermissionDenied, "this user may not connect to {path:?}")
                }
                Err(cause) => fail!(Unavailable, "cannot connect to {path:?}: {cause}"),
            }
            std::thread::sleep(RETRY_INTERVAL);
            waiting::check_interrupt()?;
        }
    }
}

/// The default path can lie in /tmp, where another user could have got there first.
fn require_own_daemon(socket: &OwnedFd, path: &Path) -> Result<()> {
    let peer = socket_path::peer(socket.as_fd())
        .map_err(|cause| error!(Unavailable, "cannot tell who listens at {path:?}: {cause}"))?;
    if ![0, rustix::process::geteuid().as_raw()].contains(&peer.uid) {
        fail!(
            PermissionDenied,
            "user {} listens at {path:?}; to trust that daemon, name it in PILLION_SOCKET",
            peer.uid
        );
    }
    Ok(())
}

fn pid_namespace() -> u64 {
    rustix::fs::stat("/proc/self/ns/pid").map_or(0, |status| status.st_ino)
}

fn program_name() -> String {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    program.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
