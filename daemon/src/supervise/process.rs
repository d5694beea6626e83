//! One serving child, from the supervisor's side.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use pillion_models::Origin;
use pillion_models::child::self_command;
use pillion_protocol::printable;
use pillion_runtime::crash_record::{self, Run};
use rustix::process::{Pid, Signal, WaitOptions};

use super::channel::{self, Inbox};
use super::messages::{Instruction, Report};
use super::supervisor_link::CHILD_VARIABLE;

/// No signal reaches a process that is stuck in a driver. After this long, we go on without it.
const TIME_TO_DIE: Duration = Duration::from_secs(10);
pub const HEARTBEAT: Duration = Duration::from_secs(2);
const MISSED_HEARTBEATS: u32 = 5;

type Outgoing = (Instruction, Vec<Option<Arc<File>>>);

pub struct Process {
    pid: Pid,
    pub started: Instant,
    pub crash_record: Arc<File>,
    pub reports: Inbox<Report>,
    /// Threads do the writing and reading, so that a child that is stuck cannot hold us up.
    instructions: mpsc::Sender<Outgoing>,
    pub has_served: bool,
    /// Heartbeats are counted and not timed, so that a pause of both processes is no fault.
    pub unanswered: u32,
    /// Why it said that it was dying, and the fingerprint of the model at fault.
    pub fatal_error: Option<(String, Option<u64>)>,
    /// When it is killed, and then when it is given up on.
    pub deadline: Option<Instant>,
    was_killed: bool,
    pub status: Option<ExitStatus>,
    memory_kills_before: Option<String>,
}

impl Process {
    /// It gets this process's arguments.
    pub fn start() -> anyhow::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let crash_record = Arc::new(crash_record::create()?);
        let reports = channel::listen(ours.try_clone()?)?;
        let (instructions, unsent) = mpsc::channel::<Outgoing>();
        std::thread::Builder::new().spawn(move || {
            unsent.iter().try_for_each(|(message, files)| channel::send(&ours, &message, &files))
        })?;
        let mut command = self_command();
        command.args(std::env::args_os().skip(1)).env(CHILD_VARIABLE, "1");
        Ok(Self {
            memory_kills_before: memory_kills(),
            pid: Pid::from_child(&command.stdin(OwnedFd::from(theirs)).spawn()?),
            started: Instant::now(),
            crash_record,
            reports,
            instructions,
            has_served: false,
            unanswered: 0,
            fatal_error: None,
            deadline: None,
            was_killed: false,
            status: None,
        })
    }

    pub fn tell(&self, instruction: Instruction, files: Vec<Option<Arc<File>>>) {
        let _ = self.instructions.send((instruction, files));
    }

    pub fn load(&self, models: impl IntoIterator<Item = (String, Origin)>) {
        let mut models = Vec::from_iter(models);
        // A pipeline would only wait for its models.
        models.sort_by_key(|(_, origin)| origin.is_pipeline());
        let files = models.iter().map(|(_, origin)| origin.file.clone()).collect();
        self.tell(Instruction::Load(models), files);
    }

    /// Kills one that has stopped answering.
    pub fn check_heartbeat(&mut self) {
        if !self.has_served || self.deadline.is_some() {
            return;
        } else if self.unanswered < MISSED_HEARTBEATS {
            self.unanswered += 1;
            return self.tell(Instruction::Heartbeat, Vec::new());
        }
        let seconds = (MISSED_HEARTBEATS * HEARTBEAT).as_secs();
        let reason = format!("the serving process did not answer for {seconds} s");
        self.fatal_error.get_or_insert((reason, None));
        self.kill();
    }

    /// For one that has no `status` yet. Gives false the second time.
    pub fn kill(&mut self) -> bool {
        let _ = rustix::process::kill_process(self.pid, Signal::KILL);
        self.deadline = Some(Instant::now() + TIME_TO_DIE);
        !std::mem::replace(&mut self.was_killed, true)
    }

    /// Also reaps the orphans that fall to the first process of a container.
    pub fn reap(&mut self) {
        let ended = std::iter::from_fn(|| rustix::process::wait(WaitOptions::NOHANG).ok()?);
        let own = ended.filter(|&(pid, _)| pid == self.pid).last();
        self.status = own.map(|(_, status)| ExitStatus::from_raw(status.as_raw()));
    }

    /// Why it has ended and, if that was its own fault, the runs that may be to blame.
    pub fn crash(&self) -> (String, Option<Vec<Run>>) {
        let (status, mut runs) =
            (self.status.unwrap_or_default(), crash_record::read(&self.crash_record));
        let cause = if let Some((reason, culprit)) = &self.fatal_error {
            runs.retain(|run| culprit.is_none_or(|culprit| culprit == run.fingerprint));
            printable(reason)
        } else if status.signal() != Some(libc::SIGKILL) {
            format!("the serving process crashed ({status})")
        } else if memory_kills() != self.memory_kills_before {
            "the kernel killed the serving process for its memory".into()
        } else {
            return ("the serving process was killed".into(), None);
        };
        (cause, Some(runs))
    }
}

/// The kernel's count of processes that it has killed for memory.
fn memory_kills() -> Option<String> {
    let counts = std::fs::read_to_string("/proc/vmstat").ok()?;
    counts.lines().find(|line| line.starts_with("oom_kill ")).map(str::to_owned)
}
