//! Opens sockets to the daemon, and decides when to try again and when to give up.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use pillion_protocol::{Body, Builder, Error, Result, VERSION, body, error, fail, socket_path};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::ErrorKind;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// The least time that a daemon which is listening gets to answer: with no timeout, and with one.
const GREETING_TIMES: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(1)];

pub(crate) struct Dialer {
    path: PathBuf,
    address: SocketAddrUnix,
    is_default_path: bool,
    name: String,
    /// How long to wait for a daemon, once its loss is noticed.
    reconnect_timeout: Duration,
    greeting_time: Duration,
    /// `None` is never.
    gives_up_at: Option<Instant>,
    /// The start of the present run of attempts.
    trying_since: Option<Instant>,
    pause: Duration,
    /// When the next attempt is due, or the answer to `Hello`.
    pub(super) alarm: Option<Instant>,
}

impl Dialer {
    /// `timeout` is for the first connection, and `reconnect_timeout` for each later one.
    pub fn new(
        chosen: Option<PathBuf>,
        name: String,
        timeout: Duration,
        reconnect_timeout: Duration,
    ) -> Result<Self> {
        let is_default_path = chosen.is_none();
        let path = chosen.unwrap_or_else(socket_path::per_user);
        // The program may change its directory before it has to connect again.
        let absolute = std::path::absolute(&path).ok();
        let path = absolute.filter(|path| socket_path::address(path).is_ok()).unwrap_or(path);
        Ok(Self {
            address: socket_path::address(&path)?,
            path,
            is_default_path,
            name,
            reconnect_timeout,
            greeting_time: GREETING_TIMES[usize::from(!timeout.is_zero())],
            gives_up_at: Instant::now().checked_add(timeout),
            trying_since: None,
            pause: FIRST_PAUSE,
            alarm: None,
        })
    }

    /// Stops trying, until there is a call to send.
    pub(super) fn stop(&mut self) {
        (self.trying_since, self.pause, self.alarm) = (None, FIRST_PAUSE, None);
    }

    pub(super) fn note_loss(&mut self) {
        // A successor that is starting has its GPUs to open first.
        self.greeting_time = GREETING_TIMES[0];
        self.gives_up_at = Instant::now().checked_add(self.reconnect_timeout);
    }

    /// Never blocks. `None` if the next attempt is due at the alarm.
    pub(super) fn dial(&mut self) -> Result<Option<OwnedFd>> {
        let now = Instant::now();
        if self.alarm.is_some_and(|alarm| alarm > now) {
            return Ok(None);
        }
        let since = *self.trying_since.get_or_insert(now);
        let at_least = |time: Instant| self.gives_up_at.map(|limit| limit.max(time));
        let path = &self.path;
        let (error, limit) = match self.open() {
            Ok(socket) => {
                self.check_listener(&socket)?;
                self.alarm = at_least(now + self.greeting_time);
                return Ok(Some(socket));
            }
            Err(Errno::AGAIN) => (self.no_answer(), at_least(since + self.greeting_time)),
            Err(Errno::NOENT | Errno::CONNREFUSED) => {
                let error = error!(
                    Unavailable,
                    "no daemon listens at {path:?}; start one with `pillion serve`, or set \
                     PILLION_SOCKET to its socket"
                );
                (error, self.gives_up_at)
            }
            Err(Errno::ACCESS | Errno::PERM) => {
                fail!(PermissionDenied, "this user may not connect to {path:?}")
            }
            Err(cause) => fail!(Unavailable, "cannot connect to {path:?}: {cause}"),
        };
        self.retry_until(limit, error).map(|()| None)
    }

    /// For a connection that ended with no `Welcome`. Gives the error back if it is final.
    pub(super) fn note_refusal(&mut self, error: Error) -> Result<()> {
        if error.kind() != ErrorKind::Unavailable {
            return Err(error);
        }
        self.retry_until(self.gives_up_at, error)
    }

    /// While `Hello` has no answer.
    pub(super) fn check_greeting_time(&self) -> Result<()> {
        let is_over = self.alarm.is_some_and(|alarm| alarm <= Instant::now());
        if is_over { Err(self.no_answer()) } else { Ok(()) }
    }

    pub(super) fn hello(&self, builder: &mut Builder) -> Body {
        let name = Some(builder.create_string(&self.name));
        let container = rustix::fs::stat("/proc/self/ns/pid").map_or(0, |status| status.st_ino);
        let process = std::process::id();
        body!(builder, Hello, HelloArgs { version: VERSION, name, process, container })
    }

    fn retry_until(&mut self, limit: Option<Instant>, error: Error) -> Result<()> {
        let now = Instant::now();
        if limit.is_some_and(|limit| limit <= now) {
            return Err(error);
        }
        self.alarm = limit.into_iter().chain([now + self.pause]).min();
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        Ok(())
    }

    fn open(&self) -> Result<OwnedFd, Errno> {
        // Without NONBLOCK, a stalled daemon's full queue would hold `connect` for ever.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        net::connect(&socket, &self.address)?;
        Ok(socket)
    }

    fn no_answer(&self) -> Error {
        error!(Unavailable, "something listens at {:?}, but it does not answer", self.path)
    }

    /// The default path can lie in /tmp, where another user could have got there first.
    fn check_listener(&self, socket: &OwnedFd) -> Result<()> {
        if !self.is_default_path {
            return Ok(());
        }
        let path = &self.path;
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
}
