//! Times contenders in short turns, so that a drift in the machine's speed falls on all alike.

use std::time::{Duration, Instant};

pub type Call<'a> = &'a mut dyn FnMut() -> anyhow::Result<()>;

pub struct Schedule {
    pub rounds: usize,
    pub turn: Duration,
    /// Not timed, at the start of each turn. It outlasts the last contender's spinning threads.
    pub warm_up: Duration,
}

/// The first contender is what the others are measured against.
pub struct Race<const N: usize> {
    /// For each round and contender, its calls' microseconds.
    rounds: Vec<[Vec<f64>; N]>,
}

impl<const N: usize> Race<N> {
    pub fn new() -> Self {
        Self { rounds: Vec::new() }
    }

    pub fn run(&mut self, schedule: &Schedule, calls: [Call<'_>; N]) -> anyhow::Result<()> {
        for _ in 0..schedule.rounds {
            let mut round = [const { Vec::new() }; N];
            for at in (0..N).map(|turn| (self.rounds.len() + turn) % N) {
                let started = Instant::now();
                while round[at].is_empty() || started.elapsed() < schedule.warm_up + schedule.turn {
                    let called = Instant::now();
                    calls[at]()?;
                    if called - started >= schedule.warm_up {
                        round[at].push(called.elapsed().as_secs_f64() * 1e6);
                    }
                }
            }
            self.rounds.push(round);
        }
        Ok(())
    }

    /// Each contender has a name, and perhaps a ratio that it should not pass.
    pub fn report(&self, title: &str, contenders: [(&str, Option<f64>); N]) {
        println!("\n{title:<50}{:>10}{:>10}{:>8}", "p50 µs", "p99 µs", "ratio");
        for (at, (name, target)) in contenders.into_iter().enumerate() {
            let all = || self.rounds.iter().flat_map(|round| round[at].iter().copied());
            let (p50, p99) = (percentile(all(), 50), percentile(all(), 99));
            let ratio = percentile(
                self.rounds.iter().map(|round| median(&round[at]) / median(&round[0])),
                50,
            );
            let judge =
                |target| format!("  at most {target}x: {}", crate::verdict(ratio <= target));
            println!(
                "  {name:<48}{p50:>10.1}{p99:>10.1}{ratio:>7.3}x{}",
                target.map(judge).unwrap_or_default()
            );
        }
    }
}

impl Race<2> {
    /// The microseconds that the second contender adds, and perhaps the most that it should.
    pub fn report_added(&self, target: Option<f64>) {
        let added = self.rounds.iter().map(|[first, second]| median(second) - median(first));
        let added = percentile(added, 50);
        let judge = |target| format!("  at most {target} µs: {}", crate::verdict(added <= target));
        println!("  {:<48}{added:>10.1}{}", "  added", target.map(judge).unwrap_or_default());
    }
}

pub fn median(times: &[f64]) -> f64 {
    percentile(times.iter().copied(), 50)
}

pub fn percentile(values: impl Iterator<Item = f64>, percent: usize) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() * percent / 100]
}
