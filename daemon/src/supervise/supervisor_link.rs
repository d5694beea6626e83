//! The serving process's end of the channel to its supervisor.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_models::Change;
use pillion_runtime::fatal;
use rustix::process::Signal;

use super::channel::{self, Inbox};
use super::messages::{Instruction, Report};

/// Set for the child, whose standard input is then the channel.
pub const CHILD_VARIABLE: &str = "PILLION_SUPERVISED";

#[derive(Clone)]
pub struct SupervisorLink(Arc<Mutex<UnixStream>>);

impl SupervisorLink {
    /// The child's first step.
    pub fn open() -> io::Result<(Self, Inbox<Instruction>)> {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // It was started as /proc/self/exe.
        rustix::thread::set_name(c"pillion")?;
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let link = Self(Arc::new(Mutex::new(socket.try_clone()?)));
        let own = link.clone();
        fatal::add_hook(move |reason, model| own.report(Report::Dying(reason.to_owned(), model)));
        Ok((link, channel::listen(socket)?))
    }

    pub fn report(&self, report: Report) {
        let files = match &report {
            Report::Model(_, Change::Serving { origin, .. }) => std::slice::from_ref(&origin.file),
            _ => &[],
        };
        // If the supervisor has gone, this process is about to be killed.
        let _ = channel::send(&self.0.lock(), &report, files);
    }
}
