//! One model's instances, programs and threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use pillion_config::{Choice, RUN_TIMEOUT, Settings};
use pillion_engine::{ModelFile, OnnxModel, samples};
use pillion_memory::device::Gpu;
use pillion_protocol::{Error, ModelInfo, Result, error, fail, printable};
use pillion_repository::Listing;
use pillion_runtime::completions::Completions;
use pillion_runtime::execute::{
    Devices, Engines, FallbackEngines, Instance, Label, PollGroup, Reopen, Runner,
};
use pillion_runtime::gpu_load::Reservation;
use pillion_runtime::observe::{Meter, ModelStatus};
use pillion_runtime::programs::{Fallbacks, ProgramTable};
use pillion_runtime::request::Shared;
use pillion_runtime::sequence::StateMap;
use pillion_runtime::tail::Tail;
use pillion_runtime::{alarm, gpu_load};
use pillion_tensor::signature::{Port, Signature, fingerprint};

use super::reshape::Reshaping;
use super::tail;
use crate::backends::Engine;
use crate::compile::{Builder, BuilderThread, Recipe};
use crate::files::{PrivateFolder, Source, Stamps};
use crate::inspect::background::BackgroundCheck;
use crate::inspect::sandbox_load::Sample;
use crate::inspect::{CheckResults, Decision, Inspected};
use crate::options;
use crate::origin::Origin;
use crate::registry::state_map;
use crate::services::Services;

const LONG_WARM_UP: Duration = Duration::from_millis(100);
const KNOWN_FILES: usize = 8;

pub struct Model {
    /// Empty unless they are on the CPU, and share their weights.
    instances: Vec<Instance>,
    pub runner: Runner,
    /// Present if `runner` has only the body of its graph.
    tail: Option<Arc<Tail>>,
    reshaping: Option<Arc<Reshaping>>,
    pub state: Option<Arc<StateMap>>,
    builder: Option<BuilderThread>,
    folder: Option<PrivateFolder>,
    pub identity: Identity,
    pub origin: Origin,
    pub info: ModelInfo,
    /// Present until its check has ended.
    pub check: Option<BackgroundCheck>,
    /// The files that it has lately been asked for by, each with the engine that was chosen.
    pub known_files: Vec<(Stamps, Choice)>,
    /// The part that never changes.
    status: ModelStatus,
    weight_bytes: usize,
    /// Those outside compiled programs.
    weight_copies: usize,
    /// Present while it has no engines, and true once it has been called to wake.
    sleep: Option<AtomicBool>,
}

/// Two loads that agree in this give the same model.
#[derive(Clone, PartialEq)]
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

/// What a model starts from, beside its files.
#[derive(Default)]
pub struct Start {
    /// Empty if they are still to be opened.
    pub instances: Vec<Instance>,
    pub reservations: Vec<Reservation>,
    /// Those of the same model, as it was served before its check had ended.
    pub meters: Vec<(Option<Gpu>, Arc<Meter>)>,
    /// A caller would rather have the first run be its own, if that takes long.
    pub is_awaited: bool,
    /// Whether its weights may be opened a second time, with another number of threads.
    pub may_copy_weights: bool,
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
        Start { mut instances, mut reservations, meters, is_awaited, may_copy_weights }: Start,
        Services { devices, cache, .. }: &Services,
        on_change: Box<dyn Fn() + Send>,
    ) -> Result<Self> {
        let Inspected { decision, settings, listing, results, .. } = inspected;
        let (Decision { source, engine, .. }, fingerprint) = (decision, identity.fingerprint());
        if instances.is_empty() {
            (instances, reservations) = open_instances(inspected)?;
        }
        let plan = inspected.plan(instances[0].model.signature())?;
        let mut info = inspected.describe(name.clone(), &plan);
        info.fingerprint = fingerprint;
        let outer = inspected.outer_signature(&plan);
        let reshape = |it: &Arc<Listing>| Reshaping::new(&it.config, outer, devices);
        let reshaping = listing.as_ref().map(reshape).transpose()?.flatten();
        if let Some(Reshaping { outer, .. }) = reshaping.as_deref() {
            info.inputs = outer.inputs.iter().map(Port::spec).collect();
            info.outputs = outer.outputs.iter().map(Port::spec).collect();
        }
        let state = state_map(reshaping.as_ref().map_or(outer, |it| &it.outer), settings)?;
        info.state = state.as_ref().map(|map| map.names()).unwrap_or_default();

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
            ..ModelStatus::of(&info).with_padding(plan.padding.as_ref())
        };
        let is_on_cpu = engine.shares_weights();
        let is_worth_a_wait = |it: &Sample| !(is_awaited && is_on_cpu && it.took > LONG_WARM_UP);
        let sample = results.sample.filter(|_| settings.warm_up && !plan.has_fixed_rows);
        let sample =
            sample.filter(is_worth_a_wait).and_then(|it| samples::nth(&plan.signature, it.at));
        let has_threads = engine.name == Engine::CPU.name;
        let threads = if has_threads { options::threads(settings) } else { 1 };
        let is_tuned = has_threads && max_wait.is_none();
        let counts = instances[0].model.thread_counts().zip(source.onnx()).filter(|_| threads > 1);
        if let Some((counts, model)) = counts {
            // Its predecessor may have left it with others.
            counts.open(model, threads)?;
            counts.close(1);
        }
        let may_reopen = is_tuned && may_copy_weights && counts.is_some();
        let reopen = may_reopen.then(|| reopener(&origin, source, identity.digest)).flatten();
        let (run_timeout, is_elastic) =
            (settings.run_timeout.or(Some(RUN_TIMEOUT)), is_tuned && settings.instances.is_none());
        let label =
            Label { name, fingerprint, max_wait, latency_target, run_timeout, threads, is_elastic };
        let tail = tail::start(inspected, &label, devices)?;
        let engines = Engines { instances: instances.clone(), fallbacks, sample, reopen, meters };
        Ok(Self {
            runner: Runner::start(engines, plan, label, devices)?,
            instances: if is_on_cpu { instances } else { Vec::new() },
            check: None,
            known_files: Vec::new(),
            tail,
            reshaping,
            state,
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
        Ok((runner, std::mem::take(&mut self.instances), self.builder.take(), self.folder.take()))
    }

    /// For the same model with these further results of its check.
    pub fn pass_on(&self, results: &CheckResults) -> Start {
        let is_rewritten = results.frees_first_axis || results.has_graph_for_batches;
        let instances = if is_rewritten { Vec::new() } else { self.instances.clone() };
        Start { instances, meters: self.runner.meters(), is_awaited: true, ..Start::default() }
    }

    /// Takes the end of its check. Gives whether it must be started again to run by that.
    pub fn conclude_check(&mut self, outcome: Result<CheckResults>) -> bool {
        self.check = None;
        let Some((_, known)) = &mut self.origin.checked else { return false };
        let asked_for_padding = self.identity.settings.pad.is_some();
        let (stale, is_new) =
            (known.notes(asked_for_padding), outcome.as_ref().is_ok_and(|it| !it.plans_as(known)));
        let notes = match outcome {
            Ok(results) => {
                *known = results;
                known.notes(asked_for_padding)
            }
            Err(error) => vec![printable(&format!("its check failed: {}", error.message()))],
        };
        if !is_new {
            self.info.notes.retain(|note| !stale.contains(note));
            self.info.notes.extend(notes);
        }
        is_new && !self.is_asleep()
    }

    pub fn note_file(&mut self, file: Option<(Stamps, Choice)>) {
        self.known_files.retain(|known| Some(known) != file.as_ref());
        self.known_files.splice(..0, file);
        self.known_files.truncate(KNOWN_FILES);
    }

    /// From now on it is loaded again from `origin`, which has the same content.
    pub fn adopt(&mut self, origin: &Origin) {
        let (fingerprint, checked) = (self.origin.fingerprint, self.origin.checked.take());
        let stands_for = std::mem::take(&mut self.origin.stands_for);
        self.origin = Origin { fingerprint, checked, stands_for, ..origin.clone() };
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
        self.reshaping.as_ref().map_or(self.own_signature(), |it| &it.outer)
    }

    /// As its file has it.
    fn own_signature(&self) -> &Arc<Signature> {
        self.tail.as_ref().map_or(&self.runner.plan().signature, |it| &it.signature)
    }

    /// Gives the poll group of the threads that will run it.
    pub fn submit(&self, request: Shared, done: &mut Completions) -> &Arc<PollGroup> {
        let request = match &self.reshaping {
            Some(reshaping) => reshaping.translate(request, self.own_signature(), done),
            None => Some(request),
        };
        match (request, &self.tail) {
            (None, _) => self.runner.poll_group(),
            (Some(request), Some(tail)) => tail.submit(request, &self.runner, done),
            (Some(request), None) => self.runner.submit(request, done),
        }
    }

    /// As [`Runner::drain`].
    pub fn drain(&self, patience: Duration, reason: &Error) {
        self.runner.drain(patience, reason);
        self.tail.iter().for_each(|tail| tail.drain(patience, reason));
    }

    /// Present if each shape needs a compiled program.
    pub fn programs(&self) -> Option<&ProgramTable> {
        Some(&self.builder.as_ref()?.table)
    }

    /// An estimate, from its weights and programs.
    pub fn memory_bytes(&self) -> usize {
        let programs = self.programs().map(|it| it.bytes().unwrap_or(0).max(self.weight_bytes));
        let counts = self.instances.first().and_then(|it| it.model.thread_counts());
        // A program on a GPU keeps its weights on the host too.
        let on_gpu = self.programs().filter(|_| !self.status.devices.is_empty());
        let on_host = on_gpu.map_or(0, |it| it.all().len()) * self.weight_bytes;
        self.weight_bytes * counts.map_or(self.weight_copies, |it| it.copies())
            + (programs.unwrap_or(0) + on_host) * self.status.instances
    }

    pub fn status(&self) -> ModelStatus {
        let threads = self.runner.threads().filter(|_| !self.instances.is_empty());
        ModelStatus {
            instances: threads.map_or(self.status.instances, |(_, side_by_side)| side_by_side),
            threads: threads.map(|(threads, _)| threads),
            notes: self.info.notes.clone(),
            path: Some(self.origin.path.to_string_lossy().into_owned()),
            hash: Some(self.identity.digest.to_string()),
            settings: Some(self.origin.settings.clone()),
            progress: (self.programs().and_then(ProgramTable::progress))
                .or(self.check.as_ref().map(|_| "its check goes on in the background".into())),
            programs: self.programs().map(ProgramTable::status),
            replay: self.runner.replay_status(),
            memory_bytes: self.memory_bytes(),
            queues: self.runner.counts(),
            ..self.status.clone()
        }
        .with_cpu_share(self.origin.checked.as_ref().map_or("", |(_, it)| it.advice_on_shapes()))
    }
}

/// At least one.
pub fn open_instances(inspected: &Inspected) -> Result<(Vec<Instance>, Vec<Reservation>)> {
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

/// `None` for a model with weights in other files, which could change between the check and the read.
fn reopener(origin: &Origin, source: &Source, digest: blake3::Hash) -> Option<Reopen> {
    let (file, path) = (origin.file.clone()?, source.file()?.path.clone());
    let (edits, is_variant) = (source.edits().cloned(), source.original_signature().is_some());
    let reopen = move || {
        let file = file.try_clone().map_err(|cause| error!(Overloaded, "{cause}"))?;
        let model = OnnxModel::new(ModelFile::read(&path, file)?)?;
        let model = edits.clone().map_or(Ok(model.clone()), |edits| model.with_edits(edits))?;
        if model.digest()? != digest {
            fail!(NotFound, "{path:?} has changed on disk since it was loaded");
        }
        if is_variant { model.with_first_axis_freed() } else { Ok(model) }
    };
    (!source.has_external_weights()).then(|| Arc::new(reopen) as Reopen)
}

pub fn replaced(name: &str) -> Error {
    error!(
        NotFound,
        "the model that was called {name:?} has been unloaded or replaced; load it again"
    )
}
