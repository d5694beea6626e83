//! Times contenders in short turns, so that a drift in the machine's speed falls on all alike.

use std::time::{Duration, Instant};

use pillion_suite::process;

use crate::figures;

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
    /// The other processes whose CPU time counts.
    pub servers: Vec<u32>,
    /// For each contender, over its timed calls.
    cpu_us: [f64; N],
}

impl<const N: usize> Race<N> {
    pub fn new() -> Self {
        Self { rounds: Vec::new(), servers: Vec::new(), cpu_us: [0.0; N] }
    }

    pub fn run(&mut self, schedule: &Schedule, calls: [Call<'_>; N]) -> anyhow::Result<()> {
        for _ in 0..figures::rounds(schedule.rounds) {
            let mut round = [const { Vec::new() }; N];
            for at in (0..N).map(|turn| (self.rounds.len() + turn) % N) {
                let started = Instant::now();
                while started.elapsed() < schedule.warm_up {
                    calls[at]()?;
                }
                let used = || cpu_us(self.servers.iter().copied().chain([std::process::id()]));
                let (before, started) = (used(), Instant::now());
                round[at] = time_calls(calls[at], started + schedule.turn)?;
                self.cpu_us[at] += used() - before;
            }
            self.rounds.push(round);
        }
        Ok(())
    }

    pub fn report(&self, title: &str, contenders: [&str; N]) {
        println!("\n{title:<50}{:>10}{:>10}{:>10}{:>8}", "p50 µs", "p99 µs", "CPU µs", "ratio");
        for (at, name) in contenders.into_iter().enumerate() {
            let [p50, p99] = [50, 99].map(|percent| percentile(self.times(at), percent));
            let (cpu, ratio) = (self.cpu_us[at] / self.times(at).count() as f64, self.ratio(at));
            println!("  {name:<48}{p50:>10.2}{p99:>10.2}{cpu:>10.1}{ratio:>7.3}x");
        }
    }

    /// That contender's median, against the first's.
    pub fn record(&self, name: &str, at: usize) -> anyhow::Result<()> {
        let [own, peer] = [at, 0].map(|at| percentile(self.times(at), 50));
        figures::record_against(name, own, peer, self.ratio(at))
    }

    fn times(&self, at: usize) -> impl Iterator<Item = f64> {
        self.rounds.iter().flat_map(move |round| round[at].iter().copied())
    }

    pub fn ratio(&self, at: usize) -> f64 {
        percentile(self.rounds.iter().map(|round| median(&round[at]) / median(&round[0])), 50)
    }

    /// The microseconds that one more of `sizes` adds, by least squares through each round's
    /// medians.
    pub fn slope(&self, sizes: [f64; N]) -> f64 {
        let mean = sizes.iter().sum::<f64>() / N as f64;
        let offsets = sizes.map(|size| size - mean);
        let spread: f64 = offsets.iter().map(|offset| offset * offset).sum();
        let slopes = self.rounds.iter().map(|round| {
            let weighted = round.iter().zip(offsets).map(|(times, offset)| median(times) * offset);
            weighted.sum::<f64>() / spread
        });
        percentile(slopes, 50)
    }
}

impl Race<2> {
    /// The microseconds that the second contender takes more.
    pub fn added(&self) -> f64 {
        percentile(self.rounds.iter().map(|[first, second]| median(second) - median(first)), 50)
    }
}

/// Each call's microseconds, and at least one call's.
pub fn time_calls(call: Call<'_>, until: Instant) -> anyhow::Result<Vec<f64>> {
    let mut times = Vec::new();
    loop {
        let called = Instant::now();
        call()?;
        let answered = Instant::now();
        times.push((answered - called).as_secs_f64() * 1e6);
        if answered >= until {
            return Ok(times);
        }
    }
}

/// So far, of all their live threads.
pub fn cpu_us(pids: impl IntoIterator<Item = u32>) -> f64 {
    pids.into_iter().map(|pid| process::cpu_use(pid).0 as f64 / 1e3).sum()
}

pub fn median(times: &[f64]) -> f64 {
    percentile(times.iter().copied(), 50)
}

pub fn percentile(values: impl Iterator<Item = f64>, percent: usize) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() * percent / 100]
}
