//! What a repository says of one version of one model. It travels with the model's load.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use pillion_protocol::{Result, fail};
use serde::{Deserialize, Serialize};

use super::worker::Worker;
use crate::proto::{self, ModelConfig};

/// By class.
pub type Labels = Arc<[String]>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    /// Without its version.
    pub name: String,
    pub version: u64,
    /// The model's own. Empty for a worker.
    pub folder: OsString,
    pub dialect: Dialect,
    /// AMD's models have only their platform here, and a chain the names of its outputs.
    #[serde(with = "proto::as_bytes")]
    pub config: ModelConfig,
    /// By output.
    pub labels: BTreeMap<String, Labels>,
    /// By input, what each `data_file` of a sequence's state holds.
    #[serde(default)]
    pub initial_state: BTreeMap<String, Arc<[u8]>>,
    pub worker: Option<Worker>,
    /// For a `model.py`, which may yet enable its response cache: the size of that.
    pub cache_bytes: u64,
    /// For a `model.py` that has started: the GPUs of its instances.
    #[serde(skip)]
    pub gpus: Vec<usize>,
    pub warnings: Vec<String>,
    pub refusals: Vec<String>,
}

/// Whose rules the gateway follows for a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Dialect {
    #[default]
    Triton,
    Amd,
}

impl Listing {
    pub fn of_folder(folder: &Path) -> Self {
        let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Self { name, version: 1, folder: folder.into(), ..Self::default() }
    }

    pub fn folder(&self) -> &Path {
        Path::new(&self.folder)
    }

    pub fn is_python(&self) -> bool {
        self.config.backend == "python"
    }

    /// Whether it is from a folder of Triton's, and not AMD's or no repository's.
    pub fn is_tritons(&self) -> bool {
        self.dialect == Dialect::Triton && !self.folder.is_empty()
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        add(&mut self.warnings, warning.into());
    }

    pub fn refuse(&mut self, reason: impl Into<String>) {
        add(&mut self.refusals, reason.into());
    }

    /// Fails with every reason.
    pub fn check(&self) -> Result<()> {
        if !self.refusals.is_empty() {
            fail!(ModelError, "{}", self.refusals.join(". Also: "));
        }
        Ok(())
    }
}

fn add(list: &mut Vec<String>, line: String) {
    if !list.contains(&line) {
        list.push(line);
    }
}
