//! Starts the processes that run a Triton `model.py`, which are `pillion._triton` in the Python
//! client. Each gets its task in a variable, and reports once, on the pipe that is its standard input.

use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

use itertools::Itertools;
use pillion_memory::device::Description;
use pillion_protocol::{Result, error, fail};
use pillion_repository::proto::instance_group::Kind;
use pillion_repository::proto::{self, ModelConfig};
use pillion_repository::{Listing, with_defaults};
use serde::Deserialize;
use serde_json::json;

use super::launch::{Launcher, Processes};
use crate::gpus;

const ONLY_ON_THE_HOST: &str = "FORCE_CPU_ONLY_INPUT_TENSORS";
const INSTANCES: usize = 64;
const REPORT_BYTES: u64 = 1 << 20;
/// The kernel takes no longer variable.
const TASK_BYTES: usize = 127 << 10;
/// Like `-m`, but that would import from the working folder, which may be another user's.
const START: &str = "import sys; sys.path[:] = filter(None, sys.path); import runpy; \
                     runpy.run_module('pillion._triton', run_name='__main__', alter_sys=True)";

/// No process offers the model before this is dropped.
pub struct Reports {
    written: ModelConfig,
    python: PathBuf,
    pipes: Vec<PipeReader>,
}

struct Place {
    /// Its name.
    instance: String,
    kind: Kind,
    gpu: Option<i32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Report {
    /// The fields of its configuration that `auto_complete_config` may change.
    Config(serde_json::Map<String, serde_json::Value>),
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
    let config = with_defaults(listing.config.clone(), &gpus_for(&listing.config));
    let places = places(&config)?;
    let inputs_on = gpu_of_inputs(&config, &places);
    for Place { instance, kind, gpu } in places {
        let task = json!({
            "offer": name,
            "name": listing.name,
            "version": listing.version,
            "folder": listing.folder().to_string_lossy(),
            "file": file.to_string_lossy(),
            "config": proto::to_json(&config),
            "kind": kind.as_str_name().trim_start_matches("KIND_"),
            "device_id": gpu.unwrap_or(0),
            "gpu_api": gpu.and_then(describe).map(|it| it.api.name()),
            "inputs_on": inputs_on,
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
    Ok((launcher.keep(name, commands), Reports { written: listing.config.clone(), python, pipes }))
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

/// As in Triton, a group that is not for the CPU is on every GPU. This may load a driver.
pub fn gpus_for(config: &ModelConfig) -> Vec<usize> {
    let groups = &config.instance_group;
    if !groups.is_empty() && groups.iter().all(|it| matches!(it.kind(), Kind::Cpu | Kind::Model)) {
        return Vec::new();
    }
    gpus::of_any_api().unwrap_or_default().iter().map(|gpu| gpu.description().ordinal).collect()
}

/// `config` must have its defaults.
fn places(config: &ModelConfig) -> Result<Vec<Place>> {
    let mut places = Vec::new();
    for group in &config.instance_group {
        let devices = match group.kind() {
            Kind::Gpu if group.gpus.is_empty() => fail!(
                ModelError,
                "`instance_group` asks for a GPU, and the daemon has none; use KIND_CPU"
            ),
            Kind::Gpu => group.gpus.iter().copied().map(Some).collect(),
            _ => vec![None],
        };
        for (number, gpu) in (0..group.count).cartesian_product(devices) {
            if places.len() == INSTANCES {
                fail!(ModelError, "a model.py has at most {INSTANCES} instances");
            }
            let instance = format!("{}_{number}", group.name);
            places.push(Place { instance, kind: group.kind(), gpu });
        }
    }
    Ok(places)
}

/// By its name. All who offer one model must take their inputs on the same device.
fn gpu_of_inputs(config: &ModelConfig, places: &[Place]) -> Option<String> {
    config.parameters.get(ONLY_ON_THE_HOST).filter(|it| it.string_value == "no")?;
    let Ok(ordinal) = places.iter().map(|place| place.gpu).all_equal_value() else {
        tracing::warn!(
            model = config.name,
            "its inputs come on the host, as its instances are on several devices; name one in `gpus`"
        );
        return None;
    };
    describe(ordinal?).map(|gpu| format!("{}:{}", gpu.api.name(), gpu.pci))
}

fn describe(ordinal: i32) -> Option<&'static Description> {
    let mut all = gpus::of_any_api().ok()?.iter().map(|gpu| gpu.description());
    all.find(|it| Ok(it.ordinal) == ordinal.try_into())
}

impl Reports {
    /// Blocks until all have started. Gives the configuration as the model has completed it.
    pub fn read(&self) -> Result<ModelConfig> {
        let mut completed = proto::to_json(&self.written);
        for pipe in &self.pipes {
            let mut line = String::new();
            let _ = BufReader::new(pipe.take(REPORT_BYTES)).read_line(&mut line);
            match serde_json::from_str(&line) {
                Ok(Report::Config(fields)) => {
                    fields.into_iter().for_each(|(key, value)| completed[key] = value)
                }
                Ok(Report::Error(message)) => fail!(ModelError, "{message}"),
                Err(_) => fail!(
                    ModelError,
                    "{:?} ended before the model had started; see the log. It needs the pillion \
                     package, and `python` in pillion.toml names another",
                    self.python
                ),
            }
        }
        proto::from_json(completed)
            .map_err(|cause| error!(ModelError, "`auto_complete_config`: {cause}"))
    }
}
