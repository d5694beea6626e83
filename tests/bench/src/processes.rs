//! Many processes on few cores: through the daemon, and each with a session of its own.

use std::time::Duration;

use anyhow::Result;
use pillion::LoadOptions;
use pillion_suite::Daemon;

use crate::fleet::{Figures, Fleet, ratio, record, take_turns};
use crate::round_trip::noop_daemons;
use crate::{figures, plot};

const PROCESSES: usize = 8;
const SHARES: [f64; 6] = [0.1, 0.35, 0.6, 0.85, 1.0, 1.15];
const ONE_THREAD: [&str; 3] = ["session", "1", "false"];

fn serve_minilm(config: &str, options: LoadOptions) -> Result<(Fleet, Option<Daemon>)> {
    let daemon = Daemon::configured(config);
    daemon.load("minilm", options);
    Ok((Fleet::start(PROCESSES, &["minilm"], Some(&daemon))?, Some(daemon)))
}

pub fn sessions() -> Result<()> {
    let cores = std::thread::available_parallelism()?.get();
    let own = |role: &[&str]| Ok((Fleet::start(PROCESSES, role, None)?, None));
    let one_for_each_core = LoadOptions::new().instances(cores as u32);
    let contenders: [(_, Result<_>); 6] = [
        ("sessions, one thread each", own(&ONE_THREAD)),
        ("sessions, all cores, no spinning", own(&["session", &cores.to_string(), "false"])),
        ("sessions, all cores, spinning", own(&["session", &cores.to_string(), "true"])),
        ("pillion, no settings", serve_minilm("", LoadOptions::new())),
        ("pillion, slice = 50ms", serve_minilm("slice = '50ms'", LoadOptions::new())),
        (
            "the same, an instance for each core",
            serve_minilm("slice = '50ms'\nthreads = 1", one_for_each_core),
        ),
    ];
    let (names, fleets): (Vec<_>, Vec<_>) = contenders.into_iter().unzip();
    let mut fleets = fleets.into_iter().collect::<Result<Vec<_>>>()?;
    let turns = take_turns(fleets.len(), 5, |at| {
        fleets[at].0.run(Duration::from_millis(200), None)?;
        fleets[at].0.run(Duration::from_secs(1), None)
    })?;

    let rate = |at: usize| Figures::median(&turns[at]).per_second;
    let best = (0..3).max_by(|&a, &b| rate(a).total_cmp(&rate(b))).unwrap_or(0);
    println!(
        "\n{:<50}{}{:>8}{:>8}{:>8}",
        "8 processes of MiniLM, 8 tokens",
        Figures::HEADING,
        "ratio",
        "MiB",
        "ratio"
    );
    for (at, ((fleet, _), name)) in fleets.iter().zip(names).enumerate() {
        let (gain, memory) =
            (ratio(&turns[at], &turns[best], |turn| turn.per_second), fleet.mebibytes());
        let share = memory / fleets[best].0.mebibytes();
        let figures = Figures::median(&turns[at]);
        println!("  {name:<48}{figures}{gain:>7.2}x{memory:>8.0}{share:>7.2}x");
    }
    for (name, at) in [("sessions.default", 3), ("sessions.tuned", 5)] {
        record(&format!("{name}.rate"), &turns[at], &turns[best], |turn| turn.per_second)?;
        record(&format!("{name}.p99"), &turns[at], &turns[best], |turn| turn.p99_us)?;
        let [own, peer] = [at, best].map(|at| fleets[at].0.mebibytes());
        figures::record_against(&format!("{name}.memory"), own, peer, own / peer)?;
    }
    Ok(())
}

pub fn many() -> Result<()> {
    let daemons = noop_daemons()?;
    println!("\n{:<50}{}{:>8}", "No-ops from many processes at once", Figures::HEADING, "ratio");
    for count in [2, 8, 64] {
        let fleets = daemons.iter().map(|daemon| Fleet::start(count, &["noop"], Some(daemon)));
        let mut fleets = fleets.collect::<Result<Vec<_>>>()?;
        let turns = take_turns(2, 15, |at| fleets[at].run(Duration::from_millis(300), None))?;
        let gain = ratio(&turns[1], &turns[0], |turn| turn.per_second);
        println!("  {:<48}{}", format!("{count} by socket"), Figures::median(&turns[0]));
        let (name, figures) = (format!("{count} by ring"), Figures::median(&turns[1]));
        println!("  {name:<48}{figures}{gain:>7.2}x");
    }
    Ok(())
}

/// The loads are shares of the most that the sessions can do.
pub fn load() -> Result<()> {
    let (served, _daemon) = serve_minilm("", LoadOptions::new())?;
    let mut contenders = [
        ("a session in each process", Fleet::start(PROCESSES, &ONE_THREAD, None)?),
        ("pillion", served),
    ];
    let most = contenders[0].1.run(Duration::from_secs(3), None)?.per_second;
    let mut curves = contenders.each_ref().map(|(name, _)| (*name, Vec::new()));
    println!("\n{:<50}{}", "MiniLM, with calls due at random in 8 processes", Figures::HEADING);
    for share in SHARES {
        let turns = take_turns(2, 3, |at| {
            contenders[at].1.run(Duration::from_millis(1500), Some(share * most))
        })?;
        if share == SHARES[0] {
            record("load.cpu", &turns[1], &turns[0], |turn| turn.cpu_us)?;
        }
        for ((name, curve), turns) in curves.iter_mut().zip(turns) {
            let figures = Figures::median(&turns);
            println!("  {:<48}{figures}", format!("{name}, {:.0} due a second", share * most));
            curve.push((share * most, figures));
        }
    }
    let path = figures::place_for("latency-against-load.svg")?;
    plot::latency_against_load(&path, &curves)?;
    println!("  plotted in {}", path.display());
    Ok(())
}
