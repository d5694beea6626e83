//! 32 clients check every answer, while all that can go wrong does. `make soak` runs it for ten
//! minutes.

mod accidents;
mod worker;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use pillion::{Client, LoadOptions};
use pillion_suite::{Daemon, PATIENCE, eventually, fixture, process};
use rustix::process::{Pid, Signal, kill_process};

const CLIENTS: usize = 32;
const MODELS: [&str; 4] = ["double", "sum", "lookup", "running_sum"];
/// What the allocator may keep, in KiB.
const SLACK: u64 = 8 << 10;
/// A soak of more than this has time for the slow accidents, and for a freeze to be noticed.
const LONG: Duration = Duration::from_secs(60);

struct Soak {
    daemon: Daemon,
    random: fastrand::Rng,
    counts: Counts,
}

#[derive(Debug, Default)]
struct Counts {
    /// By those clients that lived to report it.
    right_answers: u64,
    expected_errors: u64,
    clients_killed: u64,
    clients_stopped: u64,
    reloads: u64,
    accidents: usize,
    crashes: u64,
}

/// Of the serving process and of the supervisor.
#[derive(Debug)]
struct Level {
    descriptors: [usize; 2],
    shared_mappings: usize,
    resident_kib: [u64; 2],
}

struct Worker(Child);

#[test]
fn soak() {
    if let Ok(seed) = std::env::var("PILLION_SOAK_WORKER") {
        return worker::run(seed.parse().unwrap());
    }
    let time = time();
    let mut soak = Soak {
        daemon: Daemon::configured(&config(8, false)),
        random: fastrand::Rng::with_seed(1),
        counts: Counts::default(),
    };
    soak.run(Duration::from_secs(2), false);
    let before = soak.level();
    soak.run(time / 2, true);
    // A crash would hide a leak, so the last process serves half of the time.
    soak.run(time / 2, false);
    let after = soak.level();
    println!("{:#?}\nbefore: {before:?}\nafter:  {after:?}", soak.counts);

    assert!(soak.counts.right_answers > 0 && soak.counts.crashes > 0);
    assert_eq!(soak.daemon.status()["restarts"], soak.counts.crashes, "it crashed by itself");
    assert_eq!(
        (after.descriptors, after.shared_mappings),
        (before.descriptors, before.shared_mappings)
    );
    assert!(
        after
            .resident_kib
            .iter()
            .zip(before.resident_kib)
            .all(|(&after, before)| after < before + SLACK)
    );
}

fn time() -> Duration {
    let seconds = std::env::var("PILLION_SOAK_SECONDS");
    Duration::from_secs(seconds.map_or(20, |seconds| seconds.parse().unwrap()))
}

fn is_long() -> bool {
    time() > LONG
}

/// Leaves each model awake, with no budget. Gives the client that loaded them.
fn wake_all(daemon: &Daemon) -> Client {
    // A process that is not listening for the file yet would not say that it has taken it.
    daemon.status();
    assert!(daemon.reconfigure(&config(8, false)));
    // This comes after the configuration's loads.
    let client = daemon.client();
    for name in MODELS {
        let options = LoadOptions::new().name(name).max_batch(17).set("state", state(name));
        client.load(fixture(name), &options).unwrap();
    }
    client
}

fn state(model: &str) -> &'static str {
    if model == "running_sum" { "{ sum = 'next' }" } else { "{}" }
}

/// With `has_budget`, models keep falling asleep and waking.
fn config(max_batch: u32, has_budget: bool) -> String {
    let table = |name| {
        let (path, state) = (fixture(name), state(name));
        format!("[models.{name}]\npath = {path:?}\nmax_batch = {max_batch}\nstate = {state}\n")
    };
    let budget = if has_budget { "model_memory = 0\n" } else { "" };
    let further = if is_long() { accidents::SETTINGS } else { "" };
    format!("{budget}{further}{}", MODELS.map(table).concat())
}

impl Soak {
    fn run(&mut self, time: Duration, with_crashes: bool) {
        let mut workers: Vec<_> = (0..CLIENTS).map(|at| self.start_worker(at)).collect();
        let started = Instant::now();
        while started.elapsed() < time || (with_crashes && self.counts.crashes == 0) {
            std::thread::sleep(Duration::from_millis(self.random.u64(..200)));
            workers.iter_mut().for_each(|worker| {
                assert_eq!(worker.0.try_wait().unwrap(), None, "a client found a fault")
            });
            let at = self.random.usize(..CLIENTS);
            match self.random.u32(..11) {
                0..3 => {
                    workers[at] = self.start_worker(at);
                    self.counts.clients_killed += 1;
                }
                3..5 => {
                    let pid = Pid::from_child(&workers[at].0);
                    kill_process(pid, Signal::STOP).unwrap();
                    std::thread::sleep(Duration::from_millis(self.random.u64(..300)));
                    kill_process(pid, Signal::CONT).unwrap();
                    self.counts.clients_stopped += 1;
                }
                5..9 => self.reload(),
                9 => self.have_accident(),
                _ if with_crashes && is_long() && self.counts.crashes == 0 => {
                    accidents::freeze(&self.daemon);
                    self.counts.crashes += 1;
                }
                _ if with_crashes => {
                    self.daemon.crash(Signal::KILL);
                    self.counts.crashes += 1;
                }
                _ => {}
            }
        }
        workers.iter_mut().for_each(|worker| drop(worker.0.stdin.take()));
        for worker in &mut workers {
            eventually("a client ends", || worker.0.try_wait().unwrap().is_some());
            assert!(worker.0.wait().unwrap().success(), "a client found a fault");
            let mut lines = BufReader::new(worker.0.stdout.take().unwrap()).lines();
            let report = lines
                .find_map(|line| Some(line.ok()?.split_once("counts: ")?.1.to_owned()))
                .unwrap();
            let (right, failed) = report.split_once(' ').unwrap();
            self.counts.right_answers += right.parse::<u64>().unwrap();
            self.counts.expected_errors += failed.parse::<u64>().unwrap();
        }
    }

    fn start_worker(&mut self, at: usize) -> Worker {
        let seed = self.random.u64(..) >> 8 << 8 | at as u64;
        let mut command = Command::new(PathBuf::from(std::env::args_os().next().unwrap()));
        command.arg("--nocapture").env("PILLION_SOAK_WORKER", seed.to_string());
        command
            .env("PILLION_SOCKET", self.daemon.socket())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        Worker(command.spawn().unwrap())
    }

    fn have_accident(&mut self) {
        let further = accidents::FURTHER.iter().filter(|_| is_long());
        let mut all = accidents::ALL.iter().chain(further).cycle();
        all.nth(self.counts.accidents).unwrap()(&self.daemon);
        self.counts.accidents += 1;
    }

    fn reload(&mut self) {
        let (max_batch, started) = (self.random.u32(1..=16), Instant::now());
        if self.random.bool() {
            // A process that is not listening for it yet would not say that it has taken it.
            self.daemon.status();
            assert!(self.daemon.reconfigure(&config(max_batch, self.random.u32(..5) == 0)));
        } else {
            let name = MODELS[self.random.usize(..MODELS.len())];
            let options = LoadOptions::new().max_batch(max_batch).set("state", state(name));
            self.daemon.load(name, options.instances(self.random.u32(1..=2)));
        }
        assert!(started.elapsed() < PATIENCE, "a reload hung");
        self.counts.reloads += 1;
    }

    /// With the same models as at the start, and one client.
    fn level(&mut self) -> Level {
        let client = wake_all(&self.daemon);
        eventually("the others have left", || {
            let status: serde_json::Value = client.status_json().unwrap().parse().unwrap();
            let clients = status["clients"].as_array().unwrap();
            clients.iter().filter(|client| client["name"] != "gateway").count() == 1
        });
        std::thread::sleep(Duration::from_millis(500));
        let pids = [self.daemon.pid(), self.daemon.supervisor_pid()];
        Level {
            descriptors: pids.map(process::descriptors),
            shared_mappings: process::shared_mappings(pids[0]).len(),
            resident_kib: pids.map(process::resident_kib),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
