//! One model, from its source to a running engine.

use std::path::Path;
use std::sync::Arc;

use pillion_protocol::{ModelInfo, Result, TensorSpec};
use serde::{Deserialize, Serialize};

use super::Inspected;
use crate::compile::{Builder, Cache, Needs, ProgramsStatus, Readiness, Recipe, Shelf, Target};
use crate::config::Settings;
use crate::engine::{Decision, Kind};
use crate::execute::{Activity, Instance, Reserves, Runner, Watchlist};
use crate::gpus::{self, Promise};

pub struct Model {
    pub runner: Runner,
    builder: Option<Builder>,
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

/// What all of a daemon's models share.
pub struct Surroundings {
    pub reader: Arc<Watchlist>,
    pub cache: Cache,
    /// Called when a model's programs have changed.
    pub on_change: Arc<dyn Fn() + Send + Sync>,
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
    /// The number of each instance's GPU.
    pub devices: Vec<usize>,
    pub programs: Option<ProgramsStatus>,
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
    pub fn new(decision: &Decision, settings: &Settings) -> Result<Self> {
        let settings = Settings { path: None, engine: None, ..settings.clone() };
        Ok(Self { digest: decision.source.digest()?, kind: decision.kind, settings })
    }
}

impl Model {
    pub(super) fn start(
        name: String,
        path: &Path,
        inspected: &Inspected,
        identity: Identity,
        around: &Surroundings,
    ) -> Result<Self> {
        let Inspected { decision, settings, findings } = inspected;
        let (instances, promises) = open_instances(decision, settings)?;
        let plan = inspected.plan(instances[0].model.signature());
        let mut info = inspected.describe(name.clone(), &plan);
        info.fingerprint = u64::from_le_bytes(identity.digest.as_bytes().as_chunks().0[0]).max(1);

        let (mut reserves, mut builder) = (Reserves::default(), None);
        if decision.is_to_compile() {
            let has_cpu = settings.fallback && findings.runs_on_cpu;
            reserves.cpu = has_cpu
                .then(|| Kind::Onnxruntime.open_with(&decision.source, None, settings))
                .transpose()?;
            let needs = Needs {
                may_fall_back: settings.fallback,
                has_cpu,
                may_stay_on_cpu: has_cpu && decision.is_open,
            };
            let target = Target {
                name,
                recipe: Recipe::new(
                    &decision.source,
                    identity.digest,
                    settings,
                    around.cache.clone(),
                )?,
                instances: instances
                    .iter()
                    .map(|instance| (instance.model.clone(), instance.gpu))
                    .collect(),
                program_memory: settings.program_memory,
                promises,
                on_change: around.on_change.clone(),
            };
            builder = Some(Builder::start(
                target,
                reserves.shelf.insert(Shelf::new(plan.programs(), needs)).clone(),
            )?);
        }
        let status = ModelStatus {
            path: Some(path.to_string_lossy().into_owned()),
            engine: Some(info.engine.clone()),
            inputs: info.inputs.iter().map(PortStatus::from).collect(),
            outputs: info.outputs.iter().map(PortStatus::from).collect(),
            instances: instances.len(),
            devices: instances
                .iter()
                .filter_map(|instance| Some(instance.gpu?.description().ordinal))
                .collect(),
            max_batch: info.max_batch,
            max_wait_us: settings.max_wait.as_micros() as u64,
            pad: inspected
                .padding()
                .map(|pad| PadStatus { axis: pad.axis, buckets: pad.buckets.clone() }),
            notes: info.notes.clone(),
            ..ModelStatus::default()
        };
        let runner = Runner::start(&instances, &reserves, plan, settings.max_wait, &around.reader)?;
        Ok(Self { runner, builder, identity, info, status })
    }

    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    pub(super) fn readiness(&self) -> Readiness {
        self.shelf().map_or(Readiness::Ready, Shelf::readiness)
    }

    pub(super) fn progress(&self) -> Option<String> {
        self.shelf()?.progress()
    }

    pub(super) fn status(&self) -> ModelStatus {
        let (progress, programs) = (self.progress(), self.shelf().map(Shelf::status));
        ModelStatus { activity: self.runner.activity(), progress, programs, ..self.status.clone() }
    }

    fn shelf(&self) -> Option<&Shelf> {
        Some(&self.builder.as_ref()?.shelf)
    }
}

/// At least one.
fn open_instances(
    decision: &Decision,
    settings: &Settings,
) -> Result<(Vec<Instance>, Vec<Promise>)> {
    let (Decision { source, kind, gpus, .. }, count) =
        (decision, settings.instances.map(|count| count.0));
    let open = |gpu| Ok(Instance { model: kind.open_with(source, gpu, settings)?, gpu });
    let promises = gpus::place(gpus, count, source.weight_bytes())?;
    let instances = match kind {
        _ if !promises.is_empty() => {
            promises.iter().map(|promise| open(Some(promise.gpu))).collect::<Result<_>>()?
        }
        Kind::MigraphxRef => (0..count.unwrap_or(1)).map(|_| open(None)).collect::<Result<_>>()?,
        // These can run one copy of the weights on several threads.
        _ => vec![open(None)?; count.unwrap_or(1)],
    };
    Ok((instances, promises))
}

impl From<&TensorSpec> for PortStatus {
    fn from(spec: &TensorSpec) -> Self {
        let dtype = spec.dtype.map(|dtype| dtype.name().to_owned());
        Self { name: spec.name.clone(), dtype, shape: spec.shape.clone() }
    }
}
