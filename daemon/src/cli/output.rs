//! Lines and tables on standard output.

use std::io::{self, Write};

use indicatif::HumanBytes;
use itertools::Itertools;
use pillion_protocol::printable;

/// `println!` that escapes control characters, which a model's or a client's name may hold.
macro_rules! say {
    ($($format:tt)*) => { $crate::cli::output::print([format!($($format)*)]) };
}
pub(super) use say;

/// Gives an error, not a panic, when nobody reads.
pub fn print(lines: impl IntoIterator<Item = String>) -> anyhow::Result<()> {
    Ok(lines.into_iter().try_for_each(|line| writeln!(io::stdout(), "{}", printable(&line)))?)
}

pub fn print_json(json: impl std::fmt::Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{json}")?)
}

/// Its lines, the heading first.
pub fn table(heading: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Vec<String> {
    let rows = rows.map(|row| row.iter().map(|cell| printable(cell)).collect_vec());
    let rows =
        [heading.iter().map(|&it| it.into()).collect()].into_iter().chain(rows).collect_vec();
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
    let widths = (0..heading.len()).map(width).collect_vec();
    let line = |row: &Vec<String>| {
        let mut cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}"));
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

pub fn size(bytes: usize) -> String {
    HumanBytes(bytes as u64).to_string()
}

pub fn or_dash(cell: Option<impl ToString>) -> String {
    cell.map_or("-".into(), |cell| cell.to_string())
}
