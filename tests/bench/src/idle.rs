//! What a daemon costs while nobody calls it.

use std::thread::sleep;
use std::time::Duration;

use pillion::{Input, LoadOptions};
use pillion_suite::{Daemon, process};

use crate::figures;

const WATCHED: Duration = Duration::from_secs(3);

pub fn run() -> anyhow::Result<()> {
    let title = format!("An idle daemon, for {WATCHED:?}");
    println!("\n{title:<50}{:>10}{:>10}{:>10}", "RSS MiB", "PSS MiB", "CPU µs");
    let daemon = Daemon::configured("");
    let (rss, pss, micros) = watch(&daemon);
    println!("  {:<48}{rss:>10.1}{pss:>10.1}{micros:>10}", "no engine");
    figures::record("idle.empty", pss)?;

    let (_client, model) = daemon.load("minilm", LoadOptions::new());
    let inputs = model.info().inputs.iter();
    inputs
        .fold(model.request(), |request, spec| {
            request.input(&spec.name, Input::slice(&[1, 8], &[1_i64; 8]))
        })
        .infer()?;
    let (rss, pss, micros) = watch(&daemon);
    println!("  {:<48}{rss:>10.1}{pss:>10.1}{micros:>10}", "all-MiniLM-L6-v2, after a call");
    figures::record("idle.minilm", pss)
}

/// RSS counts the program's code once for each of its two processes, and PSS once in all.
fn watch(daemon: &Daemon) -> (f64, f64, u64) {
    let pids = [daemon.supervisor_pid(), daemon.pid()];
    let nanos = || pids.iter().map(|&pid| process::cpu_use(pid).0).sum::<u64>();
    sleep(Duration::from_secs(1));
    let before = nanos();
    sleep(WATCHED);
    let used = nanos() - before;
    let mebibytes = |kib: fn(u32) -> u64| pids.map(kib).iter().sum::<u64>() as f64 / 1024.0;
    (mebibytes(process::resident_kib), mebibytes(process::proportional_kib), used / 1000)
}
