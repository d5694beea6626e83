//! One serving child, from the supervisor's side.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Instant;

use pillion_models::child::self_command;
use pillion_models::supervisor_link::{CHILD_VARIABLE, channel};
use pillion_runtime::crash_record;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::messages::{Instruction, Report};

pub struct Process {
    pid: Pid,
    pub started: Instant,
    pub crash_record: Arc<File>,
    pub reports: UnboundedReceiver<(Report, Option<OwnedFd>)>,
    /// Threads do the writing and reading, so that a child that is stuck cannot hold us up.
    instructions: mpsc::Sender<(Instruction, Option<Arc<File>>)>,
}

impl Process {
    /// It gets this process's arguments.
    pub fn start() -> anyhow::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let (crash_record, writer) = (Arc::new(crash_record::create()?), ours.try_clone()?);
        let ((report, reports), (instructions, unsent)) = (unbounded_channel(), mpsc::channel());
        thread::Builder::new().spawn(move || {
            std::iter::from_fn(|| channel::receive(&ours).ok())
                .try_for_each(|next| report.send(next).ok())
        })?;
        thread::Builder::new().spawn(move || {
            unsent.into_iter().try_for_each(
                |(instruction, file): (Instruction, Option<Arc<File>>)| {
                    channel::send(&writer, &instruction, file.as_ref().map(AsFd::as_fd))
                },
            )
        })?;
        let mut command = self_command();
        command
            .args(std::env::args_os().skip(1))
            .env(CHILD_VARIABLE, "1")
            .stdin(OwnedFd::from(theirs));
        let pid = Pid::from_child(&command.spawn()?);
        Ok(Self { pid, started: Instant::now(), crash_record, reports, instructions })
    }

    pub fn tell(&self, instruction: Instruction, file: Option<Arc<File>>) {
        let _ = self.instructions.send((instruction, file));
    }

    /// Not after [`Process::reap`] has given its status.
    pub fn kill(&self) {
        let _ = rustix::process::kill_process(self.pid, Signal::KILL);
    }

    /// Also reaps the orphans that fall to the first process of a container.
    pub fn reap(&self) -> Option<WaitStatus> {
        let ended = std::iter::from_fn(|| rustix::process::wait(WaitOptions::NOHANG).ok()?);
        ended.filter(|&(pid, _)| pid == self.pid).last().map(|(_, status)| status)
    }
}

/// The kernel's count of processes that it has killed for memory.
pub fn memory_kills() -> Option<String> {
    let counts = std::fs::read_to_string("/proc/vmstat").ok()?;
    counts.lines().find(|line| line.starts_with("oom_kill ")).map(str::to_owned)
}
