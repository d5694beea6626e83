//! Finds the daemon, or starts one that outlives the command and ends when it is idle.

use std::fs::{self, DirBuilder, File};
use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use pillion::{ConnectOptions, ErrorKind};
use pillion_models::child::self_command;
use pillion_protocol::{Envelope, Sender, VERSION, body, socket_path};
use pillion_runtime::observe::Status;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const CLIENT_NAME: &str = "pillion run";
const IDLE_EXIT: &str = "30s";
const TIME_TO_LISTEN: Duration = Duration::from_secs(120);
const DESCRIPTORS_TRIED: i32 = 1024;
const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// Gives a greeted connection, which nobody needs to read, and whether the daemon is one like ours.
pub fn connect_or_start(chosen: Option<&Path>) -> anyhow::Result<(OwnedFd, bool)> {
    let socket = chosen.map_or_else(socket_path::per_user, Path::to_owned);
    let attempt = || connect(chosen, &socket);
    if let Some(connection) = attempt()? {
        return Ok(connection);
    }

    let log_path = socket.with_added_extension("log");
    let open = || open_log(&log_path).with_context(|| format!("cannot write {log_path:?}"));
    // Those who start together take turns. Without locks, the spare daemons fail to listen.
    let lock = open()?;
    let _ = lock.lock();
    if let Some(connection) = attempt()? {
        return Ok(connection);
    }
    let pipe = start(&socket, open()?).context("cannot start a daemon")?;
    let started = Instant::now();
    loop {
        let has_ended = poll(&mut [PollFd::new(&pipe, PollFlags::empty())], Some(&POLL_INTERVAL));
        if let Some(connection) = attempt()? {
            return Ok(connection);
        }
        if has_ended == Ok(1) {
            bail!("the daemon did not start: {} (from {log_path:?})", last_error(&log_path));
        }
        if started.elapsed() > TIME_TO_LISTEN {
            bail!("the daemon is not listening after {TIME_TO_LISTEN:?}; see {log_path:?}");
        }
    }
}

/// `None` if no daemon listens, or if it was just leaving.
fn connect(chosen: Option<&Path>, socket: &Path) -> anyhow::Result<Option<(OwnedFd, bool)>> {
    // The client checks who listens, and keeps the daemon meanwhile, but lends no descriptor.
    let options = chosen.into_iter().fold(ConnectOptions::new(), ConnectOptions::socket);
    let greeted = options.name(CLIENT_NAME).connect().and_then(|it| Ok((it.status_json()?, it)));
    let (status, _client) = match greeted {
        Err(error) if error.kind() == ErrorKind::Unavailable => return Ok(None),
        connected => connected?,
    };
    let Ok(stream) = UnixStream::connect(socket) else { return Ok(None) };
    let greeted = Sender::default().send(stream.as_fd(), Envelope::new(1), |builder| {
        let name = Some(builder.create_string(CLIENT_NAME));
        body!(builder, Hello, HelloArgs { version: VERSION, name, ..Default::default() })
    });
    let is_ours = serde_json::from_str::<Status>(&status)?.exits_when_idle;
    Ok(greeted.is_ok().then(|| (stream.into(), is_ours)))
}

/// A chosen socket may lie in a folder that others can write.
fn open_log(path: &Path) -> anyhow::Result<File> {
    if let Some(folder) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    }
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let log =
        File::options().append(true).create(true).mode(0o600).custom_flags(flags).open(path)?;
    if log.metadata()?.uid() != rustix::process::geteuid().as_raw() {
        bail!("it belongs to another user; choose another socket");
    }
    Ok(log)
}

/// Gives a pipe that breaks when the daemon ends.
fn start(socket: &Path, log: File) -> io::Result<PipeWriter> {
    let (input, pipe) = io::pipe()?;
    let mut command = self_command();
    command.args(["serve", "--idle-exit", IDLE_EXIT, "--socket"]).arg(socket);
    command.env_remove(super::summary::VARIABLE);
    command.stdin(input).stdout(Stdio::null()).stderr(log);
    // SAFETY: `detach` makes only calls that are safe in a child of `fork`.
    unsafe { command.pre_exec(detach) };
    command.spawn()?.wait()?;
    Ok(pipe)
}

/// Leaves the terminal's signals, the caller's pipes, and the command's children, which it may
/// wait for.
pub fn detach() -> io::Result<()> {
    rustix::process::setsid()?;
    // SAFETY: none of these calls touches memory, and this process has one thread.
    unsafe {
        if libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) != 0 {
            // A kernel before 5.11, such as RHEL 8's.
            for descriptor in 3..DESCRIPTORS_TRIED {
                libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
            }
        }
        match libc::fork() {
            -1 => Err(io::Error::last_os_error()),
            0 => Ok(()),
            _ => libc::_exit(0),
        }
    }
}

fn last_error(log: &Path) -> String {
    let log = fs::read(log).unwrap_or_default();
    let log = String::from_utf8_lossy(&log);
    let error = log.rsplit_once("error: ").map(|(_, error)| error.trim_end());
    error.unwrap_or("it gave no reason").to_owned()
}
