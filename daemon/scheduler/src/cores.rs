//! Whether a model's batches take all cores, or leave half of them to the clients.
//!
//! Where requests are light, their clients may need as many cores as the model does. A further engine
//! then only takes turns with them, and halves the batches. Cheap clients leave it room, and only
//! trying tells the two apart. The measure is requests a second, as the clients' time counts too.

use std::time::{Duration, Instant};

use super::contest::Contest;
use super::threads::{Outcome, WEIGHT};

/// Requests are light once each takes fewer seconds of its batch than the first, and until it takes
/// more than the second.
const LIGHT: (f64, f64) = (150e-6, 200e-6);
/// With fewer requests in the mean batch, there is no crowd to make room for.
const FEWEST_SERVED: f64 = 2.0;
/// What half of the cores must gain. Where the clients set the pace, the two ways tie.
const LEAST_GAIN: f64 = 1.05;
/// After this long with no answer, the clients have paused.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
enum Cores {
    Half,
    All,
}

pub struct CoreTuner {
    contest: Contest<Cores>,
    /// The means of a batch.
    seconds: f64,
    served: f64,
    is_light: bool,
    last_end: Option<Instant>,
}

impl CoreTuner {
    pub fn new() -> Self {
        let contest = Contest::new(Cores::All, Cores::Half);
        Self { contest, seconds: 0.0, served: 1.0, is_light: false, last_end: None }
    }

    pub fn takes_half(&self) -> bool {
        self.is_light && self.contest.way() == Cores::Half
    }

    /// `is_usual` unless the batch was a trial of something else.
    pub fn learn(&mut self, &Outcome { seconds, served, ended, .. }: &Outcome, is_usual: bool) {
        let since_last = self.last_end.replace(ended).map(|last| ended.duration_since(last));
        match since_last.filter(|&time| self.is_light && is_usual && time < PAUSE) {
            Some(time) => {
                let handicap = if self.takes_half() { LEAST_GAIN } else { 1.0 };
                self.contest.learn(served as f64 / handicap, time.as_secs_f64());
            }
            None => self.contest.measure_again(),
        }
        self.seconds += (seconds - self.seconds) * WEIGHT;
        self.served += (served as f64 - self.served) * WEIGHT;
        let most = if self.is_light { LIGHT.1 } else { LIGHT.0 };
        self.is_light = self.served >= FEWEST_SERVED && self.seconds < self.served * most;
    }
}
