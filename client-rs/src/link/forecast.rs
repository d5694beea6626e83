//! When a GPU's next answer is due, so that a caller sleeps until just before it and spins through
//! that moment. Being woken for it would take longer than all the rest of the call's overhead.

use std::time::{Duration, Instant};

/// A timer can be nearly this late. The spin lasts twice as long, at most.
pub const MARGIN: Duration = Duration::from_micros(150);

#[derive(Default)]
pub struct Forecast {
    /// The last few waits for a GPU's answer. Empty unless the last answer was one.
    waits: Option<[Duration; 4]>,
    waiting_since: Option<Instant>,
}

impl Forecast {
    pub fn is_known(&self) -> bool {
        self.waits.is_some()
    }

    /// Gives whether the wait begins now.
    pub fn begin(&mut self, now: Instant) -> bool {
        self.waiting_since.is_none() && self.waiting_since.replace(now).is_none()
    }

    /// It expects the shortest, since sleeping past an answer costs more than looking early.
    pub fn time_to_spin(&self) -> Option<Instant> {
        Some(self.waiting_since? + self.waits?.into_iter().min()?.saturating_sub(MARGIN))
    }

    pub fn note_answer(&mut self, is_from_gpu: bool, now: impl FnOnce() -> Instant) {
        let since = self.waiting_since.take();
        if !is_from_gpu {
            self.waits = None;
            return;
        }
        let waits = self.waits.get_or_insert_default();
        if let Some(since) = since {
            *waits = [now() - since, waits[0], waits[1], waits[2]];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Waits for an answer, and gives how long it would have slept first.
    fn wait(forecast: &mut Forecast, micros: u64, is_from_gpu: bool) -> Option<u128> {
        let start = Instant::now();
        assert!(forecast.begin(start) && !forecast.begin(start + MARGIN));
        let slept = forecast.time_to_spin().map(|time| (time - start).as_micros());
        forecast.note_answer(is_from_gpu, || start + Duration::from_micros(micros));
        slept
    }

    #[test]
    fn it_wakes_just_before_the_quickest_recent_answer_of_a_gpu_and_never_for_the_cpu() {
        let mut forecast = Forecast::default();
        assert_eq!(wait(&mut forecast, 1000, true), None);
        let slept = [1000, 1000, 9000, 1000, 400, 1000].map(|it| wait(&mut forecast, it, true));
        assert_eq!(slept, [0, 0, 0, 850, 850, 250].map(Some));
        wait(&mut forecast, 1000, false);
        assert!(!forecast.is_known());
    }
}
