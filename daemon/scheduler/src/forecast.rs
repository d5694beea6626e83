//! Whether requests are about to arrive, going by what followed earlier answers.

use std::time::{Duration, Instant};

/// The weight of each request that came in time, or did not.
const WEIGHT: f64 = 1.0 / 16.0;
const TRUSTED: f64 = 0.75;
/// A timer is too coarse for a shorter wait.
const SHORTEST: Duration = Duration::from_micros(25);
const LONGEST: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Forecast {
    /// One for each answer that no request has followed yet.
    pub awaited: usize,
    until: Option<Instant>,
    /// About the share of recent answers that a request followed in time.
    trust: f64,
    /// The time of the last answers, until a request or a batch follows.
    answered: Option<Instant>,
    /// How long the engine was idle before the requests that now wait.
    pub lull: Duration,
}

impl Forecast {
    /// `worth` is the longest that it would pay to wait for what follows these answers.
    pub fn note_answers(&mut self, count: usize, worth: Duration, now: Instant) {
        self.give_up_on_the_late(now);
        self.answered = Some(now);
        if worth >= SHORTEST {
            self.awaited += count;
            self.until = Some(now + worth.min(LONGEST));
        }
    }

    pub fn note_arrival(&mut self, now: Instant) {
        self.give_up_on_the_late(now);
        if let Some(answered) = self.answered.take() {
            self.lull = now.duration_since(answered);
        }
        if self.awaited > 0 {
            self.awaited -= 1;
            self.trust += (1.0 - self.trust) * WEIGHT;
        }
    }

    pub fn note_batch(&mut self) {
        (self.answered, self.lull) = (None, Duration::ZERO);
    }

    /// The time by which more are likely to come, if any are.
    pub fn more_by(&self, now: Instant) -> Option<Instant> {
        self.until.filter(|&until| self.awaited > 0 && self.trust > TRUSTED && now < until)
    }

    fn give_up_on_the_late(&mut self, now: Instant) {
        if self.until.take_if(|until| *until < now).is_some() {
            self.trust *= (1.0 - WEIGHT).powi(std::mem::take(&mut self.awaited) as i32);
        }
    }
}
