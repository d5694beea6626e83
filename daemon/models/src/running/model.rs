//! One model's instances, programs and threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use pillion_config::{RUN_TIMEOUT, Settings};
use pillion_engine::samples;
use pillion_memory::device::Gpu;
use pillion_protocol::{Error, ModelInfo, Result, error};
use pillion_repository::Listing;
use pillion_runtime::completions::Completions;
use pillion_runtime::crash_record::Recorder;
use pillion_runtime::execute::{Devices, FallbackEngines, Instance, Label, PollGroup, Runner};
use pillion_runtime::gpu_load::Reservation;
use pillion_runtime::observe::{ModelStatus, PadStatus};
use pillion_runtime::programs::{Fallbacks, ProgramTable};
use pillion_runtime::request::Shared;
use pillion_runtime::{alarm, gpu_load};
use pillion_tensor::signature::{Port, Signature, fingerprint};

use super::reshape::Reshaping;
use crate::backends::Engine;
use crate::compile::{Builder, BuilderThread, Recipe};
use crate::files::PrivateFolder;
use crate::inspect::{Decision, Inspected};
use crate::options;
use crate::origin::Origin;
use crate::services::Services;

pub struct Model {
    pub runner: Runner,
    reshaping: Option<Arc<Reshaping>>,
    builder: Option<BuilderThread>,
    folder: Option<PrivateFolder>,
    pub identity: Identity,
    pub origin: Origin,
    pub info: ModelInfo,
    /// The part that never changes.
    status: ModelStatus,
    weight_bytes: usize,
    /// Those outside compiled programs.
    weight_copies: usize,
    /// Present while it has no engines, and true once it has been called to wake.
    sleep: Option<AtomicBool>,
}

/// Two loads that agree in this give the same model.
#[derive(PartialEq)]
pub struct Identity {
    pub digest: blake3::Hash,
    /// That of first choice, even if it has refused the model.
    pub engine: &'static str,
    pub settings: Settings,
    pub listing: Option<Arc<Listing>>,
}

/// A model that has been read.
pub struct Candidate {
    pub origin: Origin,
    pub identity: Identity,
    /// Holds its files.
    pub folder: Option<PrivateFolder>,
}

impl Identity {
    /// Of its content, and of the settings that decide how that is computed.
    pub fn fingerprint(&self) -> u64 {
        let Settings { onnxruntime, precision, .. } = &self.settings;
        if *onnxruntime == Default::default() && precision.is_none() {
            return fingerprint(self.digest.as_bytes());
        }
        let settings = format!("{onnxruntime:?} {precision:?}");
        fingerprint(blake3::keyed_hash(self.digest.as_bytes(), settings.as_bytes()).as_bytes())
    }
}

impl Model {
    /// `on_change` is called when its programs have changed.
    pub fn start(
        name: String,
        Candidate { origin, identity, folder }: Candidate,
        inspected: &Inspected,
        Services { devices, cache, .. }: &Services,
        on_change: Box<dyn Fn() + Send>,
    ) -> Result<Self> {
        let Inspected { decision, settings, listing, results } = inspected;
        let (Decision { source, engine, .. }, fingerprint) = (decision, identity.fingerprint());
        let recorder = Recorder::new(&name, fingerprint);
        recorder.begin(std::iter::empty());
        let (instances, reservations) = open_instances(inspected)?;
        let plan = inspected.plan(instances[0].model.signature())?;
        let mut info = inspected.describe(name.clone(), &plan);
        info.fingerprint = fingerprint;
        let reshape = |it: &Arc<Listing>| Reshaping::new(&it.config, &plan.signature, devices);
        let reshaping = listing.as_ref().map(reshape).transpose()?.flatten();
        if let Some(Reshaping { outer, .. }) = reshaping.as_deref() {
            info.inputs = outer.inputs.iter().map(Port::spec).collect();
            info.outputs = outer.outputs.iter().map(Port::spec).collect();
        }

        let (mut fallbacks, mut builder) = (FallbackEngines::default(), None);
        let mut weight_copies = if engine.shares_weights() { 1 } else { instances.len() };
        if decision.is_to_compile() {
            let has_cpu = settings.fallback && results.runs_on_cpu;
            let on_cpu = || Engine::CPU.load(source, None, options::for_engine(settings));
            (fallbacks.cpu, weight_copies) = (has_cpu.then(on_cpu).transpose()?, has_cpu.into());
            let may_stay_on_cpu = has_cpu && decision.is_automatic;
            let allowed = Fallbacks { are_allowed: settings.fallback, has_cpu, may_stay_on_cpu };
            let table = ProgramTable::new(plan.programs(), allowed);
            let work = Builder {
                table: fallbacks.programs.insert(table).clone(),
                name: name.clone(),
                fingerprint,
                warms_up: settings.warm_up,
                recipe: Recipe::new(inspected, identity.digest, cache.clone())?,
                instances: instances.clone(),
                program_memory: settings.program_memory,
                reservations,
                on_change,
            };
            builder = Some(work.start()?);
        }
        let Settings { max_wait, latency_target, .. } = *settings;
        let gpus = instances.iter().filter_map(|instance| instance.gpu);
        let status = ModelStatus {
            instances: instances.len(),
            devices: gpus.map(|gpu| gpu.description().ordinal).collect(),
            max_wait_us: max_wait.unwrap_or_default().as_micros() as u64,
            pad: plan.padding.clone().map(|it| PadStatus { axis: it.axis, buckets: it.buckets }),
            ..ModelStatus::of(&info)
        };
        let sample = results.sample.filter(|_| settings.warm_up && !plan.has_fixed_rows);
        let sample = sample.and_then(|at| samples::nth(&plan.signature, at));
        let (run_timeout, threads) =
            (settings.run_timeout.or(Some(RUN_TIMEOUT)), pillion_engine_ort::threads());
        let label = Label { name, fingerprint, max_wait, latency_target, run_timeout, threads };
        Ok(Self {
            runner: Runner::start(&instances, &fallbacks, plan, label, sample, devices)?,
            reshaping,
            builder,
            folder,
            identity,
            origin,
            info,
            status,
            weight_bytes: source.weight_bytes(),
            weight_copies,
            sleep: None,
        })
    }

    /// From now on it only holds requests for its successor. Gives its engines, to be dropped.
    pub fn fall_asleep(&mut self, devices: &Devices) -> Result<impl Sized + use<>> {
        let waiting_room = self.runner.waiting_room(devices)?;
        (self.sleep, self.weight_copies) = (Some(AtomicBool::new(false)), 0);
        let runner = std::mem::replace(&mut self.runner, waiting_room);
        Ok((runner, self.builder.take(), self.folder.take()))
    }

    /// From now on it is loaded again from `origin`, which has the same content.
    pub fn adopt(&mut self, origin: &Origin) {
        let (fingerprint, checked) = (self.origin.fingerprint, self.origin.checked.take());
        self.origin = Origin { fingerprint, checked, ..origin.clone() };
    }

    pub fn is_asleep(&self) -> bool {
        self.sleep.is_some()
    }

    /// Whether the caller is the one to have it woken.
    pub fn take_wake_call(&self) -> bool {
        self.sleep.as_ref().is_some_and(|was_called| !was_called.swap(true, SeqCst))
    }

    /// Fails the requests that it holds. The next one tries again.
    pub fn fail_to_wake(&self, error: &Error) {
        if let Some(was_called) = &self.sleep {
            was_called.store(false, SeqCst);
            let held = self.runner.withdraw_all().into_iter();
            alarm::deliver_elsewhere(|done| held.for_each(|it| it.reject(error.clone(), done)));
        }
    }

    /// Passes on the requests that it holds, unless they would not have gone to `successor`.
    pub fn hand_over(&self, successor: &Self) {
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
    pub fn signature(&self) -> &Arc<Signature> {
        self.reshaping.as_ref().map_or(&self.runner.plan().signature, |it| &it.outer)
    }

    /// Gives the poll group of the threads that will run it.
    pub fn submit(&self, request: Shared, done: &mut Completions) -> &Arc<PollGroup> {
        match &self.reshaping {
            Some(reshaping) => reshaping.submit(request, &self.runner, done),
            None => self.runner.submit(request, done),
        }
    }

    /// Present if each shape needs a compiled program.
    pub fn programs(&self) -> Option<&ProgramTable> {
        Some(&self.builder.as_ref()?.table)
    }

    /// An estimate, from its weights and programs.
    pub fn memory_bytes(&self) -> usize {
        let programs = self.programs().map(|it| it.bytes().unwrap_or(0).max(self.weight_bytes));
        self.weight_bytes * self.weight_copies + programs.unwrap_or(0) * self.status.instances
    }

    pub fn status(&self) -> ModelStatus {
        ModelStatus {
            path: Some(self.origin.path.to_string_lossy().into_owned()),
            progress: self.programs().and_then(ProgramTable::progress),
            programs: self.programs().map(ProgramTable::status),
            replay: self.runner.replay_status(),
            memory_bytes: self.memory_bytes(),
            queues: self.runner.counts(),
            ..self.status.clone()
        }
    }
}

/// At least one.
fn open_instances(inspected: &Inspected) -> Result<(Vec<Instance>, Vec<Reservation>)> {
    let Inspected { decision: Decision { source, engine, gpus, .. }, settings, .. } = inspected;
    let count = settings.instances.map(|count| count.0);
    let open = |gpu: Option<Gpu>| {
        let graph_memory = gpu.and_then(|gpu| settings.graph_memory(gpu.description().memory));
        Ok(Instance { model: inspected.open(gpu)?, gpu, graph_memory })
    };
    let reservations = gpu_load::place(gpus, count, source.weight_bytes())?;
    let instances = match count.unwrap_or(1) {
        count if engine.shares_weights() => vec![open(None)?; count],
        count if gpus.is_empty() => (0..count).map(|_| open(None)).collect::<Result<_>>()?,
        _ => reservations.iter().map(|it| open(Some(it.gpu))).collect::<Result<_>>()?,
    };
    Ok((instances, reservations))
}

pub fn replaced(name: &str) -> Error {
    error!(
        NotFound,
        "the model that was called {name:?} has been unloaded or replaced; load it again"
    )
}
