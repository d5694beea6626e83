//! How the serving process reaches its supervisor: by messages on a socket.

pub mod channel;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;

use parking_lot::Mutex;
use pillion_runtime::fatal;
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Set for the child, whose standard input is then the channel.
pub const CHILD_VARIABLE: &str = "PILLION_SUPERVISED";

static SENDER: OnceLock<Mutex<UnixStream>> = OnceLock::new();

/// Of the serving process's life.
#[derive(Serialize, Deserialize)]
pub enum Stage {
    /// It accepts clients.
    Started,
    /// The models that it started with have loaded, or failed to.
    Ready,
    /// It has been idle for `--idle-exit`.
    Stopping,
    /// With the fingerprint of the model at fault, if that is known.
    Dying(String, Option<u64>),
}

pub struct SupervisorLink(UnixStream);

pub fn is_child() -> bool {
    std::env::var_os(CHILD_VARIABLE).is_some()
}

impl SupervisorLink {
    /// The child's first step.
    pub fn open() -> io::Result<Self> {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // It was started as /proc/self/exe.
        rustix::thread::set_name(c"pillion")?;
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let supervisor_link = socket.try_clone()?;
        SENDER.get_or_init(|| Mutex::new(supervisor_link));
        fatal::add_hook(|reason, model| report(&Stage::Dying(reason.to_owned(), model), None));
        Ok(Self(socket))
    }

    pub fn next<T: DeserializeOwned>(&self) -> io::Result<(T, Option<OwnedFd>)> {
        channel::receive(&self.0)
    }
}

/// Does nothing where there is no supervisor.
pub fn report(report: &impl Serialize, descriptor: Option<BorrowedFd<'_>>) {
    SENDER.get().map(|socket| channel::send(&socket.lock(), report, descriptor));
}
