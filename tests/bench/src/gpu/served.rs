//! pillion's side of a case: a daemon with default settings, and how it ran the calls.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use pillion::{Client, LoadOptions, Model, Replay, Stats};
use pillion_suite::{Daemon, PATIENCE, Rig};
use rustix::process::Signal;

use super::subject::Subject;
use super::{first_gpu, on_stand_ins};

const LONGEST_WAIT_FOR_GRAPHS: Duration = Duration::from_secs(10);
const ON_CPU: &str = "on-the-cpu";
const ON_OTHER_PROGRAM: &str = "other-bucket";
const LOG_LINES: usize = 12;

/// How many calls were replayed, and how many were not for each reason.
#[derive(Default)]
pub struct Replays(BTreeMap<String, u64>);

/// Shows the end of the daemon's log if `body` fails. Its GPU memory is free again afterwards.
pub fn with_daemon<T>(rig: &Rig, body: impl FnOnce(&Daemon) -> Result<T>) -> Result<T> {
    let pci = &first_gpu(rig)?.description().pci;
    let mut daemon = rig.daemon_with_default_slice(|command| _ = command.args(["--devices", pci]));
    let outcome = body(&daemon).map_err(|cause| {
        let log = daemon.log();
        let last = log.lines().skip(log.lines().count().saturating_sub(LOG_LINES));
        anyhow!("{cause:#}\nthe daemon's log ends:\n{}", last.collect::<Vec<_>>().join("\n"))
    })?;
    daemon.signal(Signal::TERM);
    daemon.await_exit();
    Ok(outcome)
}

/// At the peers' precision.
pub fn load(rig: &Rig, client: &Client, subject: &Subject) -> Result<Model> {
    let options = LoadOptions::new().name(subject.name());
    let options = options.set("engine", format!("{:?}", rig.engine()));
    let options = if rig.api == "cuda" { options.set("precision", "'tf32'") } else { options };
    Ok(client.load(subject.model(), &options)?)
}

/// Repeats `call` until the daemon has compiled and captured what it is going to.
pub fn warm_up(daemon: &Daemon, mut call: impl FnMut() -> Result<Replays>) -> Result<()> {
    let longest = if on_stand_ins() { PATIENCE } else { LONGEST_WAIT_FOR_GRAPHS };
    let mut compiled = Instant::now();
    loop {
        let (replays, status) = (call()?, daemon.status());
        let mut models = status["models"].as_array().into_iter().flatten();
        let changing = [Replay::Pending.name(), ON_CPU, ON_OTHER_PROGRAM];
        let is_settled =
            !replays.0.is_empty() && changing.iter().all(|&name| !replays.0.contains_key(name));
        if models.any(|model| model["programs"]["pending"].as_u64() > Some(0)) {
            compiled = Instant::now();
        } else if is_settled || compiled.elapsed() > longest {
            return Ok(());
        }
    }
}

pub fn outcome(stats: &Stats) -> &'static str {
    match (stats.device, stats.fallback) {
        (None, _) => ON_CPU,
        (_, Some(_)) => ON_OTHER_PROGRAM,
        _ => stats.replay.map_or("unreported", Replay::name),
    }
}

impl Replays {
    pub fn add(&mut self, outcome: &str, calls: u64) {
        match self.0.get_mut(outcome) {
            Some(count) => *count += calls,
            None => _ = self.0.insert(outcome.into(), calls),
        }
    }

    /// A figure from the CPU must not pass for a GPU's.
    pub fn on_gpu(self) -> Result<Self> {
        ensure!(!self.0.is_empty(), "no call ran on the GPU");
        ensure!(!self.0.contains_key(ON_CPU), "not all calls ran on the GPU: {self}");
        Ok(self)
    }

    /// Counts the daemon's batches on a GPU while `body` runs.
    pub fn during<T>(daemon: &Daemon, body: impl FnOnce() -> Result<T>) -> Result<(T, Self)> {
        let before = Self::so_far(daemon);
        let (outcome, mut replays) = (body()?, Self::so_far(daemon));
        replays.0.retain(|name, batches| {
            *batches = batches.saturating_sub(before.0.get(name).copied().unwrap_or(0));
            *batches > 0
        });
        Ok((outcome, replays))
    }

    fn so_far(daemon: &Daemon) -> Self {
        let (status, mut replays) = (daemon.status(), Self::default());
        for model in status["models"].as_array().into_iter().flatten() {
            for (outcome, batches) in model["replay"]["batches"].as_object().into_iter().flatten() {
                replays.add(outcome, batches.as_u64().unwrap_or(0));
            }
        }
        replays
    }

    /// From words as [`Replays::words`] gives them, of any number of members.
    pub fn parse(words: &str) -> Result<Self> {
        let mut replays = Self::default();
        for (outcome, calls) in words.split_whitespace().filter_map(|word| word.split_once('=')) {
            replays.add(outcome, calls.parse()?);
        }
        Ok(replays)
    }

    pub fn words(&self) -> String {
        self.0.iter().map(|(outcome, calls)| format!("{outcome}={calls} ")).collect()
    }
}

impl fmt::Display for Replays {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = self.0.values().sum::<u64>() as f64;
        let share = |(outcome, &calls)| format!("{outcome} {:.1}%", 100.0 * calls as f64 / all);
        f.write_str(&self.0.iter().map(share).collect::<Vec<_>>().join(", "))
    }
}
