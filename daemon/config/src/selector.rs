//! A GPU as `devices` names it.

use std::fmt;
use std::str::FromStr;

use pillion_memory::device::{Gpu, parse_pci};
use serde::{Deserialize, Deserializer, de};

use super::values::word;

/// One entry of `--devices`.
#[derive(Clone, Debug, PartialEq)]
pub enum Selector {
    Ordinal(usize),
    Pci(String),
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = text.trim();
        let bare = word.strip_prefix("hip:").or(word.strip_prefix("cuda:")).unwrap_or(word);
        let selector =
            bare.parse().ok().map(Self::Ordinal).or_else(|| parse_pci(bare).map(Self::Pci));
        selector.ok_or_else(|| {
            format!(
                "expected a GPU's number or PCI address, such as 0 or 0000:03:00.0, got {text:?}"
            )
        })
    }
}

impl<'de> Deserialize<'de> for Selector {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        word(deserializer)?.parse().map_err(de::Error::custom)
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ordinal(ordinal) => write!(f, "GPU {ordinal}"),
            Self::Pci(pci) => write!(f, "the GPU at {pci}"),
        }
    }
}

impl Selector {
    pub fn matches(&self, gpu: Gpu) -> bool {
        match self {
            Self::Ordinal(ordinal) => gpu.description().ordinal == *ordinal,
            Self::Pci(pci) => gpu.description().pci == *pci,
        }
    }
}
