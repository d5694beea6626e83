//! What the fuzzers in tests/fuzz and the property tests share, and the checks of this crate.

mod choices;
mod messages;
mod rings;

use std::path::Path;
use std::{env, fs};

pub use self::choices::Choices;
pub use self::messages::{BYTE_STRINGS, MESSAGE, STREAM, frame_of};
pub use self::rings::RING;
use crate::{Error, limits};

pub struct Parser {
    /// Whether the parser accepts these bytes. Panics if what it makes of them breaks a rule.
    pub check: fn(&[u8]) -> bool,
    /// Inputs that it accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// Parsers that share a fuzzer. An input's first byte says which one gets the rest.
pub struct Target(pub &'static [Parser]);

impl Target {
    pub fn check(&self, input: &[u8]) {
        if let Some((&first, rest)) = input.split_first() {
            (self.0[usize::from(first) % self.0.len()].check)(rest);
        }
    }

    /// Writes the seeds into the folder that `PILLION_FUZZ_CORPUS` names, if any.
    pub fn sow(&self) {
        let Some(corpus) = env::var_os("PILLION_FUZZ_CORPUS") else { return };
        for (first, parser) in (0_u8..).zip(self.0) {
            for (number, seed) in (parser.seeds)().iter().enumerate() {
                let path = Path::new(&corpus).join(format!("seed-{first}-{number}"));
                fs::write(path, [&[first], &seed[..]].concat()).unwrap();
            }
        }
    }
}

pub fn texts(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().to_vec()).collect()
}

/// The value, or else `None` once the error has been found fit to show.
#[track_caller]
pub fn accepted<T>(result: Result<T, Error>) -> Option<T> {
    if let Err(error) = &result {
        let message = error.message();
        assert!((1..=limits::ERROR_MESSAGE_BYTES).contains(&message.len()), "{message:?}");
        assert!(!message.contains(char::is_control), "{message:?}");
    }
    result.ok()
}
