//! The thread that gets one model's programs, and puts each into all of its instances.

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use pillion_engine::Model;
use pillion_engine_migraphx::Mxr;
use pillion_memory::device::Gpu;
use pillion_protocol::{ErrorKind, Result, error, fail};
use pillion_runtime::crash_record::Recorder;
use pillion_runtime::gpu_load::Promise;
use pillion_runtime::programs::compile_queue::{Errand, State};
use pillion_runtime::programs::{Program, ProgramTable, show};
use pillion_tensor::{Layout, Tensor, about};

use super::Recipe;
use super::child::Setback;
use super::permit::CompilePermit;

/// `program_memory` by default: this share of a GPU, or this much of the host for `ref`.
const SHARE_OF_GPU: usize = 4;
const HOST_MEMORY: usize = 4 << 30;
/// However small they are.
const MOST_PROGRAMS: usize = 1024;

/// Dropping it stops any compile, and waits for that.
pub struct Builder {
    pub shelf: Arc<ProgramTable>,
    thread: Option<JoinHandle<()>>,
}

/// The model that programs are built for.
pub struct Target {
    pub name: String,
    pub fingerprint: u64,
    /// Whether a program runs once on each GPU before it serves.
    pub warms_up: bool,
    pub recipe: Recipe,
    pub instances: Vec<(Arc<dyn Model>, Option<Gpu>)>,
    pub program_memory: Option<ByteSize>,
    /// Held until the instances have taken their memory.
    pub promises: Vec<Promise>,
    /// Called after each change to the shelf's readiness or progress.
    pub on_change: Arc<dyn Fn() + Send + Sync>,
}

struct Worker {
    target: Target,
    shelf: Arc<ProgramTable>,
    /// The size of the smallest program so far, which the next is unlikely to be under.
    smallest: Option<usize>,
}

/// One program, compiled for each architecture among the instances, by cache key.
type Compiled = BTreeMap<String, Mxr>;

impl Builder {
    pub fn start(target: Target, shelf: Arc<ProgramTable>) -> Result<Self> {
        let worker = Worker { target, shelf: shelf.clone(), smallest: None };
        let thread = thread::Builder::new().name("builder".into()).spawn(|| worker.run());
        let thread =
            thread.map_err(|cause| error!(Overloaded, "cannot start a thread: {cause}"))?;
        Ok(Self { shelf, thread: Some(thread) })
    }
}

impl Drop for Builder {
    fn drop(&mut self) {
        self.shelf.state.lock().is_closed = true;
        self.shelf.wished.notify_one();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Worker {
    fn run(mut self) {
        while let Some(errand) = self.next_errand() {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.fetch(&errand)));
            let bug =
                |_| Err(Setback::Crashed(error!(ModelError, "a bug in pillion; please report it")));
            self.settle(errand, outcome.unwrap_or_else(bug));
            (self.target.on_change)();
        }
    }

    fn next_errand(&self) -> Option<Errand> {
        let mut state = self.shelf.state.lock();
        while !state.is_closed && state.failure.is_none() {
            if let Some(errand) = state.wishes.next() {
                return Some(errand);
            }
            self.shelf.wished.wait(&mut state);
        }
        None
    }

    /// Gives the size of the installed program. `None` if it has to be compiled first.
    fn fetch(&mut self, errand: &Errand) -> Result<Option<usize>, Setback> {
        let keys = self
            .target
            .instances
            .iter()
            .map(|&(_, gpu)| self.target.recipe.key(&errand.inputs, gpu));
        let keys: Vec<_> = keys.collect::<Result<_>>().map_err(Setback::Refused)?;
        self.check_room(errand, self.smallest.unwrap_or(0)).map_err(Setback::Refused)?;
        let mut compiled = Compiled::new();
        for (key, &(_, gpu)) in keys.iter().zip(&self.target.instances) {
            if !compiled.contains_key(key) {
                let program = match self.target.recipe.cached(key) {
                    Some(program) => program,
                    None if errand.may_compile => self.compile(key, &errand.inputs, gpu)?,
                    None => return Ok(None),
                };
                compiled.insert(key.clone(), program);
            }
        }

        let bytes = compiled.values().map(|program| program.footprint).max().unwrap_or(0);
        self.smallest = self.smallest.into_iter().chain([bytes]).min();
        self.check_room(errand, bytes).map_err(Setback::Refused)?;
        while !self.fits_cap(bytes, 0, 0) && self.evict() {}
        loop {
            match self.install(&errand.inputs, &keys, &compiled) {
                Ok(()) => return Ok(Some(bytes)),
                Err(error) if error.kind() == ErrorKind::Overloaded => {
                    if !(errand.is_asked_for && self.evict()) {
                        return Err(Setback::Refused(about(show(&errand.inputs), error)));
                    }
                }
                Err(error) if errand.may_compile => {
                    return Err(Setback::Refused(about(show(&errand.inputs), error)));
                }
                Err(error) => {
                    tracing::warn!(
                        model = self.target.name,
                        "rebuilding a cached program: {}",
                        error.message()
                    );
                    keys.iter().for_each(|key| self.target.recipe.cache.forget(key));
                    return Ok(None);
                }
            }
        }
    }

    fn compile(&self, key: &str, inputs: &[Layout], gpu: Option<Gpu>) -> Result<Mxr, Setback> {
        let Target { name: model, recipe, on_change, .. } = &self.target;
        let is_wanted = || !self.shelf.state.lock().is_closed;
        // A model that has no program yet goes first.
        let rank = self.shelf.ready.read().len();
        let turn = CompilePermit::wait(rank, &is_wanted)
            .ok_or_else(|| Setback::Refused(error!(Cancelled, "the model was unloaded")))?;
        self.shelf.state.lock().compiling = Some((inputs.to_vec(), turn.0));
        on_change();
        tracing::info!(model, "compiling {}", show(inputs));
        let program = recipe.compile(inputs, gpu, &is_wanted)?;
        tracing::info!(
            model,
            "compiled {} in {:.1} s",
            show(inputs),
            turn.0.elapsed().as_secs_f32()
        );
        if let Err(cause) = recipe.cache.store(key, &program.file.bytes) {
            tracing::warn!(model, cache = ?recipe.cache.folder(), "the program is not kept for the next start: {cause}");
        }
        Ok(program)
    }

    fn install(&self, inputs: &[Layout], keys: &[String], compiled: &Compiled) -> Result<()> {
        let recorder = Recorder::new(&self.target.name, self.target.fingerprint);
        recorder.begin(std::iter::empty());
        let programs = self.target.instances.iter().filter_map(|(instance, _)| instance.programs());
        let installed = programs.zip(keys).try_for_each(|(programs, key)| {
            let Mxr { file, footprint, .. } = &compiled[key];
            programs.install(inputs, &file.file, *footprint)
        });
        installed.inspect(|()| self.warm_up(inputs)).inspect_err(|_| self.remove(inputs))
    }

    /// On zeros, as the process that compiled it did. A failure is left for requests to report.
    fn warm_up(&self, inputs: &[Layout]) {
        let on_gpus =
            self.target.instances.iter().filter(|(_, gpu)| self.target.warms_up && gpu.is_some());
        for (instance, _) in on_gpus {
            // It uses the instance's stream, where a capture would record it.
            let _no_captures = pillion_gpu::exclude_captures();
            let zeros: Result<Vec<_>> = inputs.iter().cloned().map(Tensor::zeros).collect();
            let _ = zeros.and_then(|zeros| instance.clone().context()?.run_from_host(&zeros, &[]));
        }
    }

    fn remove(&self, inputs: &[Layout]) {
        let programs = self.target.instances.iter().filter_map(|(instance, _)| instance.programs());
        programs.for_each(|programs| programs.remove(inputs));
    }

    fn cap(&self) -> usize {
        let gpus = self.target.instances.iter().filter_map(|&(_, gpu)| gpu);
        let share = gpus.map(|gpu| gpu.description().memory / SHARE_OF_GPU).min();
        self.target.program_memory.map(|size| size.0 as usize).or(share).unwrap_or(HOST_MEMORY)
    }

    /// Whether `bytes` more would fit once `count` programs of `freed` bytes are gone. A model may
    /// always have one program.
    fn fits_cap(&self, bytes: usize, count: usize, freed: usize) -> bool {
        let ready = self.shelf.ready.read();
        let (count, used) =
            (ready.len() - count, ready.iter().map(|program| program.bytes).sum::<usize>() - freed);
        count == 0 || (count < MOST_PROGRAMS && used + bytes <= self.cap())
    }

    /// Only a program that a batch has lacked takes the place of idle ones.
    fn check_room(&self, errand: &Errand, bytes: usize) -> Result<()> {
        let ready = self.shelf.ready.read().clone();
        let idle: Vec<_> = ready
            .iter()
            .filter(|program| errand.is_asked_for && program.idle_since().is_some())
            .collect();
        let freed = idle.iter().map(|program| program.bytes).sum();
        if !self.fits_cap(bytes, idle.len(), freed) {
            let (shapes, cap) = (show(&errand.inputs), ByteSize(self.cap() as u64));
            fail!(
                Overloaded,
                "{shapes}: one more program would pass `program_memory`, which is {cap}"
            );
        }
        let mut gpus =
            self.target.instances.iter().filter_map(|&(_, gpu)| gpu).filter(|_| bytes > freed);
        gpus.try_for_each(|gpu| pillion_engine::check_room(gpu, bytes - freed))
            .map_err(|error| about(show(&errand.inputs), error))
    }

    /// Removes the program that has been idle longest, if any is idle.
    fn evict(&self) -> bool {
        let mut ready = self.shelf.ready.write();
        let idle = ready
            .iter()
            .enumerate()
            .rev()
            .filter_map(|(at, program)| Some((program.idle_since()?, at)));
        let Some((_, at)) = idle.min_by_key(|&(since, _)| since) else { return false };
        let program = ready.remove(at);
        drop(ready);
        while Arc::strong_count(&program) > 1 {
            thread::sleep(Duration::from_millis(1));
        }
        self.remove(&program.inputs);
        true
    }

    fn settle(&mut self, errand: Errand, outcome: Result<Option<usize>, Setback>) {
        let (model, mut state) = (&self.target.name, self.shelf.state.lock());
        let was_compiled = state.compiling.take().is_some();
        let wish = match outcome {
            _ if state.is_closed => return,
            Ok(None) => Some(State::NotCached),
            Ok(Some(bytes)) => {
                *if was_compiled { &mut state.compiles } else { &mut state.from_cache } += 1;
                self.shelf.ready.write().push(Program::new(errand.inputs.clone(), bytes));
                self.target.promises.clear();
                None
            }
            // A shape that only some client sends must not cost the others their model.
            Err(Setback::Crashed(error)) if errand.is_planned && self.smallest.is_none() => {
                Some(State::Refused(state.failure.insert(error).clone()))
            }
            Err(Setback::Refused(error)) if error.kind() == ErrorKind::Overloaded => {
                Some(State::PutOff(error, Instant::now()))
            }
            Err(Setback::Refused(error) | Setback::Crashed(error)) => {
                tracing::warn!(model, "{}", error.message());
                Some(State::Refused(error))
            }
        };
        state.wishes.settle(&errand.inputs, wish);
        state.failure = state.failure.take().or_else(|| self.shelf.dead_end(&state));
    }
}
