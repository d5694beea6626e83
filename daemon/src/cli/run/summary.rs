//! Says, when the command ends, what was shared, what was not and why.
//!
//! The command takes over `run`'s process, so a detached one collects this. Each session sends it
//! a line of JSON, on a connection of its own.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::Duration;
use std::{env, process};

use itertools::Itertools;
use pillion_models::child::self_command;
use pillion_protocol::{printable, socket_path};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, geteuid, getpid, pidfd_open};
use serde::Deserialize;

use super::{daemon, preload, static_link};

/// The name of an abstract socket. It ends with the command's process id, by which the preloaded
/// library knows to wait for the summary when that process exits.
pub const VARIABLE: &str = "PILLION_RUN_SUMMARY";
const RECORD_BYTES: u64 = 16 << 10;
const TIME_TO_SEND: Duration = Duration::from_secs(1);
const MOST_KEPT: usize = 1024;
const MOST_SHOWN: usize = 8;

#[derive(Deserialize)]
#[serde(untagged)]
enum Record {
    /// With a reason if it has a copy in process.
    Session {
        model: String,
        reason: Option<String>,
    },
    End(End),
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum End {
    Exit,
    /// The command could not be started.
    Cancel,
}

#[derive(Default)]
struct Summary {
    shared: BTreeSet<String>,
    not_shared: BTreeSet<(String, String)>,
}

/// Gives the value for [`VARIABLE`], unless this is under another `pillion run`, which collects it.
pub fn start(program: &OsStr) -> io::Result<Option<String>> {
    if env::var(VARIABLE).is_ok_and(|outer| connect(&outer).is_ok()) {
        return Ok(None);
    }
    let name = format!("pillion-run-{:016x}-{}", fastrand::u64(..), process::id());
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    let mut command = self_command();
    command.args(["summary", "--"]).arg(program);
    command.stdin(std::os::fd::OwnedFd::from(listener));
    command.stdout(pidfd_open(getpid(), PidfdFlags::empty())?);
    // SAFETY: `detach` makes only calls that are safe in a child of `fork`.
    unsafe { command.pre_exec(daemon::detach) };
    command.spawn()?.wait()?;
    Ok(Some(name))
}

pub fn cancel(name: &str) {
    let _ = connect(name).and_then(|mut stream| stream.write_all(b"\"cancel\"\n"));
}

fn connect(name: &str) -> io::Result<UnixStream> {
    UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)
}

/// The detached process. Its standard input is the socket, and its output the command's pidfd.
pub fn collect(program: &Path) -> anyhow::Result<()> {
    let (listener, command) = (io::stdin().as_fd().try_clone_to_owned()?, io::stdout());
    let (listener, mut summary) = (UnixListener::from(listener), Summary::default());
    if static_link::has_onnxruntime(program) {
        let reason = "it has ONNX Runtime linked statically, so its sessions stay in process";
        summary.not_shared.insert((program.display().to_string(), reason.into()));
    }
    // The exiting process waits until this is closed.
    let _exiting = loop {
        let mut events = [listener.as_fd(), command.as_fd()]
            .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut events, None))?;
        if events[0].revents().is_empty() {
            break None;
        }
        let (stream, _) = listener.accept()?;
        match read(&stream) {
            Some(Record::Session { model, reason }) => summary.add(model, reason),
            Some(Record::End(End::Exit)) => break Some(stream),
            Some(Record::End(End::Cancel)) => return Ok(()),
            None => {}
        }
    };
    let lines = summary.lines().into_iter().map(|line| format!("pillion: {}\n", printable(&line)));
    Ok(io::stderr().write_all(lines.collect::<String>().as_bytes())?)
}

/// Anyone can reach an abstract socket, so only this user's records count.
fn read(stream: &UnixStream) -> Option<Record> {
    socket_path::peer(stream.as_fd()).ok().filter(|peer| peer.uid == geteuid().as_raw())?;
    stream.set_read_timeout(Some(TIME_TO_SEND)).ok()?;
    let mut line = String::new();
    BufReader::new(stream.take(RECORD_BYTES)).read_line(&mut line).ok()?;
    serde_json::from_str(&line).ok()
}

impl Summary {
    fn add(&mut self, model: String, reason: Option<String>) {
        match reason {
            None if self.shared.len() < MOST_KEPT => _ = self.shared.insert(model),
            Some(why) if self.not_shared.len() < MOST_KEPT => {
                _ = self.not_shared.insert((model, why))
            }
            _ => {}
        }
    }

    fn lines(&self) -> Vec<String> {
        let shared = list("shared", self.shared.iter().cloned(), ", ");
        let own = self.not_shared.iter().map(|(model, reason)| format!("{model} ({reason})"));
        let lines: Vec<_> = shared.into_iter().chain(list("not shared", own, "; ")).collect();
        if !lines.is_empty() {
            return lines;
        }
        let hint = match preload::find() {
            Some(library) => format!(
                "ONNX Runtime cannot be shared where it is linked statically, and a program that \
                 opens it by its path must be given {}",
                library.display()
            ),
            None => format!("Without {}, only Python's can be shared", preload::LIBRARY),
        };
        vec![format!("nothing was shared, as no session came through pillion. {hint}")]
    }
}

fn list(title: &str, all: impl ExactSizeIterator<Item = String>, between: &str) -> Option<String> {
    let count = all.len();
    let rest = (count > MOST_SHOWN).then(|| format!("and {} more", count - MOST_SHOWN));
    (count > 0).then(|| format!("{title}: {}", all.take(MOST_SHOWN).chain(rest).join(between)))
}
