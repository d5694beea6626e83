//! Short-lived copies of this program, for work in which an engine may crash or hang.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

const POLL: Duration = Duration::from_millis(50);
/// About a tenth of a core that another thread wants.
const NICE: i32 = 10;
const TIME_TO_LOG: Duration = Duration::from_secs(5);
const TIME_TO_END: Duration = Duration::from_secs(10);

/// It reports in lines of JSON, and is killed when dropped.
pub struct Child<Report> {
    process: std::process::Child,
    reports: mpsc::Receiver<Report>,
    /// Gives the last line of its standard error, once it has ended.
    errors: mpsc::Receiver<String>,
}

impl<Report: DeserializeOwned + Send + 'static> Child<Report> {
    /// Runs `pillion VERB TASK -- PATH`, which reads `input`.
    pub fn start(verb: &str, task: &impl Serialize, path: &Path, input: File) -> io::Result<Self> {
        Self::start_with(verb, task, path, input, &[])
    }

    /// With further `variables` in its environment.
    pub fn start_with(
        verb: &str,
        task: &impl Serialize,
        path: &Path,
        input: File,
        variables: &[(&str, String)],
    ) -> io::Result<Self> {
        let (output, output_end) = io::pipe()?;
        let (log, log_end) = io::pipe()?;
        let (report, reports) = mpsc::channel();
        let (last_line, errors) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            // Libraries print here too.
            let mut parsed = lines(output).filter_map(|line| serde_json::from_str(&line).ok());
            parsed.try_for_each(|line| report.send(line))
        })?;
        thread::Builder::new().spawn(move || {
            let last = lines(log).filter(|line| !line.trim().is_empty()).last();
            last.map(|line| last_line.send(line))
        })?;
        let mut command = self_command();
        command.args([verb, &serde_json::to_string(task)?, "--"]).arg(path);
        command.envs(variables.iter().cloned());
        let process = command.stdin(input).stdout(output_end).stderr(log_end).spawn()?;
        Ok(Self { process, reports, errors })
    }

    /// The next report, or else how the child ended.
    pub fn next(&mut self, patience: Duration) -> Result<Report, String> {
        self.next_while(patience, &|| true)
    }

    pub fn next_while(
        &mut self,
        patience: Duration,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Report, String> {
        let started = Instant::now();
        let cause = loop {
            match self.reports.recv_timeout(POLL) {
                Ok(report) => return Ok(report),
                Err(RecvTimeoutError::Timeout) if started.elapsed() < patience && is_wanted() => {}
                Err(cause) => break cause,
            }
        };
        Err(match (cause, self.end()) {
            (RecvTimeoutError::Disconnected, Some(status)) => format!("crashed ({status})"),
            _ => format!("took more than {}", humantime::format_duration(patience)),
        })
    }

    /// The end of its standard error, to add to a message. MIGraphX says why it failed only there.
    pub fn last_error(&mut self) -> String {
        let _ = self.process.kill();
        let Ok(line) = self.errors.recv_timeout(TIME_TO_LOG) else { return String::new() };
        format!(": {}", line.split_once("Error: ").map_or(&*line, |(_, text)| text))
    }
}

impl<Report> Child<Report> {
    /// `None` if it is stuck in a driver, where no signal reaches it.
    fn end(&mut self) -> Option<ExitStatus> {
        let _ = self.process.kill();
        let killed = Instant::now();
        while killed.elapsed() < TIME_TO_END && matches!(self.process.try_wait(), Ok(None)) {
            thread::sleep(Duration::from_millis(1));
        }
        self.process.try_wait().ok()?
    }
}

impl<Report> Drop for Child<Report> {
    fn drop(&mut self) {
        self.end();
    }
}

fn lines(pipe: impl Read) -> impl Iterator<Item = String> {
    let lines = BufReader::new(pipe).split(b'\n').map_while(|line| line.ok());
    lines.map(|line| String::from_utf8_lossy(&line).into_owned())
}

/// The child's first step. Gives its input.
pub fn begin() -> io::Result<File> {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    // If memory runs out, the kernel should end this process and not the daemon.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    crate::gpus::select_all();
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// Has the kernel give this process's threads, and those that they start, what others leave.
pub fn lower_priority() {
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    for id in threads.filter_map(|thread| thread.file_name().to_str()?.parse().ok()) {
        let _ = rustix::process::setpriority_process(rustix::process::Pid::from_raw(id), NICE);
    }
}

pub fn report(report: &impl Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "\n{}", serde_json::to_string(report)?)
}

/// A command that starts this very program again, even if its file has been replaced since.
///
/// Under `ld.so --library-path DIR pillion`, the executable is the loader. It hides its own
/// arguments from the program but not from /proc, so they are passed on from there.
pub fn self_command() -> Command {
    let line = std::fs::read("/proc/self/cmdline").unwrap_or_default();
    let words: Vec<_> = line.split_inclusive(|&byte| byte == 0).collect();
    let hidden = words.len().saturating_sub(std::env::args_os().len());
    let mut prefix =
        words.iter().take(hidden + 1).map(|word| OsStr::from_bytes(&word[..word.len() - 1]));
    let mut command = Command::new("/proc/self/exe");
    command.arg0(prefix.next().unwrap_or_default()).args(prefix);
    command
}
