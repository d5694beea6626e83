//! The programs that all instances of a model have, and the wishes for more.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, RwLock};
use pillion_protocol::{Error, Fallback, Result, error};
use pillion_tensor::Layout;

use super::compile_queue::{CompileQueue, RECURS};
use crate::observe::ProgramsStatus;

/// A program that has served this recently keeps its place, so that two never take turns in one.
const IN_USE: Duration = Duration::from_secs(60);
const PROBLEMS_SHOWN: usize = 8;

pub struct ProgramTable {
    pub needs: Needs,
    pub ready: RwLock<Vec<Lease>>,
    pub state: Mutex<State>,
    /// Wakes the builder.
    pub wished: Condvar,
    has_plan: bool,
    /// Requests that a fallback has answered.
    by_bucket: AtomicU64,
    by_cpu: AtomicU64,
}

/// What a model can do without a program.
#[derive(Clone, Copy)]
pub struct Needs {
    /// The setting `fallback`.
    pub may_fall_back: bool,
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

pub struct State {
    pub wishes: CompileQueue,
    pub compiling: Option<(Vec<Layout>, Instant)>,
    pub compiles: u64,
    pub from_cache: u64,
    pub failure: Option<Error>,
    pub is_closed: bool,
}

pub enum Readiness {
    Ready,
    Waiting,
    Failed(Error),
}

impl Program {
    pub fn new(inputs: Vec<Layout>, bytes: usize) -> Lease {
        Arc::new(Self { inputs, bytes, last_used: Mutex::new(None) })
    }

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
    pub fn new(planned: Vec<Vec<Layout>>, needs: Needs) -> Arc<Self> {
        let (has_plan, wishes) = (!planned.is_empty(), CompileQueue::new(planned));
        let state = State {
            wishes,
            compiling: None,
            compiles: 0,
            from_cache: 0,
            failure: None,
            is_closed: false,
        };
        let (ready, wished, by_bucket, by_cpu) = Default::default();
        Arc::new(Self {
            needs,
            ready,
            state: Mutex::new(state),
            wished,
            has_plan,
            by_bucket,
            by_cpu,
        })
    }

    /// The program for exactly these inputs.
    pub fn find(&self, inputs: &[Layout]) -> Option<Lease> {
        self.ready.read().iter().find(|program| program.inputs == inputs).cloned()
    }

    /// As [`ProgramTable::find`]. Without a program, it leaves a wish and says how that stands.
    pub fn take(&self, inputs: &[Layout]) -> Result<Lease> {
        if let Some(program) = self.find(inputs) {
            return Ok(program);
        }
        if inputs.iter().any(|layout| layout.elements() == 0) {
            return Err(error!(InvalidRequest, "MIGraphX takes no empty tensors"));
        }
        let mut state = self.state.lock();
        // The builder shelves a program under this lock.
        if let Some(program) = self.find(inputs) {
            return Ok(program);
        }
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        self.wished.notify_one();
        let (wish, is_due) = state.wishes.ask(inputs, Instant::now());
        Err(wish.obstacle().cloned().unwrap_or_else(|| match is_due {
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

    /// Of each instance's GPU. `None` while there is no program.
    pub fn bytes(&self) -> Option<usize> {
        self.ready.read().iter().map(|program| program.bytes).reduce(|all, one| all + one)
    }

    pub fn readiness(&self, is_fallback_enough: bool) -> Readiness {
        let state = self.state.lock();
        let has_fallback =
            self.needs.may_fall_back && (self.needs.has_cpu || !self.ready.read().is_empty());
        match &state.failure {
            Some(failure) => Readiness::Failed(failure.clone()),
            None if (has_fallback && is_fallback_enough) || state.is_plan_done() => {
                Readiness::Ready
            }
            None => Readiness::Waiting,
        }
    }

    /// Why no program can be had, once the whole plan has been tried in vain.
    pub fn dead_end(&self, state: &State) -> Option<Error> {
        let is_dead =
            self.has_plan && state.is_plan_done() && state.compiles + state.from_cache == 0;
        let reason = state.wishes.iter().find_map(|wish| wish.obstacle());
        reason.filter(|_| is_dead && !self.needs.may_stay_on_cpu).cloned()
    }

    /// What is being done, for people.
    pub fn progress(&self) -> Option<String> {
        let state = self.state.lock();
        let (ready, pending) = (self.ready.read().len(), state.pending());
        let doing = match (&state.compiling, state.wishes.next().filter(|_| pending > 0)?) {
            (Some((inputs, since)), _) => {
                let so_far = Some(since.elapsed().as_secs()).filter(|&seconds| seconds > 0);
                format!(
                    "compiling {}{}",
                    show(inputs),
                    so_far.map(|seconds| format!(" for {seconds} s")).unwrap_or_default()
                )
            }
            (None, errand) if errand.may_compile => "waiting to compile".into(),
            (None, _) => "reading the cache".into(),
        };
        let meanwhile = match (self.needs.may_fall_back, ready > 0, self.needs.has_cpu) {
            (true, true, true) => "; other buckets and the CPU stand in",
            (true, true, false) => "; other buckets stand in",
            (true, false, true) => "; the CPU stands in",
            _ => "",
        };
        Some(format!("{doing}, {ready} of {} programs ready{meanwhile}", ready + pending))
    }

    pub fn status(&self) -> ProgramsStatus {
        let state = self.state.lock();
        let ready = self.ready.read();
        let shapes =
            |program: &Lease| program.inputs.iter().map(|layout| layout.shape.to_vec()).collect();
        let problems = state.wishes.iter().filter_map(|wish| wish.obstacle());
        ProgramsStatus {
            ready: ready.iter().map(shapes).collect(),
            pending: state.pending(),
            compiles: state.compiles,
            from_cache: state.from_cache,
            bytes: ready.iter().map(|program| program.bytes).sum(),
            requests_on_other_bucket: self.by_bucket.load(Relaxed),
            requests_on_cpu: self.by_cpu.load(Relaxed),
            problems: problems
                .take(PROBLEMS_SHOWN)
                .map(|error| error.message().to_owned())
                .collect(),
        }
    }
}

impl State {
    fn pending(&self) -> usize {
        self.wishes.iter().filter(|wish| self.wishes.is_due(wish)).count()
    }

    fn is_plan_done(&self) -> bool {
        !self.wishes.iter().any(|wish| wish.is_planned && self.wishes.is_due(wish))
    }
}

/// A program's input shapes, for people. Neighbours that are equal show once.
pub fn show(inputs: &[Layout]) -> String {
    let mut shapes: Vec<_> = inputs.iter().map(|layout| format!("{:?}", layout.shape)).collect();
    shapes.dedup();
    shapes.join(" ")
}
