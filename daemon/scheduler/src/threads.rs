//! Whether a model's batches take all of its threads, or one each and run side by side.
//!
//! It compares the work that each way gets done for the device time that it is charged. Batches that
//! run at once divide that time, so the same measure serves a lone caller and a crowd.

use std::time::{Duration, Instant};

/// A measurement is over after so many batches and seconds, of either pair.
const ENOUGH: [(u32, f64); 2] = [(8, 0.1), (3, 1.5)];
/// The measurements between two trials grow by this factor while trials fail, up to `RAREST`.
const BACKOFF: u32 = 4;
const RAREST: u32 = 1024;
/// Noise may have decided a trial that is closer than this factor, and another costs little.
const CLOSE: f64 = 1.25;
const RAREST_IF_CLOSE: u32 = 16;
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
/// Requests are light once each takes fewer seconds of its batch than the first, and until it takes
/// more than the second. Their clients and messages then need about as many cores as the model does.
const LIGHT: (f64, f64) = (40e-6, 60e-6);
/// The mean requests on the device above which there is a crowd, and below which it has gone.
const CROWD: (f64, f64) = (1.6, 1.3);
const MOST_COUNTED: usize = 3;
/// Of each batch, in those means.
const WEIGHT: f64 = 1.0 / 6.0;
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
    contests: [Contest; 2],
    is_crowded: bool,
    requests: f64,
    leaves_a_core: bool,
    passing: f64,
    seconds: f64,
    /// The mean requests in a batch.
    served: f64,
    is_light: bool,
}

struct Contest {
    best: Width,
    /// Its last measurement, while the other width is on trial.
    to_beat: Option<f64>,
    until_trial: u32,
    gap: u32,
    /// `None` before the first batch of a measurement, which may be cold.
    sums: Option<Sums>,
}

#[derive(Default)]
struct Sums {
    batches: u32,
    bytes: f64,
    charged: f64,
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
        let contest =
            || Contest { best: Width::All, to_beat: None, until_trial: 1, gap: 1, sums: None };
        let (engines, contests) = ([Engine::Closed, Engine::Open(None)], [contest(), contest()]);
        let (is_crowded, leaves_a_core, passing, seconds, is_light) = Default::default();
        let (requests, served) = (1.0, 1.0);
        Self {
            engines,
            contests,
            is_crowded,
            requests,
            leaves_a_core,
            passing,
            seconds,
            served,
            is_light,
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
    pub fn is_light(&self) -> bool {
        self.is_light && !self.is_brief()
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
            (self.leaves_a_core, self.passing, self.is_light) = (false, 0.0, false);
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
        if self.is_contested() && width == self.wanted() {
            let charged = outcome.charged + spun;
            self.contests[usize::from(self.is_crowded)].learn(&Outcome { charged, ..*outcome });
        }
        self.seconds += (seconds - self.seconds) * WEIGHT;
        self.requests += (requests.min(MOST_COUNTED) as f64 - self.requests) * WEIGHT;
        self.is_crowded = self.requests > if self.is_crowded { CROWD.1 } else { CROWD.0 };
        self.served += (outcome.served as f64 - self.served) * WEIGHT;
        self.is_light = self.seconds < self.served * if self.is_light { LIGHT.1 } else { LIGHT.0 };
        self.passing += (outcome.passed_by as f64 / seconds.max(LONG) - self.passing) * WEIGHT;
        self.leaves_a_core = self.passing > if self.leaves_a_core { PASSING.1 } else { PASSING.0 };
    }

    fn is_open(&self, width: Width) -> bool {
        matches!(self.engines[width as usize], Engine::Open(_))
    }

    fn is_contested(&self) -> bool {
        !self.is_light() && (self.is_crowded || self.seconds < LONG)
    }

    fn wanted(&self) -> Width {
        let contest = &self.contests[usize::from(self.is_crowded)];
        match self.is_contested() {
            true => contest.width(),
            false if self.leaves_a_core || self.is_light() => Width::One,
            false => Width::All,
        }
    }
}

impl Contest {
    fn width(&self) -> Width {
        if self.to_beat.is_some() { self.best.other() } else { self.best }
    }

    fn learn(&mut self, outcome: &Outcome) {
        let Some(sums) = &mut self.sums else { return self.sums = Some(Sums::default()) };
        sums.batches += 1;
        sums.bytes += outcome.bytes.max(1) as f64;
        sums.charged += outcome.charged;
        if !ENOUGH.iter().any(|&(batches, time)| sums.batches >= batches && sums.charged >= time) {
            return;
        }
        let handicap = if outcome.width == Width::All { LEAST_GAIN } else { 1.0 };
        let rate = sums.bytes / sums.charged / handicap;
        self.sums = None;
        if let Some(to_beat) = self.to_beat.take() {
            if rate > to_beat {
                (self.best, self.gap) = (outcome.width, 1);
            }
            let rarest = if rate * CLOSE > to_beat { RAREST_IF_CLOSE } else { RAREST };
            self.gap = rarest.min(self.gap * BACKOFF);
            self.until_trial = self.gap;
        } else {
            self.until_trial -= 1;
            self.to_beat = (self.until_trial == 0).then_some(rate);
        }
    }
}
