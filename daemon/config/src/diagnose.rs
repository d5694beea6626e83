//! Turns a TOML file's faults into one line that says where, and what to write.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, bail};

pub const FILE_BYTES: u64 = 1 << 20;

/// A file that a user has written, of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> anyhow::Result<String> {
    read_open(File::open(path).with_context(|| format!("cannot read {path:?}"))?, path, limit)
}

pub fn read_open(file: File, path: &Path, limit: u64) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    file.take(limit + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {path:?}"))?;
    if bytes.len() as u64 > limit {
        bail!("{path:?} is larger than {limit} bytes");
    }
    decode(&bytes).with_context(|| format!("{}", path.display()))
}

/// UTF-8, or what Windows tools save: UTF-8 or UTF-16 behind a byte order mark.
pub fn decode(bytes: &[u8]) -> anyhow::Result<String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).context("the file is damaged UTF-16; save it as UTF-8")
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => match str::from_utf8(rest) {
            Ok(text) => Ok(text.to_owned()),
            Err(cause) => {
                let valid = String::from_utf8_lossy(&rest[..cause.valid_up_to()]);
                bail!("line {}: the text is not UTF-8; save it as UTF-8", line(&valid, valid.len()))
            }
        },
    }
}

pub fn line(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// The number of the line at `offset`, and the start of that line.
pub fn quote(text: &str, offset: usize) -> (usize, String) {
    let number = line(text, offset);
    (number, text.lines().nth(number - 1).unwrap_or_default().trim().chars().take(120).collect())
}

pub fn explain(text: &str, error: &toml::de::Error, with_line_number: bool) -> String {
    let message = suggest(error.message()).unwrap_or_else(|| error.message().trim().to_owned());
    let Some(span) = error.span() else { return message };
    let (number, source) = quote(text, span.start);
    let place = if with_line_number { format!("line {number}: ") } else { String::new() };
    format!("{place}`{source}`: {message}")
}

/// Rewrites serde's "unknown field `a`, expected one of `b`, `c`".
fn suggest(message: &str) -> Option<String> {
    let (what, rest) = match message.strip_prefix("unknown field `") {
        Some(rest) => ("key", rest),
        None => ("value", message.strip_prefix("unknown variant `")?),
    };
    let (written, expected) = rest.rsplit_once("`, expected ")?;
    let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    let likeness = |name: &&str| {
        strsim::jaro_winkler(&written.to_lowercase(), name)
            + strsim::sorensen_dice(&written.to_lowercase(), name)
    };
    let nearest = known.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    Some(format!(
        "unknown {what} `{written}`; did you mean `{nearest}`? The {what}s here are {}",
        known.join(", ")
    ))
}
