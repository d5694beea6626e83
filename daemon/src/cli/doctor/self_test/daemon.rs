//! The self-test's own daemon, which never outlives this process.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use itertools::Itertools;
use pillion_models::child::self_command;
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use super::step::Plan;
use super::workspace::SOCKET_FILE;

const LOG_LINES: usize = 12;

pub struct Daemon {
    process: Child,
    log: PathBuf,
}

impl Daemon {
    /// It has only the one GPU, or the scheduler would choose where each request runs.
    pub fn start(plan: &Plan, folder: &Path) -> io::Result<Self> {
        let (log, parent) = (folder.join("log"), getpid());
        let output = File::create(&log)?;
        let mut command = self_command();
        // An empty configuration, in place of any pillion.toml in the working folder.
        command.args(["serve", "--config", "/dev/null", "--threads", "1"]);
        command.args(["--engine", &plan.engine.to_string(), "--devices", &plan.pci]);
        command.arg("--socket").arg(folder.join(SOCKET_FILE));
        command.arg("--cache-dir").arg(folder.join("cache"));
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        let end_with_parent = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        };
        // SAFETY: between fork and exec it makes two system calls, and allocates nothing.
        unsafe { command.pre_exec(end_with_parent) };
        Ok(Self { process: command.spawn()?, log })
    }

    /// `None` if it still runs after `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> Option<ExitStatus> {
        let started = Instant::now();
        while started.elapsed() < timeout && matches!(self.process.try_wait(), Ok(None)) {
            std::thread::sleep(Duration::from_millis(10));
        }
        self.process.try_wait().ok()?
    }

    pub fn end_of_log(&self) -> Vec<String> {
        let log = fs::read(&self.log).unwrap_or_default();
        String::from_utf8_lossy(&log).lines().map(str::to_owned).tail(LOG_LINES).collect()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.process.kill();
        // A process that is stuck inside a driver does not die at once.
        self.wait(Duration::from_secs(5));
    }
}
