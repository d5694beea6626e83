//! Each language's no-op round trip, against Rust's.
//!
//! A contender is a child process. It connects to `PILLION_SOCKET`, finds the model `noop`, and
//! makes `input`, a float32 [1, 4] in shared memory. For each line of its stdin, which holds a
//! count, it makes that many blocking calls, and then prints one line with each call's nanoseconds,
//! separated by spaces. A call's time includes freeing its result. It exits when stdin ends.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use pillion::Client;
use pillion_suite::Daemon;

use crate::compare::{median, percentile};

pub const RUST_CLIENT: &str = "--rust-client";
/// Where a process lands in memory moves its speed, so the race is run with several of each.
const HEATS: usize = 5;
const ROUNDS: usize = 30;
const WARM_UP_CALLS: usize = 200;
const TIMED_CALLS: usize = 1000;

/// A name, how to start it, and the most microseconds that it should add to the first.
type Entry = (&'static str, Command, Option<f64>);

fn entries() -> Result<Vec<Entry>> {
    let this = std::env::current_exe()?;
    let built = |name| Command::new(this.with_file_name("../c").join(name));
    let python = Command::new(pillion_suite::repository().join(".venv/bin/python"));
    Ok(vec![
        ("Rust", with_argument(Command::new(&this), RUST_CLIENT), None),
        ("C", built("noop-c"), Some(1.0)),
        ("C++", built("noop-cpp"), Some(1.0)),
        ("Python", with_argument(python, "tests/bench/clients/noop.py"), Some(10.0)),
    ])
}

fn with_argument(mut command: Command, argument: &str) -> Command {
    command.arg(argument).current_dir(pillion_suite::repository());
    command
}

struct Contender {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Contender {
    fn start(command: &mut Command, daemon: &Daemon) -> Result<Self> {
        command.env("PILLION_SOCKET", daemon.socket()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let missing = format!("cannot start {:?}; use `make bench`", command.get_program());
        let mut child = command.spawn().context(missing)?;
        let answers = BufReader::new(child.stdout.take().context("no stdout")?);
        Ok(Self { child, answers })
    }

    /// Each timed call's microseconds.
    fn take_turn(&mut self) -> Result<Vec<f64>> {
        writeln!(
            self.child.stdin.as_ref().context("no stdin")?,
            "{}",
            WARM_UP_CALLS + TIMED_CALLS
        )?;
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        let times = line.split_whitespace().skip(WARM_UP_CALLS);
        let times = times.map(|ns| Ok(ns.parse::<f64>()? / 1e3)).collect::<Result<Vec<_>>>()?;
        ensure!(times.len() == TIMED_CALLS, "expected {TIMED_CALLS} times, got {}", times.len());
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
    let (daemon, mut entries) = (Daemon::start(&["builtin:noop"]), entries()?);
    let mut turns = vec![Vec::new(); entries.len()];
    for _ in 0..HEATS {
        let started = entries.iter_mut().map(|(_, command, _)| Contender::start(command, &daemon));
        let mut contenders = started.collect::<Result<Vec<_>>>()?;
        for round in 0..ROUNDS {
            for at in (0..entries.len()).map(|turn| (round + turn) % entries.len()) {
                turns[at].push(contenders[at].take_turn().context(entries[at].0)?);
            }
        }
    }

    println!("\n{:<50}{:>10}{:>10}{:>10}", "A no-op from each client", "p50 µs", "p99 µs", "added");
    for ((name, _, target), own) in entries.iter().zip(&turns) {
        let [p50, p99] = [50, 99].map(|percent| percentile(own.iter().flatten().copied(), percent));
        let added = own.iter().zip(&turns[0]).map(|(own, rust)| median(own) - median(rust));
        let added = percentile(added, 50);
        let judge = |target| format!("  at most {target} µs: {}", crate::verdict(added <= target));
        let verdict = target.map(judge).unwrap_or_default();
        println!("  {name:<48}{p50:>10.1}{p99:>10.1}{added:>10.2}{verdict}");
    }
    Ok(())
}

pub fn rust_client() -> Result<()> {
    let client = Client::connect()?;
    let (model, input) = (client.model("noop")?, client.empty::<f32>(&[1, 4])?.freeze());
    for calls in io::stdin().lines() {
        let call = |_| {
            let started = Instant::now();
            model.request().input("input", &input).infer()?;
            Ok(started.elapsed())
        };
        let times = (0..calls?.parse::<usize>()?).map(call).collect::<Result<Vec<_>>>()?;
        println!(
            "{}",
            times.iter().map(|time| format!("{} ", time.as_nanos())).collect::<String>()
        );
    }
    Ok(())
}
