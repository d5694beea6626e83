//! The thread that gets one model's programs, and puts each into all of its instances.

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use bytesize::ByteSize;
use itertools::Itertools;
use pillion_engine::{Programs, check_room};
use pillion_engine_migraphx::Mxr;
use pillion_memory::device::{Description, Gpu};
use pillion_protocol::{Error, ErrorKind, Result, error, fail};
use pillion_runtime::crash_record::Recorder;
use pillion_runtime::execute::Instance;
use pillion_runtime::gpu_load::Reservation;
use pillion_runtime::programs::{Failure, Job, Lease, ProgramTable, show};
use pillion_tensor::{Layout, Tensor, about, check_memory};

use super::child::Built;
use super::permit::CompilePermit;
use super::recipe::Recipe;
use crate::answers::Verdict;

/// `program_memory` by default: this share of a GPU, or this much of the host for `ref`.
const SHARE_OF_GPU: usize = 4;
const HOST_MEMORY: usize = 4 << 30;
/// However small they are.
const MOST_PROGRAMS: usize = 1024;

/// Dropping it stops any compile, and waits for that.
pub struct BuilderThread {
    pub table: Arc<ProgramTable>,
    thread: Option<JoinHandle<()>>,
}

pub struct Builder {
    pub table: Arc<ProgramTable>,
    pub name: String,
    pub fingerprint: u64,
    /// Whether a program runs once on each GPU before it serves.
    pub warms_up: bool,
    pub recipe: Recipe,
    pub instances: Vec<Instance>,
    pub program_memory: Option<ByteSize>,
    /// Held until the instances have taken their memory.
    pub reservations: Vec<Reservation>,
    /// Called after each change to the table's readiness or progress.
    pub on_change: Box<dyn Fn() + Send>,
}

/// Why a job gave no program.
enum Stop {
    Failed(Failure),
    WrongAnswers(Error),
}

impl Stop {
    fn error(&self) -> &Error {
        let (Self::Failed(Failure { error, .. }) | Self::WrongAnswers(error)) = self;
        error
    }
}

impl<T: Into<Failure>> From<T> for Stop {
    fn from(failure: T) -> Self {
        Self::Failed(failure.into())
    }
}

impl Drop for BuilderThread {
    fn drop(&mut self) {
        self.table.close();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Builder {
    pub fn start(self) -> Result<BuilderThread> {
        let table = self.table.clone();
        let thread = thread::Builder::new().name("builder".into()).spawn(|| self.run());
        let thread = thread.map_err(|it| error!(Overloaded, "cannot start a thread: {it}"))?;
        Ok(BuilderThread { table, thread: Some(thread) })
    }

    fn run(mut self) {
        // The size of the smallest program so far, which the next is unlikely to be under.
        let mut smallest = None;
        while let Some(job) = self.table.next_job() {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.fetch(&job, &mut smallest)));
            let error = error!(ModelError, "a bug in pillion; please report it");
            let outcome = match outcome.unwrap_or(Err(Failure { error, is_fatal: true }.into())) {
                Err(Stop::WrongAnswers(error)) if self.table.fallbacks.may_stay_on_cpu => {
                    return self.leave_to_the_cpu(&error);
                }
                Err(Stop::WrongAnswers(error)) => {
                    Err(Failure { error, is_fatal: job.is_planned || smallest.is_none() })
                }
                // A shape that only some client sends must not cost the others their model.
                Err(Stop::Failed(Failure { error, is_fatal })) => Err(Failure {
                    error,
                    is_fatal: is_fatal && job.is_planned && smallest.is_none(),
                }),
                Ok(bytes) => {
                    self.reservations.retain(|_| bytes.is_none());
                    Ok(bytes)
                }
            };
            if let Some(error) = self.table.settle(&job, outcome) {
                tracing::warn!(model = self.name, "{}", error.message());
            }
            (self.on_change)();
        }
    }

    /// Programs that passed may only have been lucky.
    fn leave_to_the_cpu(&self, why: &Error) {
        let why = error!(ModelError, "served from the CPU: {}", why.message());
        tracing::warn!(model = self.name, "{}", why.message());
        self.table.give_up(why).iter().for_each(|program| self.remove(&program.inputs));
        (self.on_change)();
    }

    /// Gives the size of the installed program. `None` if it has to be compiled first.
    fn fetch(&mut self, job: &Job, smallest: &mut Option<usize>) -> Result<Option<usize>, Stop> {
        let keys = self.instances.iter().map(|it| self.recipe.key(&job.inputs, it.gpu));
        let mut keys: Vec<_> = keys.collect::<Result<_>>()?;
        self.check_room(job, smallest.unwrap_or(0))?;
        // One for each architecture among the instances.
        let (mut compiled, mut failed) = (BTreeMap::new(), BTreeMap::new());
        for (key, instance) in keys.iter().zip(&self.instances).unique_by(|(key, _)| *key) {
            let built = match self.recipe.cached(key) {
                Some(built) => Ok(built),
                None if job.may_compile() => self.compile(key, job, instance.gpu),
                None => return Ok(None),
            };
            match built.map_err(Stop::from).and_then(|built| approved(built, &job.inputs)) {
                Ok(program) => _ = compiled.insert(key.clone(), program),
                // Once a model has programs, all of its GPUs have the same.
                Err(stop) if smallest.is_some() || stop.error().kind() != ErrorKind::ModelError => {
                    return Err(stop);
                }
                Err(stop) => _ = failed.insert(key.clone(), stop),
            }
        }
        if compiled.is_empty() {
            return Err(failed.into_values().next().expect("a model has an instance"));
        }
        for at in (0..keys.len()).rev() {
            if let Some(stop) = failed.get(&keys[at]) {
                self.leave_out(at, stop.error());
                keys.remove(at);
            }
        }

        let bytes = compiled.values().map(|program| program.footprint).max().unwrap_or(0);
        *smallest = Some(bytes.min(smallest.unwrap_or(bytes)));
        self.check_room(job, bytes)?;
        while !self.fits_beside(&self.table.all(), bytes) && self.evict() {}
        let by_instance: Vec<_> = keys.iter().map(|key| &compiled[key]).collect();
        while let Err(error) = self.install(&job.inputs, &by_instance) {
            if error.kind() != ErrorKind::Overloaded && !job.may_compile() {
                let reason = error.message();
                tracing::warn!(model = self.name, "rebuilding a cached program: {reason}");
                keys.iter().for_each(|key| self.recipe.cache.forget(key));
                return Ok(None);
            } else if !(error.kind() == ErrorKind::Overloaded && job.asks > 0 && self.evict()) {
                return Err(about(show(&job.inputs), error).into());
            }
        }
        Ok(Some(bytes))
    }

    /// An architecture that cannot run the model must not cost the others theirs.
    fn leave_out(&mut self, instance: usize, why: &Error) {
        let Some(gpu) = self.instances.remove(instance).gpu else { return };
        let Description { ordinal, architecture, .. } = gpu.description();
        let why =
            error!(ModelError, "GPU {ordinal} ({architecture}) is left out: {}", why.message());
        tracing::warn!(model = self.name, "{}", why.message());
        self.table.leave_out(gpu, why);
    }

    fn compile(&self, key: &str, job: &Job, gpu: Option<Gpu>) -> Result<Built, Failure> {
        let Self { table, name: model, recipe, on_change, .. } = self;
        let is_wanted = || table.is_open();
        // A model that has no program yet goes first.
        let permit = CompilePermit::wait(table.all().len(), &is_wanted);
        let _permit = permit.ok_or(error!(Cancelled, "the model was unloaded"))?;
        let (started, shapes) = (Instant::now(), show(&job.inputs));
        table.note_compiling(job);
        on_change();
        tracing::info!(model, "compiling {shapes}");
        let built = recipe.compile(&job.inputs, gpu, &is_wanted)?;
        tracing::info!(model, "compiled {shapes} in {:.1} s", started.elapsed().as_secs_f32());
        if let Err(cause) = recipe.store(key, &built) {
            tracing::warn!(model, cache = ?recipe.cache.folder(), "the program is not kept for the next start: {cause}");
        }
        Ok(built)
    }

    /// `compiled` has a program for each instance.
    fn install(&self, inputs: &[Layout], compiled: &[&Mxr]) -> Result<()> {
        let recorder = Recorder::new(&self.name, self.fingerprint);
        recorder.begin(std::iter::empty());
        for (programs, Mxr { file, footprint, .. }) in self.programs().zip(compiled) {
            programs
                .install(inputs, &file.file, *footprint)
                .inspect_err(|_| self.remove(inputs))?;
        }
        for instance in self.instances.iter().filter(|it| self.warms_up && it.gpu.is_some()) {
            // It uses the instance's stream, where a capture would record it.
            let _no_captures = pillion_gpu::exclude_captures();
            // As in the process that compiled it.
            let zeros: Result<Vec<_>> = inputs.iter().cloned().map(Tensor::zeros).collect();
            if let (Ok(zeros), Ok(mut context)) = (zeros, instance.model.clone().context()) {
                context.warm_up(&zeros, 0);
            }
        }
        Ok(())
    }

    fn programs(&self) -> impl Iterator<Item = &dyn Programs> {
        self.instances.iter().filter_map(|instance| instance.model.programs())
    }

    fn gpus(&self) -> impl Iterator<Item = Gpu> {
        self.instances.iter().filter_map(|instance| instance.gpu)
    }

    fn cap(&self) -> usize {
        let share = self.gpus().map(|gpu| gpu.description().memory / SHARE_OF_GPU).min();
        self.program_memory.map(|size| size.0 as usize).or(share).unwrap_or(HOST_MEMORY)
    }

    /// A model may always have one program.
    fn fits_beside(&self, kept: &[Lease], bytes: usize) -> bool {
        kept.is_empty() || (kept.len() < MOST_PROGRAMS && size(kept) + bytes <= self.cap())
    }

    /// Only a program that a batch has lacked takes the place of idle ones.
    fn check_room(&self, job: &Job, bytes: usize) -> Result<()> {
        let gives_way = |program: &Lease| job.asks > 0 && program.idle_since().is_some();
        let (idle, kept): (Vec<_>, Vec<_>) = self.table.all().into_iter().partition(gives_way);
        let (shapes, cap) = (show(&job.inputs), ByteSize(self.cap() as u64));
        if !self.fits_beside(&kept, bytes) {
            fail!(
                Overloaded,
                "{shapes}: one more program would pass `program_memory`, which is {cap}"
            );
        }
        let more = bytes.saturating_sub(size(&idle));
        let fits = |gpu| if more > 0 { check_room(gpu, more) } else { Ok(()) };
        // MIGraphX keeps each program's weights on the host too.
        let on_host = if idle.is_empty() { self.recipe.weight_bytes() } else { 0 };
        (self.gpus().try_for_each(fits))
            .and_then(|()| check_memory(on_host * self.instances.len()).map(drop))
            .map_err(|error| about(shapes, error))
    }

    /// Gives whether any program was idle.
    fn evict(&self) -> bool {
        self.table.evict().map(|program| self.remove(&program.inputs)).is_some()
    }

    fn remove(&self, inputs: &[Layout]) {
        self.programs().for_each(|programs| programs.remove(inputs));
    }
}

fn approved(Built { program, verdict }: Built, inputs: &[Layout]) -> Result<Mxr, Stop> {
    program.ok_or_else(|| {
        let objection = verdict.as_ref().and_then(Verdict::objection).unwrap_or_default();
        let error = error!(ModelError, "for {}, {objection}", show(inputs));
        if matches!(verdict, Some(Verdict::Differs(_))) {
            Stop::WrongAnswers(error)
        } else {
            error.into()
        }
    })
}

fn size(programs: &[Lease]) -> usize {
    programs.iter().map(|program| program.bytes).sum()
}
