//! One row on the GPU: a prepared call, against a bound session that replays its own graph.

use std::cell::RefCell;

use anyhow::{Context, Result};
use pillion_suite::{Daemon, OnDevice, Rig};
use tempfile::TempDir;

use super::peer::{Peer, Plan};
use super::served::{self, Replays};
use super::subject::{Samples, Subject};
use super::{first_gpu, gives_no_figures, on_stand_ins, turn_of, verdict};
use crate::compare::{Call, Race, Schedule};

const MOST_RATIO: f64 = 1.05;
const MOST_ADDED_MICROS: f64 = 10.0;

pub fn run(rig: &Rig, subject: &Subject) -> Result<()> {
    served::with_daemon(rig, |daemon| race(rig, daemon, subject))
}

fn race(rig: &Rig, daemon: &Daemon, subject: &Subject) -> Result<()> {
    let (client, gpu) = (daemon.client(), first_gpu(rig)?);
    let model = served::load(rig, &client, subject)?;
    let on_gpu = |samples: &Samples| {
        OnDevice::empty(&client, gpu, samples.dtype, &samples.shape(1))
            .holding([samples.rows(0, 1)])
    };
    let tensors: Vec<_> = subject.tensors.iter().map(on_gpu).collect();
    let (output, inputs) = tensors.split_last().context("the model has no tensors")?;

    let named = subject.inputs().iter().zip(inputs);
    let request = named.clone().fold(model.request(), |request, (samples, tensor)| {
        request.input(&samples.name, &tensor.view)
    });
    let mut prepared = request.output_into(&subject.output().name, &output.view).prepare()?;
    let (replays, mut copied) = (RefCell::new(Replays::default()), 0);
    let mut through_daemon = || {
        let stats = *prepared.run()?.stats();
        replays.borrow_mut().add(served::outcome(&stats), 1);
        copied = stats.bytes_copied;
        Ok(())
    };
    served::warm_up(daemon, || (0..5).try_for_each(|_| through_daemon()).map(|()| replays.take()))?;

    let programs = TempDir::new()?;
    let plan = Plan { subject, rows: 1, programs: programs.path() };
    plan.compile(rig)?;
    let spans: Vec<_> = tensors.iter().map(|tensor| tensor.span.clone()).collect();
    let mut peer = Peer::open(rig, plan, &spans, true)?;
    let name = format!(
        "in process, bound, {}",
        if peer.is_replayed { "replayed" } else { "NOT replayed" }
    );
    let mut in_process = || peer.run().and_then(|()| peer.finish());

    // Each check has new inputs, so that neither a stale answer nor the other side's can pass.
    let mut row = 0;
    let mut check = |who: &'static str, call: Call<'_>| {
        row += 1;
        for (samples, tensor) in named.clone() {
            tensor.start_writing([samples.rows(row, 1)]).wait()?;
        }
        call()?;
        subject.check(row, 1, &output.read()).context(who)
    };
    let rounds = if on_stand_ins() { 1 } else { 10 };
    let schedule = Schedule { rounds, turn: turn_of(80), warm_up: turn_of(20) };
    let mut race = Race::new();
    race.servers.push(daemon.pid());
    for _ in 0..3 {
        race.run(&schedule, [&mut in_process, &mut through_daemon])?;
        check("the peer's answer", &mut in_process)?;
        check("pillion's answer", &mut through_daemon)?;
    }

    println!("  the peer: {name}");
    println!("  pillion's calls: {}; the last copied {copied} bytes", replays.take().on_gpu()?);
    if !gives_no_figures() {
        race.report("One row on the GPU", [&name, "pillion, prepared"]);
        let (ratio, added) = (race.ratio(1), race.added());
        let verdict = verdict(ratio <= MOST_RATIO || added <= MOST_ADDED_MICROS);
        let limits = format!("at most {MOST_RATIO}x or {MOST_ADDED_MICROS} µs");
        println!("  {ratio:.3}x, or {added:.1} µs more; {limits}: {verdict}");
    }
    Ok(())
}
