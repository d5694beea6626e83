//! Processes that all call at once, each with one call in flight.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use pillion::Client;
use pillion_suite::{Daemon, process};

use crate::compare::{cpu_us, percentile, time_calls};
use crate::neighbours::Call;
use crate::round_trip::Noop;
use crate::{figures, in_process};

pub const MEMBER: &str = "--member";

pub struct Fleet {
    members: Vec<(Child, BufReader<ChildStdout>)>,
    /// Those of its daemon.
    servers: Vec<u32>,
}

/// How a contender did in one turn.
#[derive(Clone, Copy)]
pub struct Figures {
    pub per_second: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    /// For each request, of clients and server.
    pub cpu_us: f64,
}

impl Figures {
    pub const HEADING: &str = "  a second    p50 µs    p99 µs    CPU µs";

    pub fn of(times: &[f64], elapsed: Duration, cpu_us: f64) -> Self {
        let [p50_us, p99_us] = [50, 99].map(|percent| percentile(times.iter().copied(), percent));
        let count = times.len() as f64;
        Self { per_second: count / elapsed.as_secs_f64(), p50_us, p99_us, cpu_us: cpu_us / count }
    }

    /// Of each figure on its own.
    pub fn median(turns: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> f64| percentile(turns.iter().map(figure), 50);
        Self {
            per_second: of(|turn| turn.per_second),
            p50_us: of(|turn| turn.p50_us),
            p99_us: of(|turn| turn.p99_us),
            cpu_us: of(|turn| turn.cpu_us),
        }
    }
}

impl std::fmt::Display for Figures {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { per_second, p50_us, p99_us, cpu_us } = self;
        write!(f, "{per_second:>10.0}{p50_us:>10.1}{p99_us:>10.1}{cpu_us:>10.1}")
    }
}

/// The median, over the rounds, of the ratio in that round.
pub fn ratio(over: &[Figures], under: &[Figures], figure: fn(&Figures) -> f64) -> f64 {
    percentile(over.iter().zip(under).map(|(over, under)| figure(over) / figure(under)), 50)
}

/// One figure of a contender's turns, against that of a peer's.
pub fn record(
    name: &str,
    own: &[Figures],
    peer: &[Figures],
    figure: fn(&Figures) -> f64,
) -> Result<()> {
    let median = |turns| figure(&Figures::median(turns));
    figures::record_against(name, median(own), median(peer), ratio(own, peer, figure))
}

/// For each contender, its figures in each round. `take_turn` is told whose turn it is.
pub fn take_turns(
    contenders: usize,
    rounds: usize,
    mut take_turn: impl FnMut(usize) -> Result<Figures>,
) -> Result<Vec<Vec<Figures>>> {
    let mut turns = vec![Vec::new(); contenders];
    for round in 0..figures::rounds(rounds) {
        for at in (0..contenders).map(|turn| (round + turn) % contenders) {
            turns[at].push(take_turn(at)?);
        }
    }
    Ok(turns)
}

impl Fleet {
    /// `role` is `noop`, `minilm`, or `session` with its threads and whether they spin.
    pub fn start(count: usize, role: &[&str], daemon: Option<&Daemon>) -> Result<Self> {
        let program = std::env::current_exe()?;
        let member = |_| {
            let mut command = Command::new(&program);
            command.arg(MEMBER).args(role);
            command
        };
        let mut fleet = Self::spawn((0..count).map(member), daemon)?;
        fleet.run(Duration::from_millis(500), None)?;
        Ok(fleet)
    }

    /// Each member answers every line with one: `SECONDS RATE` once it has called for that long,
    /// and `times` with those calls' microseconds.
    pub fn spawn(
        commands: impl IntoIterator<Item = Command>,
        daemon: Option<&Daemon>,
    ) -> Result<Self> {
        let member = |mut command: Command| {
            command.envs(daemon.map(|daemon| ("PILLION_SOCKET", daemon.socket())));
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
            let answers = BufReader::new(child.stdout.take().context("no stdout")?);
            Ok((child, answers))
        };
        let servers = daemon.iter().flat_map(|daemon| [daemon.pid(), daemon.supervisor_pid()]);
        let members = commands.into_iter().map(member).collect::<Result<_>>()?;
        Ok(Self { members, servers: servers.collect() })
    }

    /// Calls are due at `rate` a second in all, or else each follows the last at once.
    pub fn run(&mut self, time: Duration, rate: Option<f64>) -> Result<Figures> {
        let (before, started) = (cpu_us(self.pids()), Instant::now());
        let rate = rate.map_or(0.0, |rate| rate / self.members.len() as f64);
        self.ask(&format!("{} {rate}", time.as_secs_f64()))?;
        let (elapsed, used) = (started.elapsed(), cpu_us(self.pids()) - before);
        let times =
            self.ask("times")?.split_whitespace().map(str::parse).collect::<Result<Vec<_>, _>>()?;
        Ok(Figures::of(&times, elapsed, used))
    }

    /// Proportional set size, so that what they share counts once.
    pub fn mebibytes(&self) -> f64 {
        self.pids().map(process::proportional_kib).sum::<u64>() as f64 / 1024.0
    }

    fn pids(&self) -> impl Iterator<Item = u32> {
        self.members.iter().map(|(child, _)| child.id()).chain(self.servers.iter().copied())
    }

    /// Gives a line from each.
    pub fn ask(&mut self, line: &str) -> Result<String> {
        let line = format!("{line}\n");
        for (child, _) in &self.members {
            child.stdin.as_ref().context("no stdin")?.write_all(line.as_bytes())?;
        }
        let mut lines = String::new();
        for (_, answers) in &mut self.members {
            anyhow::ensure!(answers.read_line(&mut lines)? > 0, "a member of the fleet failed");
        }
        Ok(lines)
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.members.iter_mut().for_each(|(child, _)| drop(child.stdin.take()));
        self.members.iter_mut().for_each(|(child, _)| _ = child.wait());
    }
}

/// A member's side.
pub fn serve(role: &[String]) -> Result<()> {
    let mut call: Box<dyn FnMut() -> Result<()>> = match role {
        [model] if model == "noop" => {
            let noop = Noop::of(&Client::connect()?)?;
            Box::new(move || noop.call())
        }
        [model] => {
            let mut call = Call::new(&Client::connect()?, model)?.request().prepare()?;
            Box::new(move || Ok(call.run().map(drop)?))
        }
        [_, threads, spins] => {
            Box::new(in_process::minilm_session(threads.parse()?, spins.parse()?)?)
        }
        _ => bail!("expected a role"),
    };
    let mut times = Vec::new();
    for line in io::stdin().lines() {
        let Some((seconds, rate)) =
            line?.split_once(' ').map(|(a, b)| (a.parse(), b.parse::<f64>()))
        else {
            println!("{}", times.drain(..).map(|time| format!("{time:.2} ")).collect::<String>());
            continue;
        };
        let (until, rate) = (Instant::now() + Duration::from_secs_f64(seconds?), rate?);
        times = if rate > 0.0 {
            at_random(&mut call, rate, until)?
        } else {
            time_calls(&mut call, until)?
        };
        println!();
    }
    Ok(())
}

/// A call's time counts from when it was due, so one that is held up is not flattered.
fn at_random(call: &mut dyn FnMut() -> Result<()>, rate: f64, until: Instant) -> Result<Vec<f64>> {
    let (mut due, mut times) = (Instant::now(), Vec::new());
    loop {
        due += Duration::from_secs_f64(-(1.0 - fastrand::f64()).ln() / rate);
        std::thread::sleep(due.min(until).duration_since(Instant::now()));
        if Instant::now() >= until {
            return Ok(times);
        }
        call()?;
        times.push(due.elapsed().as_secs_f64() * 1e6);
    }
}
