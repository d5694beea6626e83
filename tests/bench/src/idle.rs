//! What a daemon costs while nobody calls it.

use std::thread::sleep;
use std::time::Duration;

use pillion::{Input, LoadOptions};
use pillion_suite::{Daemon, process};

const TARGET_MIB: f64 = 15.0;
const WATCHED: Duration = Duration::from_secs(3);

pub fn run() -> anyhow::Result<()> {
    println!("\n{:<50}{:>10}{:>10}", format!("An idle daemon, for {WATCHED:?}"), "MiB", "CPU µs");
    let daemon = Daemon::configured("");
    let (mib, micros) = watch(&daemon);
    let verdict = crate::verdict(mib < TARGET_MIB && micros == 0);
    println!(
        "  {:<48}{mib:>10.1}{micros:>10}  under {TARGET_MIB} MiB, no CPU: {verdict}",
        "no engine"
    );

    let (_client, model) = daemon.load("minilm", LoadOptions::new());
    let inputs = model.info().inputs.iter();
    inputs
        .fold(model.request(), |request, spec| {
            request.input(&spec.name, Input::slice(&[1, 8], &[1_i64; 8]))
        })
        .infer()?;
    let (mib, micros) = watch(&daemon);
    println!("  {:<48}{mib:>10.1}{micros:>10}", "all-MiniLM-L6-v2, after a call");
    Ok(())
}

fn watch(daemon: &Daemon) -> (f64, u64) {
    let pids = [daemon.supervisor_pid(), daemon.pid()];
    let nanos = || pids.iter().map(|&pid| process::cpu_use(pid).0).sum::<u64>();
    sleep(Duration::from_secs(1));
    let before = nanos();
    sleep(WATCHED);
    let used = nanos() - before;
    (pids.iter().map(|&pid| process::resident_kib(pid) as f64).sum::<f64>() / 1024.0, used / 1000)
}
