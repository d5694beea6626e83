//! The programs that all instances of a model have, and the queue for more.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, RwLock};
use pillion_memory::device::Gpu;
use pillion_protocol::{Error, ErrorKind, Fallback, Result, error, fail};
use pillion_tensor::Layout;

use super::compile_queue::{CompileQueue, Job, RECURS, Stage};
use crate::observe::ProgramsStatus;

/// A program that has served this recently keeps its place, so that two never take turns in one.
const IN_USE: Duration = Duration::from_secs(60);
const PROBLEMS_SHOWN: usize = 8;

#[derive(Default)]
pub struct ProgramTable {
    pub fallbacks: Fallbacks,
    ready: RwLock<Vec<Lease>>,
    /// The GPUs whose instances have none of them, each with the reason.
    left_out: RwLock<Vec<(Gpu, Error)>>,
    /// Locked before `ready`.
    state: Mutex<State>,
    /// Wakes [`ProgramTable::next_job`].
    queued: Condvar,
    has_plan: bool,
    /// Requests that a fallback has answered.
    by_bucket: AtomicU64,
    by_cpu: AtomicU64,
}

/// What a model can do without a program.
#[derive(Clone, Copy, Default)]
pub struct Fallbacks {
    /// The setting `fallback`.
    pub are_allowed: bool,
    pub has_cpu: bool,
    /// Nobody asked for the GPU, so it need not fail if no program can be had.
    pub may_stay_on_cpu: bool,
}

/// Keeps a program installed.
pub type Lease = Arc<Program>;

pub struct Program {
    pub inputs: Vec<Layout>,
    pub bytes: usize,
    last_used: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct State {
    queue: CompileQueue,
    compiling: Option<(Vec<Layout>, Instant)>,
    compiles: u64,
    from_cache: u64,
    failure: Option<Error>,
    /// Why the CPU serves it for good.
    given_up: Option<Error>,
    is_closed: bool,
}

pub enum Readiness {
    Ready,
    Waiting,
    Failed(Error),
}

/// Why a job gave no program.
pub struct Failure {
    pub error: Error,
    /// The whole model fails with it.
    pub is_fatal: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, is_fatal: false }
    }
}

impl Program {
    pub fn note_use(&self, now: Instant) {
        *self.last_used.lock() = Some(now);
    }

    /// When it last served, if it may give up its place.
    pub fn idle_since(&self) -> Option<Option<Instant>> {
        Some(*self.last_used.lock()).filter(|used| used.is_none_or(|used| used.elapsed() > IN_USE))
    }
}

impl ProgramTable {
    /// `planned` has the most useful first.
    pub fn new(planned: Vec<Vec<Layout>>, fallbacks: Fallbacks) -> Arc<Self> {
        let has_plan = !planned.is_empty();
        let state = Mutex::new(State { queue: CompileQueue::new(planned), ..State::default() });
        Arc::new(Self { fallbacks, state, has_plan, ..Self::default() })
    }

    /// The program for exactly these inputs.
    pub fn find(&self, inputs: &[Layout]) -> Option<Lease> {
        self.ready.read().iter().find(|program| program.inputs == inputs).cloned()
    }

    /// As [`ProgramTable::find`]. Without a program, it queues a job and says how that stands.
    pub fn take(&self, inputs: &[Layout]) -> Result<Lease> {
        if let Some(program) = self.find(inputs) {
            return Ok(program);
        } else if inputs.iter().any(|layout| layout.elements() == 0) {
            fail!(InvalidRequest, "MIGraphX takes no empty tensors");
        }
        let mut state = self.state.lock();
        let end = state.failure.as_ref().or(state.given_up.as_ref());
        // A program is added under this lock.
        if let Some(outcome) = self.find(inputs).map(Ok).or(end.cloned().map(Err)) {
            return outcome;
        }
        self.queued.notify_one();
        let (job, is_due) = state.queue.ask(inputs, Instant::now());
        Err(job.obstacle().cloned().unwrap_or_else(|| match is_due {
            true => error!(Unavailable, "the program for {} is not compiled yet; try again later", show(inputs)),
            false => error!(
                Unavailable,
                "no program is compiled for {}, which takes {RECURS} requests of that shape; set `pad`, or run `pillion compile --shape`",
                show(inputs)
            ),
        }))
    }

    /// The program that `cost` finds cheapest, of those that it finds usable.
    pub fn cheapest<Cost: Ord>(&self, cost: impl Fn(&[Layout]) -> Option<Cost>) -> Option<Lease> {
        let ready = self.ready.read();
        let usable = ready.iter().filter_map(|program| Some((cost(&program.inputs)?, program)));
        usable.min_by(|a, b| a.0.cmp(&b.0)).map(|(_, program)| program.clone())
    }

    pub fn count(&self, fallback: Fallback, requests: usize) {
        let count = if fallback == Fallback::Cpu { &self.by_cpu } else { &self.by_bucket };
        count.fetch_add(requests as u64, Relaxed);
    }

    pub fn all(&self) -> Vec<Lease> {
        self.ready.read().clone()
    }

    /// Waits for one. `None` once the table is closed or the model has failed.
    pub fn next_job(&self) -> Option<Job> {
        let mut state = self.state.lock();
        while !state.is_closed && state.failure.is_none() {
            match state.queue.next() {
                Some(job) => return Some(job.clone()),
                None => self.queued.wait(&mut state),
            }
        }
        None
    }

    pub fn note_compiling(&self, job: &Job) {
        self.state.lock().compiling = Some((job.inputs.clone(), Instant::now()));
    }

    /// `outcome` has the size of the installed program, or `None` if it has to be compiled first.
    /// Gives the error for the log, if there is one.
    pub fn settle(&self, job: &Job, outcome: Result<Option<usize>, Failure>) -> Option<Error> {
        let (state, mut warning) = (&mut *self.state.lock(), None);
        let was_compiled = state.compiling.take().is_some();
        let left = match outcome {
            _ if state.is_closed => return None,
            Ok(None) => Some(Stage::NotCached),
            Ok(Some(bytes)) => {
                *if was_compiled { &mut state.compiles } else { &mut state.from_cache } += 1;
                let (inputs, last_used) = (job.inputs.clone(), Mutex::default());
                self.ready.write().push(Arc::new(Program { inputs, bytes, last_used }));
                None
            }
            Err(Failure { error, is_fatal: true }) => {
                Some(Stage::Refused(state.failure.insert(error).clone()))
            }
            Err(Failure { error, .. }) if error.kind() == ErrorKind::Overloaded => {
                Some(Stage::PutOff(error, Instant::now()))
            }
            Err(it) => Some(Stage::Refused(warning.insert(it.error).clone())),
        };
        state.queue.settle(&job.inputs, left);
        let was_in_vain =
            self.has_plan && state.is_plan_done() && state.compiles + state.from_cache == 0;
        if was_in_vain && !self.fallbacks.may_stay_on_cpu && state.failure.is_none() {
            state.failure = state.queue.iter().find_map(Job::obstacle).cloned();
        }
        warning
    }

    /// Takes out the program that has been idle longest, if any is idle, and waits for its leases.
    pub fn evict(&self) -> Option<Lease> {
        let mut ready = self.ready.write();
        let idle =
            ready.iter().enumerate().rev().filter_map(|(at, it)| Some((it.idle_since()?, at)));
        let (_, at) = idle.min_by_key(|&(since, _)| since)?;
        let program = ready.remove(at);
        drop(ready);
        await_other_leases(&program);
        Some(program)
    }

    /// From now on it has no programs and asks for none. Gives those that it had, once they are unused.
    pub fn give_up(&self, why: Error) -> Vec<Lease> {
        let mut state = self.state.lock();
        let programs = std::mem::take(&mut *self.ready.write());
        (state.queue, state.compiling, state.given_up) = (CompileQueue::default(), None, Some(why));
        drop(state);
        programs.iter().for_each(await_other_leases);
        programs
    }

    /// For a GPU that will get no program. It must come before the first one is added.
    pub fn leave_out(&self, gpu: Gpu, why: Error) {
        self.left_out.write().push((gpu, why));
    }

    /// Why the instances on that GPU have no programs, if the others may.
    pub fn obstacle_on(&self, gpu: Option<Gpu>) -> Option<Error> {
        self.left_out.read().iter().find(|it| Some(it.0) == gpu).map(|it| it.1.clone())
    }

    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.queued.notify_one();
    }

    pub fn is_open(&self) -> bool {
        !self.state.lock().is_closed
    }

    /// Of each instance's GPU. `None` while there is no program.
    pub fn bytes(&self) -> Option<usize> {
        self.ready.read().iter().map(|program| program.bytes).reduce(|all, one| all + one)
    }

    pub fn readiness(&self, is_fallback_enough: bool) -> Readiness {
        let (state, Fallbacks { are_allowed, has_cpu, .. }) = (self.state.lock(), self.fallbacks);
        let has_fallback = are_allowed && (has_cpu || self.bytes().is_some());
        let is_ready = (has_fallback && is_fallback_enough) || state.is_plan_done();
        let unfailed = if is_ready { Readiness::Ready } else { Readiness::Waiting };
        state.failure.clone().map_or(unfailed, Readiness::Failed)
    }

    /// What is being done, for people.
    pub fn progress(&self) -> Option<String> {
        let state = self.state.lock();
        let (ready, pending) = (self.ready.read().len(), state.due().count());
        let doing = match (&state.compiling, state.queue.next().filter(|_| pending > 0)?) {
            (Some((inputs, since)), _) => match since.elapsed().as_secs() {
                0 => format!("compiling {}", show(inputs)),
                seconds => format!("compiling {} for {seconds} s", show(inputs)),
            },
            (None, job) if job.may_compile() => "waiting to compile".into(),
            (None, _) => "reading the cache".into(),
        };
        let meanwhile = match (self.fallbacks.are_allowed, ready > 0, self.fallbacks.has_cpu) {
            (true, true, true) => "; other buckets and the CPU stand in",
            (true, true, false) => "; other buckets stand in",
            (true, false, true) => "; the CPU stands in",
            _ => "",
        };
        Some(format!("{doing}, {ready} of {} programs ready{meanwhile}", ready + pending))
    }

    pub fn status(&self) -> ProgramsStatus {
        let (state, ready) = (self.state.lock(), self.all());
        let shapes = |it: &Lease| it.inputs.iter().map(|layout| layout.shape.to_vec()).collect();
        let left_out = self.left_out.read();
        let lasting = state.given_up.iter().chain(left_out.iter().map(|(_, why)| why));
        let problems = lasting.chain(state.queue.iter().filter_map(Job::obstacle));
        ProgramsStatus {
            ready: ready.iter().map(shapes).collect(),
            pending: state.due().count(),
            compiles: state.compiles,
            from_cache: state.from_cache,
            bytes: ready.iter().map(|program| program.bytes).sum(),
            requests_on_other_bucket: self.by_bucket.load(Relaxed),
            requests_on_cpu: self.by_cpu.load(Relaxed),
            shapes_without_program: state.queue.iter().filter(|job| !job.is_planned).count(),
            problems: problems
                .take(PROBLEMS_SHOWN)
                .map(|error| error.message().to_owned())
                .collect(),
        }
    }
}

impl State {
    fn due(&self) -> impl Iterator<Item = &Job> {
        self.queue.iter().filter(|job| self.queue.is_due(job))
    }

    fn is_plan_done(&self) -> bool {
        !self.due().any(|job| job.is_planned)
    }
}

fn await_other_leases(program: &Lease) {
    while Arc::strong_count(program) > 1 {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A program's input shapes, for people. Neighbours that are equal show once.
pub fn show(inputs: &[Layout]) -> String {
    let mut shapes: Vec<_> = inputs.iter().map(|layout| format!("{:?}", layout.shape)).collect();
    shapes.dedup();
    shapes.join(" ")
}
