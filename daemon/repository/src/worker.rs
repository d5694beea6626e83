//! AMD Inference Server's workers, which a client loads with parameters.

use std::fs::File;
use std::path::{self, Component, Path, PathBuf};

use pillion_access::{Credentials, Mode, open_as};
use pillion_protocol::{Error, Result, error, fail};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(super) const MIGRAPHX: &str = "migraphx";
pub(super) const DEFAULT_BATCH: i64 = 64;

/// The workers that we lack, and what they run.
const LACKING: [(&str, &str); 5] = [
    ("tfzendnn", "TensorFlow"),
    ("ptzendnn", "TorchScript"),
    ("cplusplus", "C++"),
    ("xmodel", "FPGA"),
    ("rocal", "rocAL"),
];

/// Loads that agree in all but `instances` and `folders` share an endpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Worker {
    model: PathBuf,
    batch: i64,
    wait_ms: Option<i64>,
    /// We always fill a short batch up, so it only tells endpoints apart.
    pads: bool,
    pub instances: usize,
    /// The real paths that all of its files must lie below.
    folders: Vec<PathBuf>,
}

impl Worker {
    /// With whether it may share an instance with an earlier load. It must be in one of `folders`.
    pub fn new(
        name: &str,
        parameters: &Map<String, Value>,
        folders: &[PathBuf],
    ) -> Result<(Self, bool)> {
        if !name.eq_ignore_ascii_case(MIGRAPHX) {
            fail!(InvalidRequest, "{}", lacking(&name.to_lowercase()));
        }
        let (mut model, mut batch, mut wait_ms, mut pads, mut shares) =
            (None, DEFAULT_BATCH, None, true, true);
        for (key, value) in parameters {
            match (&**key, value, value.as_f64()) {
                ("model", Value::String(path), _) => model = path::absolute(path).ok(),
                ("batch", _, Some(rows)) if rows.fract() == 0.0 => batch = rows as i64,
                ("timeout", _, Some(time)) => wait_ms = Some(time as i64),
                ("pad_batch", &Value::Bool(is_on), _) => pads = is_on,
                ("share", &Value::Bool(is_on), _) => shares = is_on,
                ("next", ..) => fail!(
                    InvalidRequest,
                    "`next` is not supported; chain the models in a config.toml or a pipeline"
                ),
                _ => fail!(
                    InvalidRequest,
                    "the worker takes `model` (a path), `batch` and `timeout` (numbers), and \
                     `pad_batch` and `share` (bools); got {key:?} = {value}"
                ),
            }
        }
        let model = model.ok_or_else(|| {
            error!(InvalidRequest, "the worker needs `model`, a path on the server")
        })?;
        let real: Vec<_> = folders.iter().filter_map(|it| it.canonicalize().ok()).collect();
        let named = folders.iter().filter_map(|it| path::absolute(it).ok());
        // By its name alone, so that a refusal tells nothing of what exists elsewhere.
        let holds = |folder: PathBuf| {
            let below = model.parent().and_then(|parent| parent.strip_prefix(folder).ok());
            below.is_some_and(|below| below.components().all(|it| it != Component::ParentDir))
        };
        if model.file_name().is_none() || !named.chain(real.clone()).any(holds) {
            return Err(out_of_bounds(&model));
        }
        Ok((Self { model, batch, wait_ms, pads, instances: 1, folders: real }, shares))
    }

    /// One of its files, if that lies in its folders once all links are followed.
    pub fn open(&self, path: &Path) -> Result<File> {
        let is_inside = |real: &PathBuf| self.folders.iter().any(|it| real.starts_with(it));
        let real = path.canonicalize().ok().filter(is_inside);
        // This follows no link that has been made since, and root's rights leave only the daemon's.
        let root = Credentials::default();
        real.and_then(|real| open_as(&root, &real, Mode::Read)).ok_or_else(|| out_of_bounds(path))
    }

    pub fn is_like(&self, other: &Self) -> bool {
        *self == Self { instances: self.instances, folders: self.folders.clone(), ..other.clone() }
    }

    /// In the order in which they are given out.
    pub fn endpoints() -> impl Iterator<Item = String> {
        std::iter::once(MIGRAPHX.into()).chain((0..).map(|number| format!("{MIGRAPHX}-{number}")))
    }

    pub(super) fn file(&self) -> PathBuf {
        file_for(&self.model, self.batch)
    }

    pub(super) fn settings(&self) -> toml::Table {
        let mut table = toml::Table::from_iter([("max_batch".into(), self.batch.into())]);
        table.extend(self.wait_ms.map(|time| ("max_wait".into(), format!("{time}ms").into())));
        if self.instances > 1 {
            table.insert("instances".into(), (self.instances as i64).into());
        }
        table
    }
}

fn out_of_bounds(path: &Path) -> Error {
    error!(
        PermissionDenied,
        "a worker reads only files that lie in a repository or in `worker_folders` under \
         [gateway], and {path:?} is no such file"
    )
}

/// The program that AMD's server saved for this batch size, or else the ONNX file.
pub(super) fn file_for(model: &Path, batch: i64) -> PathBuf {
    let mut saved = model.with_extension("").into_os_string();
    saved.push(format!("_b{batch}.mxr"));
    let found = [saved.into(), model.with_extension("onnx")].into_iter().find(|it| it.is_file());
    found.unwrap_or_else(|| model.to_owned())
}

pub(super) fn lacking(worker: &str) -> String {
    let known = LACKING.iter().find(|(name, _)| *name == worker);
    let what = known.map_or(format!("{worker:?}"), |(_, what)| what.to_string());
    format!(
        "pillion has no {what} worker; export the model to ONNX for the migraphx worker, or run it \
         in a provider (docs/pipelines.md)"
    )
}
