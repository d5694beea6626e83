//! Whether a request costs more beside idle clients and regions.

use std::time::Duration;

use pillion::{Input, Model};
use pillion_suite::{Daemon, NamedMemory};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::compare::{Race, Schedule};

pub fn run() -> anyhow::Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(1024), ..limit })?;
    let daemons = [0, 100, 1000].map(|count| (Daemon::start(&["builtin:noop"]), count));
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;

    let (memory, mut idle, mut regions, mut callers) =
        (NamedMemory::new(4096), Vec::new(), Vec::new(), Vec::new());
    for (daemon, count) in &daemons {
        let (client, model) = daemon.open("noop");
        for _ in 0..*count {
            // Each has an arena, and has called often enough for the engine's thread to watch it.
            let (other, others_model) = daemon.open("noop");
            let input = other.tensor(&[1], &[0_u8])?.freeze();
            (0..10).try_for_each(|_| call(&others_model, (&input).into()))?;
            idle.push((other, input));
            regions.push(client.register_named(&memory.name(), 0, 4096)?);
        }
        callers.push((model, client.tensor(&[1, 4], &[1_f32; 4])?.freeze()));
    }
    let mut calls = [0, 1, 2].map(|at| {
        let (model, input) = &callers[at];
        move || call(model, input.into())
    });
    let schedule = Schedule {
        rounds: 40,
        turn: Duration::from_millis(100),
        warm_up: Duration::from_millis(10),
    };
    let mut race = Race::new();
    race.run(&schedule, calls.each_mut().map(|call| call as _))?;
    let contenders = ["none", "100 of each", "1,000 of each"];
    race.report("A no-op, beside idle clients and regions", contenders);
    Ok(())
}

fn call(model: &Model, input: Input<'_>) -> anyhow::Result<()> {
    Ok(model.request().input("input", input).infer().map(drop)?)
}
