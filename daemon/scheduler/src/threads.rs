//! Whether a model's batches take all of its threads, or one each and run side by side.
//!
//! It compares the work that each way gets done for the device time that it is charged. Batches that
//! run at once divide that time, so the same measure serves a lone caller and a crowd.

use std::time::{Duration, Instant};

use super::contest::Contest;
use super::cores::CoreTuner;

/// What all threads must gain over one. They spin, which takes time from the clients.
const LEAST_GAIN: f64 = 1.1;
/// For so many seconds after each batch. Among several clients, that counts against them.
const SPIN: f64 = 1e-3;
/// A lone caller's batch that takes more seconds than this gets all threads, with no trial.
const LONG: f64 = 2e-3;
/// The mean batches a second that pass such a batch, above which it leaves them one of two cores,
/// and below which it takes both again. Each would otherwise wait for the kernel to preempt it.
const PASSING: (f64, f64) = (100.0, 50.0);
/// Waking a second engine is not worth it for batches of fewer seconds.
const BRIEF: f64 = 100e-6;
/// The mean requests on the device above which there is a crowd, and below which it has gone.
const CROWD: (f64, f64) = (1.6, 1.3);
const MOST_COUNTED: usize = 3;
/// Of each batch, in those means.
pub const WEIGHT: f64 = 1.0 / 6.0;
/// A way has its own copy of the weights, which goes once it has been unused for this long.
const KEPT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Width {
    One,
    All,
}

#[derive(Clone, Copy, PartialEq)]
enum Engine {
    Closed,
    /// Or it has failed to, and is not asked for again.
    Opening,
    /// Last used then.
    Open(Option<Instant>),
}

pub struct ThreadTuner {
    /// By [`Width`].
    engines: [Engine; 2],
    /// For a lone caller, and for a crowd.
    contests: [Contest<Width>; 2],
    is_crowded: bool,
    requests: f64,
    leaves_a_core: bool,
    passing: f64,
    seconds: f64,
    cores: CoreTuner,
}

/// What a batch did.
pub struct Outcome {
    pub width: Width,
    pub bytes: usize,
    pub seconds: f64,
    pub charged: f64,
    /// The requests in it.
    pub served: usize,
    /// Those on the device as it ended, its own too.
    pub requests: usize,
    /// The batches that started meanwhile, if the device has just two cores.
    pub passed_by: u64,
    /// Whether another client has lately had work on the device.
    pub has_neighbours: bool,
    pub ended: Instant,
}

impl Width {
    fn other(self) -> Self {
        if self == Self::One { Self::All } else { Self::One }
    }
}

impl ThreadTuner {
    pub fn new() -> Self {
        let contest = || Contest::new(Width::All, Width::One);
        let (engines, contests) = ([Engine::Closed, Engine::Open(None)], [contest(), contest()]);
        let ((is_crowded, leaves_a_core, passing, seconds), cores) =
            (Default::default(), CoreTuner::new());
        Self {
            engines,
            contests,
            is_crowded,
            requests: 1.0,
            leaves_a_core,
            passing,
            seconds,
            cores,
        }
    }

    /// For the next batch.
    pub fn width(&self) -> Width {
        let wanted = self.wanted();
        if self.is_open(wanted) { wanted } else { wanted.other() }
    }

    pub fn is_brief(&self) -> bool {
        self.seconds < BRIEF
    }

    /// Whether its batches take one thread each, and leave half of the cores to their clients.
    pub fn leaves_half(&self) -> bool {
        self.cores.takes_half() && !self.is_brief()
    }

    /// Gives each once.
    pub fn take_engine_to_open(&mut self) -> Option<Width> {
        let wanted = self.wanted();
        (self.engines[wanted as usize] == Engine::Closed).then(|| {
            self.engines[wanted as usize] = Engine::Opening;
            wanted
        })
    }

    pub fn note_opened(&mut self, width: Width, now: Instant) {
        self.engines[width as usize] = Engine::Open(Some(now));
    }

    pub fn has_two_engines(&self) -> bool {
        self.is_open(Width::One) && self.is_open(Width::All)
    }

    pub fn take_engine_to_close(&mut self, now: Instant) -> Option<Width> {
        let is_unused = |width: Width| match self.engines[width as usize] {
            Engine::Open(used) => used.is_none_or(|used| used + KEPT <= now),
            _ => false,
        };
        if is_unused(Width::One) && is_unused(Width::All) {
            (self.is_crowded, self.requests) = (false, 1.0);
            (self.leaves_a_core, self.passing, self.cores) = (false, 0.0, CoreTuner::new());
        }
        let spare = self.wanted().other();
        (self.has_two_engines() && is_unused(spare)).then(|| {
            self.engines[spare as usize] = Engine::Closed;
            spare
        })
    }

    pub fn learn(&mut self, outcome: &Outcome) {
        let &Outcome { width, seconds, requests, ended, .. } = outcome;
        let mut spun = 0.0;
        if let Engine::Open(used) = &mut self.engines[width as usize]
            && let Some(last) = used.replace(ended)
            && width == Width::All
            && outcome.has_neighbours
        {
            spun = (ended.duration_since(last).as_secs_f64() - seconds).clamp(0.0, SPIN);
        }
        let (is_contested, wanted) = (self.is_contested(), self.wanted());
        let contest = &mut self.contests[usize::from(self.is_crowded)];
        self.cores.learn(outcome, !is_contested || width == contest.best());
        if is_contested && width == wanted {
            let handicap = if width == Width::All { LEAST_GAIN } else { 1.0 };
            contest.learn(outcome.bytes.max(1) as f64 / handicap, outcome.charged + spun);
        }
        self.seconds += (seconds - self.seconds) * WEIGHT;
        self.requests += (requests.min(MOST_COUNTED) as f64 - self.requests) * WEIGHT;
        self.is_crowded = self.requests > if self.is_crowded { CROWD.1 } else { CROWD.0 };
        self.passing += (outcome.passed_by as f64 / seconds.max(LONG) - self.passing) * WEIGHT;
        self.leaves_a_core = self.passing > if self.leaves_a_core { PASSING.1 } else { PASSING.0 };
    }

    fn is_open(&self, width: Width) -> bool {
        matches!(self.engines[width as usize], Engine::Open(_))
    }

    fn is_contested(&self) -> bool {
        !self.leaves_half() && (self.is_crowded || self.seconds < LONG)
    }

    fn wanted(&self) -> Width {
        let contest = &self.contests[usize::from(self.is_crowded)];
        match self.is_contested() {
            true => contest.way(),
            false if self.leaves_a_core || self.leaves_half() => Width::One,
            false => Width::All,
        }
    }
}
