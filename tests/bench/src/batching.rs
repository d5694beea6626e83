//! What batching across clients gains, and how near it comes to that with no settings.

use std::time::Duration;

use anyhow::{Context, Result};
use pillion::LoadOptions;
use pillion_suite::{Daemon, fixture};

use crate::fleet::{Figures, Fleet, ratio, take_turns};

/// `max_batch`, and `max_wait` in microseconds.
const BY_HAND: [(u32, u64); 5] = [(1, 0), (4, 500), (8, 0), (8, 500), (8, 2000)];

pub fn run() -> Result<()> {
    race("MiniLM, 8 processes of 8 tokens", "minilm")?;
    race("PaddleOCR's classifier, 8 processes", "ocr_cls")
}

fn race(title: &str, model: &str) -> Result<()> {
    let by_hand = BY_HAND.map(|(rows, micros)| {
        let wait = Duration::from_micros(micros);
        (
            format!("max_batch = {rows}, max_wait = {wait:?}"),
            LoadOptions::new().max_batch(rows).max_wait(wait),
        )
    });
    let settings = [&by_hand[..], &[("no settings".into(), LoadOptions::new())]].concat();
    let (daemon, mut fleets) = (Daemon::configured(""), Vec::new());
    for (name, options) in &settings {
        daemon.client().load(fixture(model), &options.clone().name(name))?;
        fleets.push(Fleet::start(8, &[name], Some(&daemon))?);
    }
    let turns = take_turns(fleets.len(), 7, |at| fleets[at].run(Duration::from_millis(700), None))?;

    let gains: Vec<_> =
        turns.iter().map(|own| ratio(own, &turns[0], |turn| turn.per_second)).collect();
    println!("\n{title:<50}{}{:>8}{:>8}", Figures::HEADING, "batch", "ratio");
    for (((name, _), own), gain) in settings.iter().zip(&turns).zip(&gains) {
        let status = daemon.model_status(name);
        let (rows, batches) =
            status["rows"].as_f64().zip(status["batches"].as_f64()).context("no counts")?;
        println!("  {name:<48}{}{:>8.1}{gain:>7.2}x", Figures::median(own), rows / batches);
    }
    let best = (0..BY_HAND.len()).max_by(|&a, &b| gains[a].total_cmp(&gains[b])).unwrap_or(0);
    let share = ratio(&turns[BY_HAND.len()], &turns[best], |turn| turn.per_second);
    println!("  no settings give {share:.2}x the best");
    Ok(())
}
