//! Each language's no-op round trip, against Rust's, and the calls that Python programs make.
//!
//! A contender is a child process. It connects to `PILLION_SOCKET`, finds the model `noop`, and
//! makes `input`, a float32 [1, 4] in shared memory. For each line of its stdin, which holds a
//! count, it makes that many blocking calls, and then prints one line with each call's nanoseconds,
//! separated by spaces. A call's time includes freeing its result. It exits when stdin ends.
//! With the argument `prepared`, it prepares the call. Those of the cases `python` and `c-api` call a
//! tiny ONNX model instead.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use pillion_suite::{Daemon, configure, fixture};

use crate::compare::{median, percentile};
use crate::figures;

/// Where a process lands in memory moves its speed, so the race is run with several of each.
const HEATS: usize = 5;
const ROUNDS: usize = 20;
const WARM_UP_CALLS: usize = 1000;
const TIMED_CALLS: usize = 3000;

/// A name, how to start it, and the name of its figure if it has one.
type Entry = (&'static str, Command, Option<&'static str>);

fn entries(is_prepared: bool) -> Result<Vec<Entry>> {
    let this = std::env::current_exe()?;
    let built = |name| command(this.with_file_name("../c").join(name), None, is_prepared);
    Ok(vec![
        ("Rust", command(this.with_file_name("noop-rust"), None, is_prepared), None),
        ("C", built("noop-c"), None),
        ("C++", built("noop-cpp"), None),
        ("Python", python(is_prepared), None),
    ])
}

pub fn python(is_prepared: bool) -> Command {
    command(interpreter(), Some("tests/bench/clients/noop.py"), is_prepared)
}

fn interpreter() -> PathBuf {
    pillion_suite::repository().join(".venv/bin/python")
}

fn command(program: PathBuf, argument: Option<&str>, is_prepared: bool) -> Command {
    let mut command = Command::new(program);
    command.args(argument).args(is_prepared.then_some("prepared"));
    command.current_dir(pillion_suite::repository());
    command
}

pub struct Contender {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Contender {
    pub fn start(command: &mut Command, daemon: &Daemon) -> Result<Self> {
        command.env("PILLION_SOCKET", daemon.socket()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let missing = format!("cannot start {:?}; use `make bench`", command.get_program());
        let mut child = command.spawn().context(missing)?;
        let answers = BufReader::new(child.stdout.take().context("no stdout")?);
        Ok(Self { child, answers })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Each timed call's microseconds.
    pub fn time(&mut self, calls: usize) -> Result<Vec<f64>> {
        writeln!(self.child.stdin.as_ref().context("no stdin")?, "{}", WARM_UP_CALLS + calls)?;
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        let times = line.split_whitespace().skip(WARM_UP_CALLS);
        let times = times.map(|ns| Ok(ns.parse::<f64>()? / 1e3)).collect::<Result<Vec<_>>>()?;
        ensure!(times.len() == calls, "expected {calls} times, got {}", times.len());
        Ok(times)
    }
}

impl Drop for Contender {
    fn drop(&mut self) {
        // This closes its stdin first.
        let _ = self.child.wait();
    }
}

pub fn run() -> Result<()> {
    race("A no-op from each client", entries(false)?)?;
    race("The same, prepared", entries(true)?)
}

pub fn python_calls() -> Result<()> {
    let entry = |name, way, figure| {
        let mut command = command(interpreter(), Some("tests/bench/clients/calls.py"), false);
        command.arg(way).arg(fixture("double"));
        (name, command, figure)
    };
    let sessions = vec![
        entry("onnxruntime", "onnxruntime", None),
        entry("pillion", "pillion", Some("python.run")),
    ];
    race("InferenceSession.run of one Add", sessions)?;
    let places = vec![
        entry("no `out`", "none", None),
        entry("`out` in shared memory", "shared", None),
        entry("`out` in private memory", "private", None),
    ];
    race("Model.infer of the same", places)
}

/// An unchanged program on ONNX Runtime's C API, by itself and under `pillion run`.
pub fn c_api() -> Result<()> {
    let program = std::env::current_exe()?.with_file_name("ort-program");
    let mut shared = Command::new(pillion_suite::program());
    shared.args(["run", "--"]).arg(&program);
    let [own, mut shared] = [Command::new(&program), shared].map(|mut command| {
        command.arg(fixture("double")).arg("time");
        command.env("ORT_DYLIB_PATH", pillion_suite::onnxruntime_library());
        command
    });
    // With no library beside `pillion`, both would run in process.
    let daemon = Daemon::configured("");
    Contender::start(&mut shared, &daemon)?.time(1)?;
    ensure!(daemon.status()["models"][0]["requests"].as_u64() > Some(0), "it was not shared");
    drop(daemon);
    let figure = Some("c-api.run");
    race("The C API's Run of one Add", vec![("in process", own, None), ("pillion", shared, figure)])
}

/// Each build's Rust client calls that build's daemon.
pub fn against_baseline() -> Result<()> {
    let Some(folder) = std::env::var_os("PILLION_BASELINE").map(PathBuf::from) else {
        println!("\nAgainst an earlier build: skipped, as `make bench` was given no BASELINE");
        return Ok(());
    };
    let clients = [folder.join("noop-rust"), std::env::current_exe()?.with_file_name("noop-rust")];
    let daemons = [folder.join("pillion"), pillion_suite::program()];
    for (title, way, config) in [
        ("A prepared no-op by ring", Some("prepared"), ""),
        ("With 8 in flight", Some("in-flight"), ""),
        ("A plain no-op by ring", None, ""),
        ("A prepared no-op by socket", Some("prepared"), "fast_lane = false"),
        ("A plain no-op by socket", None, "fast_lane = false"),
    ] {
        let [old, new] = clients.clone().map(|program| command(program, way, false));
        let entries = vec![("the baseline", old, None), ("this build", new, None)];
        race_on(&daemons, config, title, entries)?;
    }
    Ok(())
}

fn race(title: &str, entries: Vec<Entry>) -> Result<()> {
    race_on(&[pillion_suite::program()], "", title, entries)
}

/// The entries take `daemons` in turn. Each has a new one to itself, since a client that has just
/// called still counts as a competitor.
fn race_on(daemons: &[PathBuf], config: &str, title: &str, mut entries: Vec<Entry>) -> Result<()> {
    let start = |program| {
        Daemon::launch(Command::new(program), |it| configure(it.arg("builtin:noop"), config))
    };
    let mut turns = vec![Vec::new(); entries.len()];
    for _ in 0..figures::rounds(HEATS) {
        let daemons: Vec<_> = daemons.iter().cycle().take(entries.len()).map(start).collect();
        let started = entries.iter_mut().zip(&daemons);
        let started = started.map(|((_, command, _), daemon)| Contender::start(command, daemon));
        let mut contenders = started.collect::<Result<Vec<_>>>()?;
        for round in 0..figures::rounds(ROUNDS) {
            for at in (0..entries.len()).map(|turn| (round + turn) % entries.len()) {
                turns[at].push(contenders[at].time(TIMED_CALLS).context(entries[at].0)?);
            }
        }
    }

    println!("\n{title:<50}{:>10}{:>10}{:>10}{:>8}", "p50 µs", "p99 µs", "added", "ratio");
    for ((name, _, figure), own) in entries.iter().zip(&turns) {
        let [p50, p99] = [50, 99].map(|percent| percentile(own.iter().flatten().copied(), percent));
        let medians = || own.iter().zip(&turns[0]).map(|(own, first)| (median(own), median(first)));
        let added = percentile(medians().map(|(own, first)| own - first), 50);
        let ratio = percentile(medians().map(|(own, first)| own / first), 50);
        println!("  {name:<48}{p50:>10.2}{p99:>10.2}{added:>10.2}{ratio:>7.3}x");
        if let Some(figure) = figure {
            figures::record_against(figure, p50, median(&turns[0].concat()), ratio)?;
        }
    }
    Ok(())
}
