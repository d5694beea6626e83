//! One model, from its source to a running engine.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use pillion_config::{RUN_TIMEOUT, Settings};
use pillion_engine::samples;
use pillion_memory::device::Gpu;
use pillion_protocol::{Error, ModelInfo, Result};
use pillion_repository::Listing;
use pillion_runtime::alarm;
use pillion_runtime::completions::Completions;
use pillion_runtime::crash_record::Recorder;
use pillion_runtime::execute::{Devices, Instance, Label, PollGroup, Reserves, Runner};
use pillion_runtime::gpu_load::Promise;
use pillion_runtime::observe::{Activity, ModelStatus, PadStatus, why_not_batching};
use pillion_runtime::programs::{Needs, ProgramTable, Readiness};
use pillion_runtime::request::Shared;
use pillion_tensor::signature::{Port, Signature, fingerprint};

use super::files::PrivateFolder;
use super::reshape::Reshaping;
use super::{Decision, Inspected, Origin, Surroundings, replaced};
use crate::backends::Kind;
use crate::compile::{Builder, Recipe, Target};

pub struct Model {
    pub runner: Runner,
    reshaping: Option<Arc<Reshaping>>,
    builder: Option<Builder>,
    _folder: Option<PrivateFolder>,
    pub(super) identity: Identity,
    pub(super) origin: Origin,
    /// Not that of its identity, if that one refused it.
    pub(super) engine: Kind,
    info: ModelInfo,
    status: ModelStatus,
    weights: Weights,
    /// Present while it has no engines, and true once it has been called to wake.
    sleep: Option<AtomicBool>,
}

#[derive(Default)]
struct Weights {
    bytes: usize,
    /// Those outside compiled programs.
    copies: usize,
}

/// Two loads that agree in this give the same model.
#[derive(Clone, PartialEq)]
pub struct Identity {
    pub digest: [u8; 32],
    pub kind: Kind,
    pub settings: Settings,
    listing: Option<Arc<Listing>>,
}

pub(super) struct Start {
    pub name: String,
    pub origin: Origin,
    pub identity: Identity,
    /// Holds its files.
    pub folder: Option<PrivateFolder>,
    /// Called when its programs have changed.
    pub on_change: Arc<dyn Fn() + Send + Sync>,
}

impl Identity {
    pub fn new(
        decision: &Decision,
        settings: &Settings,
        listing: Option<Arc<Listing>>,
    ) -> Result<Self> {
        let settings =
            Settings { path: None, engine: None, text: String::new(), ..settings.clone() };
        Ok(Self {
            digest: decision.source.digest()?.into(),
            kind: decision.kind,
            settings,
            listing,
        })
    }

    /// Of its content, and of the settings that decide how that is computed.
    pub fn fingerprint(&self) -> u64 {
        let Settings { onnxruntime, precision, .. } = &self.settings;
        if *onnxruntime == Default::default() && precision.is_none() {
            return fingerprint(&self.digest);
        }
        let settings = format!("{onnxruntime:?} {precision:?}");
        fingerprint(blake3::keyed_hash(&self.digest, settings.as_bytes()).as_bytes())
    }
}

impl Model {
    pub(super) fn start(
        start: Start,
        inspected: &Inspected,
        around: &Surroundings,
    ) -> Result<Self> {
        let Start { name, origin, identity, folder, on_change } = start;
        let Inspected { decision, settings, listing, findings } = inspected;
        let recorder = Recorder::new(&name, identity.fingerprint());
        recorder.begin(std::iter::empty());
        let (instances, promises) = open_instances(inspected)?;
        let plan = inspected.plan(instances[0].model.signature())?;
        let mut info = inspected.describe(name.clone(), &plan);
        info.fingerprint = identity.fingerprint();
        let reshape =
            |it: &Arc<Listing>| Reshaping::new(&it.config, &plan.signature, &around.devices);
        let reshaping = listing.as_ref().map(reshape).transpose()?.flatten();
        if let Some(Reshaping { outer, .. }) = reshaping.as_deref() {
            info.inputs = outer.inputs.iter().map(Port::spec).collect();
            info.outputs = outer.outputs.iter().map(Port::spec).collect();
        }

        let (mut reserves, mut builder) = (Reserves::default(), None);
        if decision.is_to_compile() {
            let has_cpu = settings.fallback && findings.runs_on_cpu;
            reserves.cpu = has_cpu
                .then(|| Kind::Onnxruntime.load(&decision.source, None, settings.engine_options()))
                .transpose()?;
            let needs = Needs {
                may_fall_back: settings.fallback,
                has_cpu,
                may_stay_on_cpu: has_cpu && decision.is_open,
            };
            let target = Target {
                name: name.clone(),
                fingerprint: info.fingerprint,
                warms_up: settings.warm_up,
                recipe: Recipe::new(
                    &decision.source,
                    identity.digest.into(),
                    settings,
                    around.cache.clone(),
                )?,
                instances: instances
                    .iter()
                    .map(|instance| (instance.model.clone(), instance.gpu))
                    .collect(),
                program_memory: settings.program_memory,
                promises,
                on_change,
            };
            builder = Some(Builder::start(
                target,
                reserves.programs.insert(ProgramTable::new(plan.programs(), needs)).clone(),
            )?);
        }
        let status = ModelStatus {
            path: Some(origin.path.to_string_lossy().into_owned()),
            instances: instances.len(),
            devices: instances
                .iter()
                .filter_map(|instance| Some(instance.gpu?.description().ordinal))
                .collect(),
            max_wait_us: settings.max_wait.unwrap_or_default().as_micros() as u64,
            pad: inspected
                .padding()
                .map(|pad| PadStatus { axis: pad.axis, buckets: pad.buckets.clone() }),
            ..ModelStatus::of(&info)
        };
        let copies = match decision.kind {
            _ if builder.is_some() => usize::from(reserves.cpu.is_some()),
            Kind::Onnxruntime => 1,
            _ => instances.len(),
        };
        let weights = Weights { bytes: decision.source.weight_bytes(), copies };
        // Each compiled program is run as it is installed, and `ref` is too slow to be worth it.
        let warms_up = settings.warm_up && builder.is_none() && decision.kind != Kind::MigraphxRef;
        let sample = findings
            .sample
            .filter(|_| warms_up && !plan.has_fixed_rows)
            .and_then(|at| samples::nth(&plan.signature, at));
        let Settings { max_wait, latency_target, .. } = *settings;
        let run_timeout = settings.run_timeout.or(Some(RUN_TIMEOUT));
        let label = Label {
            name,
            fingerprint: info.fingerprint,
            max_wait,
            latency_target,
            run_timeout,
            threads: pillion_engine_ort::threads(),
        };
        let runner = Runner::start(&instances, &reserves, plan, label, sample, &around.devices)?;
        Ok(Self {
            runner,
            reshaping,
            builder,
            _folder: folder,
            identity,
            origin,
            engine: decision.kind,
            info,
            status,
            weights,
            sleep: None,
        })
    }

    /// The same model with no engines. It takes requests, and holds them for its successor.
    pub(super) fn asleep(&self, devices: &Devices) -> Result<Self> {
        Ok(Self {
            runner: self.runner.waiting_room(devices)?,
            reshaping: self.reshaping.clone(),
            builder: None,
            _folder: None,
            identity: self.identity.clone(),
            origin: self.origin.clone(),
            engine: self.engine,
            info: self.info.clone(),
            status: self.status.clone(),
            weights: Weights::default(),
            sleep: Some(AtomicBool::new(false)),
        })
    }

    /// From now on it is loaded again from `origin`, which has the same content.
    pub(super) fn adopt(&mut self, origin: Origin) {
        self.status.path = Some(origin.path.to_string_lossy().into_owned());
        let (fingerprint, known) = (self.origin.fingerprint, self.origin.known.take());
        self.origin = Origin { fingerprint, known, ..origin };
    }

    pub(super) fn is_asleep(&self) -> bool {
        self.sleep.is_some()
    }

    /// Whether the caller is the one to have it woken.
    pub(super) fn take_wake_call(&self) -> bool {
        self.sleep.as_ref().is_some_and(|was_called| !was_called.swap(true, SeqCst))
    }

    /// Fails the requests that it holds. The next one tries again.
    pub(super) fn fail_to_wake(&self, error: &Error) {
        if let Some(was_called) = &self.sleep {
            was_called.store(false, SeqCst);
            let held = self.runner.withdraw_all().into_iter();
            alarm::deliver_elsewhere(|done| held.for_each(|it| it.reject(error.clone(), done)));
        }
    }

    /// Passes on the requests that it holds, unless they would not have gone to `successor`.
    pub(super) fn hand_over(&self, successor: &Self) {
        let takes_the_same = self.runner.plan().signature == successor.runner.plan().signature;
        let is_the_same = self.info.fingerprint == successor.info.fingerprint;
        alarm::deliver_elsewhere(|done| {
            for request in self.runner.withdraw_all() {
                match takes_the_same && (is_the_same || !request.ticket.is_pinned) {
                    true => _ = successor.runner.submit(request, done),
                    false => request.reject(replaced(&self.info.name), done),
                }
            }
        });
    }

    /// As its callers see it.
    pub(super) fn signature(&self) -> &Arc<Signature> {
        self.reshaping.as_ref().map_or(&self.runner.plan().signature, |it| &it.outer)
    }

    /// Gives the poll group of the threads that will run it.
    pub(super) fn submit(&self, request: Shared, done: &mut Completions) -> &Arc<PollGroup> {
        match &self.reshaping {
            Some(reshaping) => reshaping.submit(request, &self.runner, done),
            None => self.runner.submit(request, done),
        }
    }

    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    pub(super) fn has_programs(&self) -> bool {
        self.shelf().is_some_and(|shelf| shelf.bytes().is_some())
    }

    /// An estimate, from its weights and programs.
    pub(super) fn memory_bytes(&self) -> usize {
        let Weights { bytes, copies } = self.weights;
        let programs = self.shelf().map_or(0, |shelf| shelf.bytes().unwrap_or(0).max(bytes));
        bytes * copies + programs * self.status.instances
    }

    /// One that `has_to_match` a model with programs is not ready while fallbacks would answer.
    pub(super) fn readiness(&self, has_to_match: bool) -> Readiness {
        self.shelf().map_or(Readiness::Ready, |shelf| shelf.readiness(!has_to_match))
    }

    pub(super) fn progress(&self) -> Option<String> {
        self.shelf()?.progress()
    }

    pub(super) fn status(&self) -> ModelStatus {
        let queues = self.runner.counts();
        ModelStatus {
            progress: self.progress(),
            programs: self.shelf().map(ProgramTable::status),
            replay: self.runner.replay_status(),
            not_batching: self.info.max_batch.and_then(|_| why_not_batching(&queues)),
            memory_bytes: self.memory_bytes(),
            activity: Activity::of(&queues),
            queues,
            ..self.status.clone()
        }
    }

    fn shelf(&self) -> Option<&ProgramTable> {
        Some(&self.builder.as_ref()?.shelf)
    }
}

/// At least one.
fn open_instances(inspected: &Inspected) -> Result<(Vec<Instance>, Vec<Promise>)> {
    let Decision { source, kind, gpus, .. } = &inspected.decision;
    let count = inspected.settings.instances.map(|count| count.0);
    let open = |gpu: Option<Gpu>| {
        let graph_memory =
            gpu.and_then(|gpu| inspected.settings.graph_memory(gpu.description().memory));
        Ok(Instance { model: inspected.open(gpu)?, gpu, graph_memory })
    };
    let promises = pillion_runtime::gpu_load::place(gpus, count, source.weight_bytes())?;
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
