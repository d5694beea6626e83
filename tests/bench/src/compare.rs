//! Times contenders in short turns, so that a drift in the machine's speed falls on all alike.

use std::time::{Duration, Instant};

pub struct Contender<'a> {
    pub name: &'a str,
    /// The most that its median may be, as a multiple of the first contender's.
    pub target: Option<f64>,
    pub call: &'a mut dyn FnMut() -> anyhow::Result<()>,
}

pub struct Schedule {
    pub rounds: usize,
    pub turn: Duration,
    /// Not timed, at the start of each turn. It outlasts the last contender's spinning threads.
    pub warm_up: Duration,
}

pub fn compare(
    title: &str,
    schedule: &Schedule,
    contenders: &mut [Contender<'_>],
) -> anyhow::Result<()> {
    let mut micros = vec![Vec::new(); contenders.len()];
    for round in 0..schedule.rounds {
        for turn in 0..contenders.len() {
            let at = (round + turn) % contenders.len();
            let started = Instant::now();
            while started.elapsed() < schedule.warm_up + schedule.turn {
                let called = Instant::now();
                (contenders[at].call)()?;
                if called - started >= schedule.warm_up {
                    micros[at].push(called.elapsed().as_secs_f64() * 1e6);
                }
            }
        }
    }

    println!("\n{title:<50}{:>10}{:>10}{:>8}", "p50 µs", "p99 µs", "ratio");
    micros.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
    let percentile = |times: &[f64], percent: usize| times[times.len() * percent / 100];
    for (Contender { name, target, .. }, times) in contenders.iter().zip(&micros) {
        let (median, tail) = (percentile(times, 50), percentile(times, 99));
        let ratio = median / percentile(&micros[0], 50);
        let judge = |target| format!("  at most {target}x: {}", crate::verdict(ratio <= target));
        println!(
            "  {name:<48}{median:>10.1}{tail:>10.1}{ratio:>7.3}x{}",
            target.map(judge).unwrap_or_default()
        );
    }
    Ok(())
}
