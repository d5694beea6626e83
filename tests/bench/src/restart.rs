//! How long a client goes without an answer after `kill -9` of the serving process.

use std::time::{Duration, Instant};

use anyhow::Context;
use pillion::{ErrorKind, LoadOptions};
use pillion_suite::Daemon;
use rustix::process::{Pid, Signal, kill_process};

use crate::compare::percentile;
use crate::figures;
use crate::neighbours::Call;

const KILLS: usize = 10;

pub fn run() -> anyhow::Result<()> {
    println!(
        "\n{:<50}{:>10}{:>10}{:>16}",
        "From kill -9 to the next answer", "p50 ms", "its load", "most beyond it"
    );
    for (title, model) in [("PaddleOCR's classifier", "ocr_cls"), ("all-MiniLM-L6-v2", "minilm")] {
        let daemon = Daemon::configured("");
        let call = Call::new(&daemon.load(model, LoadOptions::new()).0, model)?;
        let mut times = Vec::new();
        for _ in 0..figures::rounds(KILLS) {
            call.request().infer()?;
            std::thread::sleep(Duration::from_millis(200));
            let pid = Pid::from_raw(daemon.pid().cast_signed()).context("no process")?;
            let killed = Instant::now();
            kill_process(pid, Signal::KILL)?;
            while let Err(error) = call.request().infer() {
                anyhow::ensure!(error.kind() == ErrorKind::Unavailable, error);
            }
            times.push((killed.elapsed().as_secs_f64() * 1e3, last_load_ms(&daemon.log())?));
        }
        let total = percentile(times.iter().map(|time| time.0), 50);
        let load = percentile(times.iter().map(|time| time.1), 50);
        let beyond = times.iter().map(|(total, load)| total - load).fold(0.0, f64::max);
        println!("  {title:<48}{total:>10.0}{load:>10.0}{beyond:>16.0}");
        figures::record(&format!("restart.{model}"), total)?;
        figures::record(&format!("restart.{model}.load"), load)?;
    }
    Ok(())
}

fn last_load_ms(log: &str) -> anyhow::Result<f64> {
    let seconds = log.rsplit_once("ready after ").and_then(|(_, rest)| rest.split(' ').next());
    Ok(1e3 * seconds.context("the log has no load")?.parse::<f64>()?)
}
