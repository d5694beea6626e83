//! How a case hands its figures to tests/bench/report/run.py, which says what they are.

use std::env;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

const FILE: &str = "PILLION_BENCH_FIGURES";

/// A quick run only shows that a case works.
pub fn is_quick() -> bool {
    env::var_os("PILLION_BENCH_QUICK").is_some_and(|value| !value.is_empty())
}

pub fn rounds(in_full: usize) -> usize {
    if is_quick() { 1 } else { in_full }
}

pub fn record(name: &str, pillion: f64) -> Result<()> {
    append(&json!({ "name": name, "pillion": pillion }))
}

/// `ratio` is pillion's figure over the peer's, which may have been found round by round.
pub fn record_against(name: &str, pillion: f64, peer: f64, ratio: f64) -> Result<()> {
    append(&json!({ "name": name, "pillion": pillion, "peer": peer, "ratio": ratio }))
}

fn append(figure: &Value) -> Result<()> {
    let Some(path) = env::var_os(FILE) else { return Ok(()) };
    Ok(writeln!(File::options().create(true).append(true).open(path)?, "{figure}")?)
}

/// Beside the figures, or else beside this program.
pub fn place_for(plot: &str) -> Result<PathBuf> {
    let neighbour = env::var_os(FILE).map_or_else(env::current_exe, |path| Ok(path.into()))?;
    Ok(neighbour.with_file_name(plot))
}
