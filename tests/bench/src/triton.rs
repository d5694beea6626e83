//! A no-op, against the real Triton server. tests/bench/peers/triton.py drives that.
//!
//! Triton has a backend in C that computes nothing, system shared memory and no metrics. Its clients
//! are tried over HTTP and streaming gRPC, and the better counts.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pillion::Prepared;
use pillion_suite::{Daemon, repository};
use serde_json::Value;

use crate::clients::{Contender, python};
use crate::compare::{cpu_us, time_calls};
use crate::fleet::{Figures, ratio, record, take_turns};
use crate::round_trip::{Noop, noop_daemons};

const ROUNDS: usize = 5;
pub const TURN: Duration = Duration::from_millis(750);
const IN_FLIGHT: usize = 8;

pub struct Triton(Child, BufReader<ChildStdout>);

/// A name, how to take a turn, and the name of its figure.
type Entry<'a> = (&'a str, &'a mut dyn FnMut() -> Result<Figures>, &'a str);

impl Triton {
    /// `models` is one of the cases in tests/bench/peers/models.py.
    pub fn start(models: &str) -> Result<Option<Self>> {
        if !repository().join(".cache/peers/.installed").exists() {
            println!("\nAgainst Triton: skipped, as `make install-peers` has not installed it");
            return Ok(None);
        }
        let mut driver = Command::new(repository().join(".cache/peers/venv/bin/python"));
        driver.args(["tests/bench/peers/triton.py", models]).current_dir(repository());
        let mut child = driver.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(child.stdout.take().context("no stdout")?);
        let mut triton = Self(child, answers);
        triton.line()?;
        Ok(Some(triton))
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.1.read_line(&mut line)? > 0, "Triton's driver failed");
        Ok(line)
    }

    fn take_turn(&mut self, client: &str, protocol: &str, in_flight: usize) -> Result<Figures> {
        let mut commands = self.0.stdin.as_ref().context("no stdin")?;
        writeln!(commands, "{client} {protocol} {in_flight} {}", TURN.as_secs_f64())?;
        let answer: Value = serde_json::from_str(&self.line()?)?;
        let figure = |key| answer[key].as_f64().context(key);
        let (per_second, cpu_us) = (figure("per_second")?, figure("cpu_us")?);
        Ok(Figures { per_second, p50_us: figure("p50_us")?, p99_us: figure("p99_us")?, cpu_us })
    }

    pub fn race(
        &mut self,
        title: &str,
        client: &str,
        in_flight: usize,
        entries: &mut [Entry<'_>],
    ) -> Result<()> {
        let turns = take_turns(2 + entries.len(), ROUNDS, |at| match at {
            0 | 1 => self.take_turn(client, ["http", "grpc"][at], in_flight),
            _ => entries[at - 2].1(),
        })?;
        let merit: fn(&Figures) -> f64 =
            if in_flight == 1 { |turn| turn.p50_us.recip() } else { |turn| turn.per_second };
        let best = usize::from(ratio(&turns[1], &turns[0], merit) > 1.0);
        println!("\n{title:<50}{}{:>8}", Figures::HEADING, "better");
        for (name, turns) in ["Triton, HTTP", "Triton, gRPC"].iter().zip(&turns) {
            println!("  {name:<48}{}", Figures::median(turns));
        }
        for ((name, _, figure_name), own) in entries.iter().zip(&turns[2..]) {
            let (figures, gain) = (Figures::median(own), ratio(own, &turns[best], merit));
            println!("  {name:<48}{figures}{gain:>7.1}x");
            let figure: fn(&Figures) -> f64 =
                if in_flight == 1 { |turn| turn.p50_us } else { |turn| turn.per_second };
            record(figure_name, own, &turns[best], figure)?;
        }
        Ok(())
    }
}

impl Drop for Triton {
    fn drop(&mut self) {
        // This closes its stdin first.
        let _ = self.0.wait();
    }
}

pub fn run() -> Result<()> {
    let Some(mut triton) = Triton::start("noop")? else { return Ok(()) };
    let [socket, ring] = &noop_daemons()?;
    let prepare = |daemon, count| -> Result<Vec<_>> {
        let noop = Noop::new(daemon)?;
        (0..count).map(|_| Ok(noop.request().prepare()?)).collect()
    };
    let (mut on_socket, mut on_ring) = (prepare(socket, 1)?, prepare(ring, 1)?);
    let one_at_a_time = |daemon: &Daemon, call: &mut Prepared| {
        measure(&[daemon.pid(), std::process::id()], || {
            time_calls(&mut || Ok(call.run().map(drop)?), Instant::now() + TURN)
        })
    };
    triton.race(
        "A no-op, against Triton's C++ client",
        "cpp",
        1,
        &mut [
            (
                "pillion by socket, prepared",
                &mut || one_at_a_time(socket, &mut on_socket[0]),
                "triton.socket",
            ),
            (
                "pillion by ring, prepared",
                &mut || one_at_a_time(ring, &mut on_ring[0]),
                "triton.ring",
            ),
        ],
    )?;

    let mut script = Contender::start(&mut python(true), ring)?;
    let mut from_python = || measure(&[ring.pid(), script.pid()], || script.time(100_000));
    triton.race(
        "From Python, against tritonclient",
        "python",
        1,
        &mut [("pillion, prepared", &mut from_python, "triton.python")],
    )?;

    let mut calls = prepare(ring, IN_FLIGHT)?;
    let mut several = || measure(&[ring.pid(), std::process::id()], || keep_in_flight(&mut calls));
    triton.race(
        "With 8 in flight",
        "cpp",
        IN_FLIGHT,
        &mut [("pillion, prepared", &mut several, "triton.several")],
    )
}

/// `pids` are the client and all that serve it.
pub fn measure(pids: &[u32], calls: impl FnOnce() -> Result<Vec<f64>>) -> Result<Figures> {
    let used = || cpu_us(pids.iter().copied());
    let (before, started) = (used(), Instant::now());
    let times = calls()?;
    let elapsed = started.elapsed();
    Ok(Figures::of(&times, elapsed, used() - before))
}

fn keep_in_flight(calls: &mut [Prepared]) -> Result<Vec<f64>> {
    let (started, mut in_flight, mut times) = (Instant::now(), VecDeque::new(), Vec::new());
    let mut now = started;
    for at in (0..calls.len()).cycle() {
        in_flight.push_back((now, calls[at].submit()?));
        if in_flight.len() == calls.len() {
            let (sent, oldest) = in_flight.pop_front().context("none is in flight")?;
            oldest.wait()?;
            now = Instant::now();
            times.push((now - sent).as_secs_f64() * 1e6);
        }
        if now > started + TURN {
            break;
        }
    }
    Ok(times)
}
