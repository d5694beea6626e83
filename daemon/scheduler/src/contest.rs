//! Keeps the better of two ways to run, and now and then tries the other.

/// A measurement is over after so many batches and seconds, of either pair.
const ENOUGH: [(u32, f64); 2] = [(8, 0.1), (3, 1.5)];
/// The measurements between two trials grow by this factor while trials fail, up to `RAREST`.
const BACKOFF: u32 = 4;
const RAREST: u32 = 1024;
/// Noise may have decided a trial that is closer than this factor, and another costs little.
const CLOSE: f64 = 1.25;
const RAREST_IF_CLOSE: u32 = 16;

pub struct Contest<Way> {
    best: Way,
    other: Way,
    /// The last measurement of the best, while the other is on trial.
    to_beat: Option<f64>,
    until_trial: u32,
    gap: u32,
    /// `None` before the first batch of a measurement, which may be cold.
    sums: Option<Sums>,
}

#[derive(Default)]
struct Sums {
    batches: u32,
    work: f64,
    seconds: f64,
}

impl<Way: Copy> Contest<Way> {
    pub fn new(best: Way, other: Way) -> Self {
        Self { best, other, to_beat: None, until_trial: 1, gap: 1, sums: None }
    }

    pub fn best(&self) -> Way {
        self.best
    }

    /// For the next batch.
    pub fn way(&self) -> Way {
        if self.to_beat.is_some() { self.other } else { self.best }
    }

    /// Something else has disturbed the measurement that is under way.
    pub fn measure_again(&mut self) {
        self.sums = None;
    }

    /// Of a batch that ran in [`Contest::way`].
    pub fn learn(&mut self, work: f64, seconds: f64) {
        let Some(sums) = &mut self.sums else { return self.sums = Some(Sums::default()) };
        sums.batches += 1;
        sums.work += work;
        sums.seconds += seconds;
        if !ENOUGH.iter().any(|&(batches, time)| sums.batches >= batches && sums.seconds >= time) {
            return;
        }
        let rate = sums.work / sums.seconds;
        self.sums = None;
        if let Some(to_beat) = self.to_beat.take() {
            if rate > to_beat {
                (self.best, self.other, self.gap) = (self.other, self.best, 1);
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
