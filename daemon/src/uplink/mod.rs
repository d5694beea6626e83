//! How the serving process reaches its supervisor: by messages, and after a crash by its black box.

pub mod black_box;
pub mod channel;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;

use parking_lot::Mutex;
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::black_box::{Recorder, Sender};

/// Set for the child, whose standard input is then the channel.
pub const CHILD_VARIABLE: &str = "PILLION_SUPERVISED";
/// The exit status after a GPU fault or a hung engine.
const FAULTED: i32 = 70;

type LastWords = Box<dyn Fn(&str) + Send + Sync>;

static UPLINK: OnceLock<Mutex<UnixStream>> = OnceLock::new();
static LAST_WORDS: OnceLock<LastWords> = OnceLock::new();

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

pub struct Downlink(UnixStream);

pub fn is_child() -> bool {
    std::env::var_os(CHILD_VARIABLE).is_some()
}

impl Downlink {
    /// The child's first step.
    pub fn open() -> io::Result<Self> {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // It was started as /proc/self/exe.
        rustix::thread::set_name(c"pillion")?;
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let uplink = socket.try_clone()?;
        UPLINK.get_or_init(|| Mutex::new(uplink));
        Ok(Self(socket))
    }

    pub fn next<T: DeserializeOwned>(&self) -> io::Result<(T, Option<OwnedFd>)> {
        channel::receive(&self.0)
    }
}

/// Does nothing where there is no supervisor.
pub fn report(report: &impl Serialize, descriptor: Option<BorrowedFd<'_>>) {
    UPLINK.get().map(|socket| channel::send(&socket.lock(), report, descriptor));
}

/// `last_words` may block: the supervisor ends the process soon in any case.
pub fn before_dying(last_words: impl Fn(&str) + Send + Sync + 'static) {
    LAST_WORDS.get_or_init(|| Box::new(last_words));
}

/// For a state that only a new process gets out of.
pub fn die(reason: &str, fingerprint: Option<u64>) -> ! {
    report(&Stage::Dying(reason.to_owned(), fingerprint), None);
    LAST_WORDS.get().into_iter().for_each(|last_words| last_words(reason));
    // SAFETY: the call has no preconditions.
    unsafe { libc::_exit(FAULTED) }
}
