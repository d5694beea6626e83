//! Pipelines whose steps compute nothing: what a step adds, and a race with Triton's ensembles.
//!
//! In that race each Python step has a process of its own on both sides, whose CPU time counts.

use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pillion::{Client, DType, LoadOptions, Offer, Prepared};
use pillion_suite::{Daemon, eventually, repository};

use crate::clients::{Contender, python};
use crate::compare::{Race, Schedule, time_calls};
use crate::figures;
use crate::triton::{TURN, Triton, measure};

pub const PROVIDERS: &str = "--providers";
const LENGTHS: [usize; 4] = [1, 2, 4, 8];
const MOST_STEPS: usize = LENGTHS[LENGTHS.len() - 1];
const PYTHON_STEPS: usize = 3;
const VALUES: [f32; 4] = [1.0, 2.0, 3.0, 4.0];

/// A process of providers, which is killed when dropped.
struct Providers(Child);

/// A call to a pipeline of the first `length` steps, on a connection of its own.
struct Chain {
    call: Prepared,
    length: usize,
}

pub fn run() -> Result<()> {
    native_steps()?;
    rust_steps()?;
    python_steps()
}

fn native_steps() -> Result<()> {
    let daemon = Daemon::configured("");
    for at in 0..MOST_STEPS {
        daemon.client().load("builtin:identity", &LoadOptions::new().name(step(at)))?;
    }
    race_lengths("A pipeline of built-in models", &daemon, None, "pipeline.built-in")
}

fn rust_steps() -> Result<()> {
    let daemon = Daemon::configured("");
    let mut command = Command::new(std::env::current_exe()?);
    let providers = Providers::start(command.arg(PROVIDERS), &daemon)?;
    race_lengths(
        "A pipeline of Rust providers",
        &daemon,
        Some(providers.0.id()),
        "pipeline.provider",
    )
}

fn race_lengths(title: &str, daemon: &Daemon, providers: Option<u32>, figure: &str) -> Result<()> {
    let load = |&length| Chain::load(daemon, &format!("chain{length}"), length);
    let mut chains = LENGTHS.iter().map(load).collect::<Result<Vec<_>>>()?;
    let schedule = Schedule {
        rounds: 20,
        turn: Duration::from_millis(100),
        warm_up: Duration::from_millis(20),
    };
    let mut race = Race::<{ LENGTHS.len() }>::new();
    race.servers = providers.into_iter().chain([daemon.pid()]).collect();
    let mut calls: Vec<_> = chains.iter_mut().map(|chain| || chain.call()).collect();
    let mut calls = calls.iter_mut();
    race.run(&schedule, LENGTHS.map(|_| calls.next().expect("one for each length") as _))?;
    chains.iter_mut().try_for_each(Chain::check)?;

    let names = LENGTHS.map(|length| format!("of {length}"));
    race.report(title, names.each_ref().map(String::as_str));
    let slope = race.slope(LENGTHS.map(|length| length as f64));
    println!("    {:<46}{slope:>10.1}", "each further step");
    figures::record(figure, slope)
}

fn python_steps() -> Result<()> {
    let Some(mut triton) = Triton::start("ensemble")? else { return Ok(()) };
    let daemon = Daemon::configured("");
    let start = |at| {
        let mut command = Command::new(repository().join(".venv/bin/python"));
        command.arg(repository().join("tests/bench/clients/step.py")).arg(step(at));
        Providers::start(&mut command, &daemon)
    };
    let providers = (0..PYTHON_STEPS).map(start).collect::<Result<Vec<_>>>()?;
    let with_servers = |client| -> Vec<u32> {
        providers.iter().map(|process| process.0.id()).chain([daemon.pid(), client]).collect()
    };
    // Under the name that the Python contender calls.
    let mut chain = Chain::load(&daemon, "noop", PYTHON_STEPS)?;

    let pids = with_servers(std::process::id());
    let mut from_rust =
        || measure(&pids, || time_calls(&mut || chain.call(), Instant::now() + TURN));
    triton.race(
        "Three Python steps, against Triton's C++ client",
        "cpp",
        1,
        &mut [("pillion, prepared", &mut from_rust, "pipeline.triton")],
    )?;

    let mut script = Contender::start(&mut python(true), &daemon)?;
    let pids = with_servers(script.pid());
    let mut from_python = || measure(&pids, || script.time(10_000));
    triton.race(
        "From Python, against tritonclient",
        "python",
        1,
        &mut [("pillion, prepared", &mut from_python, "pipeline.tritonclient")],
    )?;
    chain.check()
}

fn step(at: usize) -> String {
    format!("step{at}")
}

impl Chain {
    fn load(daemon: &Daemon, name: &str, length: usize) -> Result<Self> {
        let client = daemon.client();
        let (mut steps, mut tensor) = (String::new(), "input".to_owned());
        for step in (0..length).map(step) {
            eventually("the step is served", || client.model(&step).is_ok());
            steps += &format!("steps.{step}.inputs.input = '{tensor}'\n");
            tensor = format!("{step}.output");
        }
        let definition = format!("inputs = ['input']\noutputs.output = '{tensor}'\n{steps}");
        let model = client.load_pipeline(name, &definition)?;
        let input = client.tensor(&[1, 4], &VALUES)?.freeze();
        let call = model.request().input("input", &input).prepare()?;
        let mut chain = Self { call, length };
        chain.check()?;
        Ok(chain)
    }

    fn call(&mut self) -> Result<()> {
        Ok(self.call.run().map(drop)?)
    }

    /// The input must come back, having been through each step once.
    fn check(&mut self) -> Result<()> {
        let response = self.call.run()?;
        let output = response.get::<f32>("output")?;
        ensure!(output[..] == VALUES, "{VALUES:?} came back as {:?}", &output[..]);
        let runs: Vec<_> = response.steps().iter().map(|step| step.runs).collect();
        ensure!(runs == vec![1; self.length], "{} steps ran {runs:?} times", self.length);
        Ok(())
    }
}

impl Providers {
    fn start(command: &mut Command, daemon: &Daemon) -> Result<Self> {
        Ok(Self(command.env("PILLION_SOCKET", daemon.socket()).spawn()?))
    }
}

impl Drop for Providers {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Offers every step, each on a thread of its own.
pub fn provide() -> Result<()> {
    let client = Client::connect()?;
    let offer = Offer::new().input("input", DType::Float32, &[1, 4]);
    let offer = offer.output("output", DType::Float32, &[1, 4]);
    let serve = |at| {
        let provider = client.provide(&step(at), &offer)?;
        Ok(std::thread::spawn(move || {
            provider.serve(|batch| {
                batch.output::<f32>("output", &[1, 4])?.copy_from_slice(batch.input("input")?);
                Ok(())
            })
        }))
    };
    let threads = (0..MOST_STEPS).map(serve).collect::<Result<Vec<_>>>()?;
    threads.into_iter().try_for_each(|thread| Ok(thread.join().expect("serving does not panic")?))
}
