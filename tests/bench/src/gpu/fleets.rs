//! The cases whose callers are processes with their tensors on the host.

use std::process::Command;

use anyhow::{Context, Result};
use pillion_suite::{Daemon, Rig, repository};
use tempfile::TempDir;

use super::member::MEMBER;
use super::peer::Plan;
use super::served::{self, Replays, with_daemon};
use super::subject::Subject;
use super::{first_gpu, gives_no_figures, on_stand_ins, turn_of, verdict};
use crate::fleet::{Figures, Fleet, ratio, take_turns};

const PROCESSES: usize = 12;
const FLOODS: usize = 3;
const FLOOD_ROWS: usize = 16;
const SMALL_MODEL: &str = "mobilenet";
const SMALL_CALLS_A_SECOND: f64 = 200.0;

/// One contender's row of a table.
struct Row {
    name: &'static str,
    figures: Figures,
    replays: Replays,
}

/// One Python program, alone and under `pillion run`.
pub fn numpy(rig: &Rig, subject: &Subject) -> Result<()> {
    let provider = if rig.api == "cuda" { "CUDA" } else { "MIGraphX" };
    let provider = format!("{provider}ExecutionProvider");
    let python = repository().join(".venv/bin/python");
    let start = |mut command: Command, provider: &str, daemon: Option<&Daemon>| {
        command.arg(repository().join("tests/bench/gpu/program.py"));
        command.arg(&subject.folder).arg(provider);
        Fleet::spawn([command], daemon)
    };
    // No stand-in is behind Python's own sessions.
    let own = if on_stand_ins() { "CPUExecutionProvider" } else { &provider };
    let (turns, replays) = with_daemon(rig, |daemon| {
        let mut run = daemon.command(&["run", "--"]);
        run.arg(&python);
        let mut fleets =
            [start(Command::new(&python), own, None)?, start(run, &provider, Some(daemon))?];
        fleets[0].run(turn_of(500), None)?;
        // A session's `run` gives no stats, so the daemon's counts say how the calls ran.
        served::warm_up(daemon, || {
            Ok(Replays::during(daemon, || fleets[1].run(turn_of(200), None))?.1)
        })?;
        let (turns, replays) = Replays::during(daemon, || {
            take_turns(2, rounds(12), |at| fleets[at].run(turn_of(200), None))
        })?;
        Ok((turns, replays.on_gpu()?))
    })?;

    let rows = [
        Row { name: "alone", figures: Figures::median(&turns[0]), replays: Replays::default() },
        Row { name: "under pillion run", figures: Figures::median(&turns[1]), replays },
    ];
    if report("One row of NumPy arrays", &rows) {
        let least = if subject.name() == "minilm" { 2.0 } else { 1.0 };
        let faster = ratio(&turns[0], &turns[1], |turn| turn.p50_us);
        println!("  {faster:.2}x as fast; over {least}x: {}", verdict(faster > least));
    }
    Ok(())
}

/// Each fleet has the GPU to itself, so what the GPU lacks meanwhile is that fleet's memory.
pub fn processes(rig: &Rig, subject: &Subject) -> Result<()> {
    let (gpu, programs) = (first_gpu(rig)?, TempDir::new()?);
    let plan = Plan { subject, rows: 1, programs: programs.path() };
    plan.compile(rig)?;
    let free = gpu.free_memory()?;
    let measure = |name, way, daemon: Option<&Daemon>| {
        let mut fleet = start(PROCESSES, way, plan, daemon)?;
        warm_up(daemon, || fleet.run(turn_of(1000), None).and_then(|_| replays(&mut fleet)))?;
        let turns = take_turns(1, rounds(3), |_| fleet.run(turn_of(1000), None))?;
        let mebibytes = free.saturating_sub(gpu.free_memory()?) as f64 / f64::from(1 << 20);
        let (figures, replays) = (Figures::median(&turns[0]), replays(&mut fleet)?.on_gpu()?);
        anyhow::Ok((Row { name, figures, replays }, mebibytes))
    };
    let plain = measure("own sessions", "plain", None)?;
    let replayed = measure("own sessions with graphs", "replayed", None)?;
    let shared = with_daemon(rig, |daemon| {
        served::load(rig, &daemon.client(), subject)?;
        measure("pillion", "pillion", Some(daemon))
    })?;

    let [plain_mib, replayed_mib, shared_mib] = [plain.1, replayed.1, shared.1];
    let rows = [plain.0, replayed.0, shared.0];
    if report(&format!("{PROCESSES} processes, one row a call"), &rows) {
        let [plain, replayed, shared] = rows.map(|row| row.figures.per_second);
        let (faster, part) =
            (shared / plain.max(replayed), shared_mib / plain_mib.min(replayed_mib));
        println!(
            "  MiB on the GPU, in that order: {plain_mib:.0}, {replayed_mib:.0}, {shared_mib:.0}"
        );
        println!("  {faster:.2}x the best throughput; at least 3x: {}", verdict(faster >= 3.0));
        println!("  {part:.2}x the least memory; at most 0.25x: {}", verdict(part <= 0.25));
    }
    Ok(())
}

/// A small model is called at a steady rate, while other processes flood `subject`.
pub fn floods(rig: &Rig, subject: &Subject) -> Result<()> {
    let small = Subject::read(&subject.folder.with_file_name(SMALL_MODEL))?;
    let programs = TempDir::new()?;
    let plans = [(&small, 1), (subject, FLOOD_ROWS)].map(|(subject, rows)| Plan {
        subject,
        rows,
        programs: programs.path(),
    });
    plans.iter().try_for_each(|plan| plan.compile(rig))?;
    let measure = |names: [&'static str; 2], way, daemon: Option<&Daemon>| {
        let mut fleets = [start(1, way, plans[0], daemon)?, start(FLOODS, way, plans[1], daemon)?];
        warm_up(daemon, || {
            side_by_side(&mut fleets, 500)?;
            Replays::parse(&(fleets[0].ask("replays")? + &fleets[1].ask("replays")?))
        })?;
        let figures = side_by_side(&mut fleets, 8000)?;
        let mut row = |at: usize| {
            anyhow::Ok(Row {
                name: names[at],
                figures: figures[at],
                replays: replays(&mut fleets[at])?.on_gpu()?,
            })
        };
        anyhow::Ok([row(0)?, row(1)?])
    };
    let [own, own_floods] =
        measure(["own session with a graph", "  its floods"], "replayed", None)?;
    let [shared, shared_floods] = with_daemon(rig, |daemon| {
        for plan in plans {
            served::load(rig, &daemon.client(), plan.subject)?;
        }
        measure(["pillion", "  its floods"], "pillion", Some(daemon))
    })?;

    let part = shared.figures.p99_us / own.figures.p99_us;
    let title = format!("{SMALL_MODEL} beside {FLOODS} floods of {FLOOD_ROWS} rows");
    if report(&title, &[own, own_floods, shared, shared_floods]) {
        println!("  {part:.2}x the p99; at most a third: {}", verdict(part <= 1.0 / 3.0));
    }
    Ok(())
}

fn side_by_side([small, floods]: &mut [Fleet; 2], milliseconds: u64) -> Result<[Figures; 2]> {
    let turn = turn_of(milliseconds);
    std::thread::scope(|scope| {
        let floods = scope.spawn(|| floods.run(turn, None));
        let small = small.run(turn, Some(SMALL_CALLS_A_SECOND))?;
        Ok([small, floods.join().ok().context("timing the floods crashed")??])
    })
}

fn start(count: usize, way: &str, plan: Plan<'_>, daemon: Option<&Daemon>) -> Result<Fleet> {
    let program = std::env::current_exe()?;
    let member = |_| {
        let mut command = Command::new(&program);
        command.args([MEMBER, way]).arg(&plan.subject.folder);
        command.arg(plan.rows.to_string()).arg(plan.programs);
        command
    };
    let mut fleet =
        Fleet::spawn((0..if on_stand_ins() { count.min(2) } else { count }).map(member), daemon)?;
    // A member answers once it has opened its session.
    replays(&mut fleet).map(|_| fleet)
}

fn warm_up(daemon: Option<&Daemon>, mut turn: impl FnMut() -> Result<Replays>) -> Result<()> {
    match daemon {
        Some(daemon) => served::warm_up(daemon, turn),
        None => turn().map(drop),
    }
}

/// Since it was last asked.
fn replays(fleet: &mut Fleet) -> Result<Replays> {
    Replays::parse(&fleet.ask("replays")?)
}

fn rounds(on_gpu: usize) -> usize {
    if on_stand_ins() { 1 } else { on_gpu }
}

/// Gives whether there are figures.
fn report(title: &str, rows: &[Row]) -> bool {
    if on_stand_ins() {
        rows.iter().for_each(|Row { name, replays, .. }| println!("  {name}: {replays}"));
    } else {
        println!("{title:<40}{}", Figures::HEADING);
        for Row { name, figures, replays } in rows {
            println!("  {name:<38}{figures}  {replays}");
        }
    }
    !gives_no_figures()
}
