//! Opens and probes a model in a short-lived child process, where a damaged file or a made-up
//! input can crash or hang an engine without harm.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use pillion_protocol::{Result, error, fail};
use serde::{Deserialize, Serialize};

use super::probe::{self, Probe};
use super::samples;
use super::self_command::self_command;
use crate::engine::{Engine, Kind, ModelFile, Source};
use crate::execute::Padding;
use crate::tensor::signature::Signature;

const TIME_TO_OPEN: Duration = Duration::from_secs(30 * 60);
const TIME_TO_PROBE: Duration = Duration::from_secs(5 * 60);

/// Each is allowed, or else has the reason why not.
pub struct Findings {
    pub batching: Result<(), String>,
    /// `None` if none was asked for.
    pub padding: Option<Result<Padding, String>>,
}

/// The child's argument. Its standard input is the model file.
#[derive(Serialize, Deserialize)]
struct Brief {
    kind: Kind,
    padding: Option<Padding>,
}

/// A line of the child's standard output.
#[derive(Serialize, Deserialize)]
enum Report {
    Refused(String),
    Opened,
    Batching(Result<(), String>),
    Padding(Result<Padding, String>),
}

pub fn run(
    file: &ModelFile,
    kind: Kind,
    padding: Option<Padding>,
    progress: &mut dyn FnMut(&str),
) -> Result<Findings> {
    let is_padded = padding.is_some();
    progress(&format!("opening it with {}", kind.name()));
    let mut trial = Trial::start(file, &Brief { kind, padding })
        .map_err(|cause| error!(Unavailable, "cannot start a process to try the model: {cause}"))?;
    match trial.next(TIME_TO_OPEN) {
        Ok(Report::Opened) => {}
        Ok(Report::Refused(reason)) => fail!(ModelError, "{reason}{}", trial.last_words()),
        Ok(_) => fail!(ModelError, "the model's trial went wrong"),
        Err(end) => {
            fail!(ModelError, "{} {end} while opening the model{}", kind.name(), trial.last_words())
        }
    }

    let cannot_tell =
        |end: Option<String>| format!("the probe {}", end.as_deref().unwrap_or("went wrong"));
    progress("checking that a batch changes no answer");
    let batching = match trial.next(TIME_TO_PROBE) {
        Ok(Report::Batching(verdict)) => verdict,
        other => Err(cannot_tell(other.err())),
    };
    let padding = is_padded.then(|| {
        progress("checking that padding changes no answer");
        match trial.next(TIME_TO_PROBE) {
            Ok(Report::Padding(verdict)) => verdict,
            other => Err(cannot_tell(other.err())),
        }
    });
    Ok(Findings { batching, padding })
}

struct Trial {
    child: Child,
    reports: mpsc::Receiver<Report>,
    /// Gives the last line of the child's standard error, once it has ended.
    errors: mpsc::Receiver<String>,
}

impl Trial {
    fn start(file: &ModelFile, brief: &Brief) -> io::Result<Self> {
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
        let child = self_command()
            .args(["trial", &serde_json::to_string(brief)?, "--"])
            .arg(&file.path)
            .stdin(Stdio::from(file.file.try_clone()?))
            .stdout(output_end)
            .stderr(log_end)
            .spawn()?;
        Ok(Self { child, reports, errors })
    }

    /// The next report, or else how the child ended.
    fn next(&mut self, patience: Duration) -> Result<Report, String> {
        self.reports.recv_timeout(patience).map_err(|cause| {
            let _ = self.child.kill();
            match (cause, self.child.wait()) {
                (RecvTimeoutError::Disconnected, Ok(status)) => format!("crashed ({status})"),
                _ => format!("took more than {}", humantime::format_duration(patience)),
            }
        })
    }

    /// MIGraphX says why it failed on standard error only.
    fn last_words(&mut self) -> String {
        let _ = self.child.kill();
        let Ok(line) = self.errors.recv_timeout(Duration::from_secs(5)) else {
            return String::new();
        };
        format!(": {}", line.split_once(": Error: ").map_or(&*line, |(_, text)| text))
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn lines(pipe: impl Read) -> impl Iterator<Item = String> {
    let lines = BufReader::new(pipe).split(b'\n').map_while(|line| line.ok());
    lines.map(|line| String::from_utf8_lossy(&line).into_owned())
}

/// The child's side.
pub fn serve(brief: &str, path: PathBuf) -> anyhow::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    // If memory runs out, the kernel should end this process and not the daemon.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    let Brief { kind, padding } = serde_json::from_str(brief)?;
    let file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let say = |report: Report| writeln!(io::stdout(), "\n{}", serde_json::to_string(&report)?);

    let opened =
        Source::read(&path, Some(file)).and_then(|source| Ok((open(kind, &source)?, source)));
    let ((mut engine, signature), source) = match opened {
        Ok(opened) => opened,
        Err(error) => return Ok(say(Report::Refused(error.message().to_owned()))?),
    };
    say(Report::Opened)?;

    let obstacle =
        probe::obstacle(&signature).or(source.facts().and_then(|facts| facts.mixes_rows.clone()));
    // What rows do to each other is the graph's doing, so the quickest engine can find it out.
    if kind != Kind::Onnxruntime
        && (obstacle.is_none() || padding.is_some())
        && let Ok((quicker, _)) = open(Kind::Onnxruntime, &source)
    {
        engine = quicker;
    }
    let mut probe = Probe::new(&mut *engine, &signature);
    say(Report::Batching(obstacle.map_or_else(|| probe.batching(), Err)))?;
    if let Some(padding) = padding {
        say(Report::Padding(probe.padding(padding)))?;
    }
    Ok(())
}

/// Fails if the engine can take no input of any size that we try.
fn open(kind: Kind, source: &Source) -> Result<(Box<dyn Engine>, Signature)> {
    let opened = kind.open(source)?;
    let signature = opened.signature().clone();
    let mut engine = opened.instance()?;
    let mut outcome = Ok(());
    for layouts in samples::one_row_layouts(&signature) {
        outcome = engine.prepare(&layouts);
        if outcome.is_ok() {
            break;
        }
    }
    outcome.map(|()| (engine, signature))
}
