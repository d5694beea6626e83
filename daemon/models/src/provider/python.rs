//! Starts the processes that run a Triton `model.py`, which are `pillion._triton` in the Python
//! client. Each gets its task in a variable, and reports once, on the pipe that is its standard input.

use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

use pillion_protocol::{Result, error, fail};
use pillion_repository::Listing;
use pillion_repository::proto::instance_group::Kind;
use pillion_repository::proto::{self, ModelConfig};
use serde::Deserialize;
use serde_json::json;

use super::launch::{Launcher, Processes};
use crate::gpus;

const INSTANCES: usize = 64;
const REPORT_BYTES: u64 = 1 << 20;
/// The kernel takes no longer variable.
const TASK_BYTES: usize = 127 << 10;
/// Like `-m`, but that would import from the working folder, which may be another user's.
const START: &str = "import sys; sys.path[:] = filter(None, sys.path); import runpy; \
                     runpy.run_module('pillion._triton', run_name='__main__', alter_sys=True)";

/// No process offers the model before this is dropped.
pub struct Reports {
    python: PathBuf,
    pipes: Vec<PipeReader>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Report {
    Config(serde_json::Value),
    Error(String),
}

pub fn start(
    launcher: &Launcher,
    name: &str,
    file: &Path,
    listing: &Listing,
) -> Result<(Processes, Reports)> {
    let python = match listing.config.parameters.get("EXECUTION_ENV_PATH") {
        Some(path) => environment(&path.string_value, listing.folder())?,
        None => launcher.python(),
    };
    let (mut commands, mut pipes) = (Vec::new(), Vec::new());
    for (instance, gpu) in places(&listing.config)?.into_iter().enumerate() {
        let task = json!({
            "offer": name,
            "name": listing.name,
            "version": listing.version,
            "folder": listing.folder().to_string_lossy(),
            "file": file.to_string_lossy(),
            "config": proto::to_json(&listing.config),
            "kind": if gpu.is_some() { "GPU" } else { "CPU" },
            "device_id": gpu.unwrap_or(0),
            "instance": instance,
            "cache_bytes": listing.cache_bytes,
        });
        let task = task.to_string();
        if task.len() > TASK_BYTES {
            fail!(ModelError, "its configuration is over {TASK_BYTES} bytes as JSON");
        }
        let (reader, writer) =
            io::pipe().map_err(|cause| error!(Overloaded, "cannot make a pipe: {cause}"))?;
        let mut command = Command::new(&python);
        command.args(["-c", START]).env("PILLION_TRITON_MODEL", task).stdin(writer);
        commands.push(command);
        pipes.push(reader);
    }
    Ok((launcher.keep(name, commands), Reports { python, pipes }))
}

fn environment(written: &str, folder: &Path) -> Result<PathBuf> {
    let path = folder.join(written.replace("$$TRITON_MODEL_DIRECTORY", &folder.to_string_lossy()));
    Some(path.join("bin/python")).filter(|python| python.exists()).ok_or_else(|| {
        error!(
            ModelError,
            "`EXECUTION_ENV_PATH` {path:?} has no bin/python; unpack it, and install pillion there"
        )
    })
}

/// For each instance, its GPU. As in Triton, a group that is not for the CPU is on every GPU.
fn places(config: &ModelConfig) -> Result<Vec<Option<usize>>> {
    let (mut places, only) = (Vec::new(), [Default::default()]);
    for group in if config.instance_group.is_empty() { &only } else { &config.instance_group[..] } {
        let gpus = match group.kind() {
            Kind::Cpu | Kind::Model => &[],
            Kind::Gpu | Kind::Auto => gpus::of_any_api().unwrap_or_default(),
        };
        let gpus = gpus.iter().map(|gpu| Some(gpu.description().ordinal));
        let devices: Vec<_> = gpus.clone().chain((gpus.len() == 0).then_some(None)).collect();
        if group.kind() == Kind::Gpu && devices == [None] {
            fail!(
                ModelError,
                "`instance_group` asks for a GPU, and the daemon has none; use KIND_CPU"
            );
        }
        places.extend(devices.repeat((group.count.max(1) as usize).min(INSTANCES + 1)));
        if places.len() > INSTANCES {
            fail!(ModelError, "a model.py has at most {INSTANCES} instances");
        }
    }
    Ok(places)
}

impl Reports {
    /// Blocks until all have started. Gives the configuration as the model has completed it.
    pub fn read(&self) -> Result<ModelConfig> {
        let mut completed = serde_json::Value::Null;
        for pipe in &self.pipes {
            let mut line = String::new();
            let _ = BufReader::new(pipe.take(REPORT_BYTES)).read_line(&mut line);
            completed = match serde_json::from_str(&line) {
                Ok(Report::Config(config)) => config,
                Ok(Report::Error(message)) => fail!(ModelError, "{message}"),
                Err(_) => fail!(
                    ModelError,
                    "{:?} ended before the model had started; see the log. It needs the pillion \
                     package, and `python` in pillion.toml names another",
                    self.python
                ),
            };
        }
        proto::from_json(completed)
            .map_err(|cause| error!(ModelError, "`auto_complete_config`: {cause}"))
    }
}
