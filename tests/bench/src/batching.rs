//! What batching across clients gains, measured with `pillion bench`.

use std::time::Duration;

use anyhow::{Context, ensure};
use pillion::LoadOptions;
use pillion_suite::{Daemon, fixture};
use serde_json::Value;

const TARGET: f64 = 1.7;
const ROUNDS: usize = 5;

pub fn run() -> anyhow::Result<()> {
    let full_batches = LoadOptions::new().max_batch(8).max_wait(Duration::from_millis(2));
    let settings = [
        ("max_batch = 1", LoadOptions::new().max_batch(1), None),
        ("max_batch = 8, max_wait = 2ms", full_batches, Some(TARGET)),
        ("no settings", LoadOptions::new(), None),
    ];
    let daemon = Daemon::start(&[]);
    for (name, options, _) in &settings {
        daemon.client().load(fixture("minilm"), &options.clone().name(*name))?;
    }

    let mut rates = vec![Vec::new(); settings.len()];
    for _ in 0..ROUNDS {
        for ((name, ..), rates) in settings.iter().zip(&mut rates) {
            let arguments =
                ["bench", name, "--shape", "1,8", "--clients", "8", "--duration", "2s", "--json"];
            let output = daemon.command(&arguments).output()?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            let report: Value = serde_json::from_slice(&output.stdout)?;
            rates.push(report["requests_per_second"].as_f64().context("no rate")?);
        }
    }

    println!(
        "\n{:<50}{:>10}{:>10}{:>8}",
        "all-MiniLM-L6-v2, 8 clients of 8 tokens", "a second", "batch", "ratio"
    );
    rates.iter_mut().for_each(|rates| rates.sort_by(f64::total_cmp));
    for ((name, _, target), own) in settings.iter().zip(&rates) {
        let (rate, status) = (own[ROUNDS / 2], daemon.model_status(name));
        let batch = status["rows"]
            .as_f64()
            .zip(status["batches"].as_f64())
            .map(|(rows, batches)| rows / batches);
        let (batch, ratio) = (batch.context("no counts")?, rate / rates[0][ROUNDS / 2]);
        let judge = |target| format!("  at least {target}x: {}", crate::verdict(ratio >= target));
        println!(
            "  {name:<48}{rate:>10.0}{batch:>10.1}{ratio:>7.3}x{}",
            target.map(judge).unwrap_or_default()
        );
    }
    Ok(())
}
