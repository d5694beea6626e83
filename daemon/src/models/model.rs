//! One model, from its source to a running engine.

use std::path::Path;
use std::sync::Arc;

use pillion_protocol::{ModelInfo, Result, TensorSpec, printable};
use serde::{Deserialize, Serialize};

use super::trial::{self, Findings};
use crate::config::Settings;
use crate::engine::{Kind, Source};
use crate::execute::{Activity, Padding, Plan, Runner, Watchlist};
use crate::tensor::signature::{Port, Signature};

pub struct Model {
    pub runner: Runner,
    pub(super) identity: Identity,
    info: ModelInfo,
    status: ModelStatus,
}

/// Two loads that agree in this give the same model.
#[derive(PartialEq)]
pub struct Identity {
    digest: blake3::Hash,
    kind: Kind,
    settings: Settings,
}

/// A model that has passed its trial.
pub struct Inspected {
    kind: Kind,
    settings: Settings,
    findings: Findings,
}

/// A model in `pillion status --json`. Fields are only ever added.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelStatus {
    pub name: String,
    /// `loading`, `ready` or `failed`.
    pub state: String,
    pub progress: Option<String>,
    pub error: Option<String>,
    pub path: Option<String>,
    pub engine: Option<String>,
    pub inputs: Vec<PortStatus>,
    pub outputs: Vec<PortStatus>,
    pub instances: usize,
    pub max_batch: Option<u32>,
    pub max_wait_us: u64,
    pub pad: Option<PadStatus>,
    pub notes: Vec<String>,
    #[serde(flatten)]
    pub activity: Activity,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PortStatus {
    pub name: String,
    pub dtype: Option<String>,
    pub shape: Option<Vec<i64>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PadStatus {
    pub axis: usize,
    pub buckets: Vec<usize>,
}

impl Identity {
    pub fn new(source: &Source, kind: Kind, settings: &Settings) -> Result<Self> {
        let settings = Settings { path: None, engine: None, ..settings.clone() };
        Ok(Self { digest: source.digest()?, kind, settings })
    }
}

impl Inspected {
    pub fn new(
        source: &Source,
        kind: Kind,
        settings: &Settings,
        progress: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let no_free_axes = Signature::default();
        let declared = source.facts().map_or(&no_free_axes, |facts| &facts.signature);
        let padding = settings.pad.as_ref().map(|pad| pad.resolve(declared)).transpose()?;
        let mut findings = match source.file() {
            Some(file) => trial::run(file, kind, padding, progress)?,
            // Each row of a built-in model's answer is that row of its input.
            None => Findings { batching: Ok(()), padding: None },
        };
        if !settings.batch {
            findings.batching = Err("the setting `batch` is false".into());
        }
        Ok(Self { kind, settings: settings.clone(), findings })
    }

    pub fn padding(&self) -> Option<&Padding> {
        self.findings.padding.as_ref()?.as_ref().ok()
    }

    pub fn describe(&self, name: String, signature: &Signature) -> ModelInfo {
        let Findings { batching, padding } = &self.findings;
        let unbatched = batching.as_ref().err().map(|reason| format!("not batched: {reason}"));
        let unpadded = padding.iter().filter_map(|padding| padding.as_ref().err());
        let notes =
            unbatched.into_iter().chain(unpadded.map(|reason| format!("not padded: {reason}")));
        let mut info = ModelInfo::default();
        info.name = name;
        info.engine = self.kind.name().into();
        info.inputs = signature.inputs.iter().map(Port::spec).collect();
        info.outputs = signature.outputs.iter().map(Port::spec).collect();
        info.max_batch = batching.is_ok().then_some(self.settings.max_batch.0 as u32);
        info.notes = notes.map(|note| printable(&note)).collect();
        info
    }

    pub(super) fn start(
        self,
        name: String,
        path: &Path,
        source: &Source,
        identity: Identity,
        reader: &Arc<Watchlist>,
    ) -> Result<Model> {
        let opened = self.kind.open(source)?;
        let info = self.describe(name, opened.signature());
        let plan = Plan {
            signature: Arc::new(opened.signature().clone()),
            max_batch: info.max_batch.map(|rows| rows as usize),
            padding: self.padding().cloned(),
            static_shapes: opened.has_static_shapes(),
        };
        let Settings { max_wait, instances, .. } = self.settings;
        let status = ModelStatus {
            path: Some(path.to_string_lossy().into_owned()),
            engine: Some(info.engine.clone()),
            inputs: info.inputs.iter().map(PortStatus::from).collect(),
            outputs: info.outputs.iter().map(PortStatus::from).collect(),
            instances: instances.0,
            max_batch: info.max_batch,
            max_wait_us: max_wait.as_micros() as u64,
            pad: self
                .padding()
                .map(|pad| PadStatus { axis: pad.axis, buckets: pad.buckets.clone() }),
            notes: info.notes.clone(),
            ..ModelStatus::default()
        };
        Ok(Model {
            runner: Runner::start(&opened, plan, max_wait, instances.0, reader)?,
            identity,
            info,
            status,
        })
    }
}

impl Model {
    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    pub(super) fn status(&self) -> ModelStatus {
        ModelStatus { activity: self.runner.activity(), ..self.status.clone() }
    }
}

impl From<&TensorSpec> for PortStatus {
    fn from(spec: &TensorSpec) -> Self {
        let dtype = spec.dtype.map(|dtype| dtype.name().to_owned());
        Self { name: spec.name.clone(), dtype, shape: spec.shape.clone() }
    }
}
