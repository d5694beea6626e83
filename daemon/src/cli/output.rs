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

/// Such as "1 client" or "2 clients".
pub fn count(number: impl std::fmt::Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

/// In the unit that suits it.
pub fn time(micros: f64) -> String {
    match micros {
        ..1e3 => format!("{micros:.1} µs"),
        ..1e6 => format!("{:.2} ms", micros / 1e3),
        _ => format!("{:.2} s", micros / 1e6),
    }
}

pub fn or_dash(cell: Option<impl ToString>) -> String {
    cell.map_or("-".into(), |cell| cell.to_string())
}
