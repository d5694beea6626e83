//! Prepared calls by ring, against another build of the daemon. The client is this build's for both.

use std::collections::VecDeque;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use pillion_suite::Daemon;

use crate::compare::{Race, Schedule};
use crate::round_trip::Noop;

/// Where a process lands in memory moves its speed, so each side is started several times.
const HEATS: usize = 5;
/// With several in flight, answers come in bursts, so this many are timed together.
const BURST: usize = 64;
const TARGET: f64 = 0.4;

pub fn run() -> Result<()> {
    let Some(baseline) = std::env::var_os("PILLION_BASELINE").filter(|it| !it.is_empty()) else {
        println!("\nAgainst another build: skipped, as `make bench` was given no BASELINE");
        return Ok(());
    };
    let turn = Duration::from_millis(100);
    let schedule = Schedule { rounds: 8, turn, warm_up: turn / 5 };
    let (mut alone, mut several) = (Race::new(), Race::new());
    for _ in 0..HEATS {
        let daemons = [baseline.clone().into(), pillion_suite::program()]
            .map(|program| Daemon::launch(Command::new(program), |it| _ = it.arg("builtin:noop")));
        alone.servers = daemons.iter().map(Daemon::pid).collect();
        several.servers.clone_from(&alone.servers);
        let [old, new] = [Noop::new(&daemons[0])?, Noop::new(&daemons[1])?];
        let [mut on_old, mut on_new] = [old.request().prepare()?, new.request().prepare()?];
        alone.run(
            &schedule,
            [&mut || Ok(on_old.run().map(drop)?), &mut || Ok(on_new.run().map(drop)?)],
        )?;
        several.run(&schedule, [&mut in_flight(&old, 8)?, &mut in_flight(&new, 8)?])?;
    }
    let contenders = [("the baseline", None), ("this build", Some(TARGET))];
    alone.report("A prepared no-op by ring", contenders);
    several.report(&format!("{BURST} of them, with 8 in flight"), contenders);
    Ok(())
}

fn in_flight(noop: &Noop, count: usize) -> Result<impl FnMut() -> Result<()>> {
    let calls = (0..count).map(|_| noop.request().prepare());
    let (mut calls, mut pending) = (calls.collect::<Result<Vec<_>, _>>()?, VecDeque::new());
    Ok(move || {
        for at in 0..BURST {
            pending.push_back(calls[at % count].submit()?);
            if pending.len() == count {
                pending.pop_front().map(pillion::Pending::wait).transpose()?;
            }
        }
        Ok(())
    })
}
