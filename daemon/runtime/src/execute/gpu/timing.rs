//! When to look for the end of a chain. No interrupt tells of it, so the loop sleeps until it is
//! nearly due, spins through that moment, and after that looks less and less often.

use std::time::{Duration, Instant};

use foldhash::HashMap;

/// The spin starts this long before the end is due, since a timer can be nearly as late, and goes
/// on for as long after.
const MARGIN: Duration = Duration::from_micros(150);
/// A late chain is looked at again after this part of the time that it is late, within bounds.
const BACK_OFF: u32 = 8;
const SHORTEST_SLEEP: Duration = Duration::from_micros(25);
const LONGEST_SLEEP: Duration = Duration::from_millis(5);
/// From this late on, the driver is asked too. A fault never writes its signal.
const SUSPICIOUS: Duration = Duration::from_millis(1);
const KINDS: usize = 4096;

/// By the kind of chain.
#[derive(Default)]
pub struct Durations(HashMap<u64, History>);

#[derive(Default)]
struct History {
    /// For how long each of the last few was still seen running.
    times: [Duration; 4],
    /// How many in a row had ended before the loop woke up for them.
    overslept: u32,
}

/// Of one chain.
#[derive(Clone, Copy)]
pub struct Timing {
    started: Instant,
    due: Instant,
    last_seen_running: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wait {
    SpinUntil(Instant),
    SleepUntil(Instant),
}

impl Durations {
    /// It expects the quickest of them, since sleeping past the end costs more than looking early.
    pub fn start(&self, kind: u64, now: Instant) -> Timing {
        let expected = self.0.get(&kind).and_then(|history| history.times.into_iter().min());
        Timing { started: now, due: now + expected.unwrap_or_default(), last_seen_running: now }
    }

    /// The chain has just been found done.
    pub fn learn(&mut self, kind: u64, Timing { started, due, last_seen_running }: Timing) {
        if self.0.len() >= KINDS {
            self.0.clear();
        }
        let History { times, overslept } = self.0.entry(kind).or_default();
        let mut time = last_seen_running - started;
        if last_seen_running + MARGIN < due {
            // Nothing tells how much sooner it ended. Once, that is jitter; again, a quicker pace.
            let expected = due - started;
            time = time.max(expected - expected / (64 >> (2 * *overslept)).max(2));
            *overslept = (*overslept + 1).min(3);
        } else {
            *overslept = 0;
        }
        times.rotate_right(1);
        times[0] = time;
    }
}

impl Timing {
    pub fn note_running(&mut self, now: Instant) {
        self.last_seen_running = now;
    }

    pub fn is_nearly_due(&self, now: Instant) -> bool {
        now + MARGIN >= self.due
    }

    pub fn is_suspicious(&self, now: Instant) -> bool {
        now > self.due + SUSPICIOUS
    }

    pub fn wait(&self, now: Instant, may_spin: bool) -> Wait {
        if !self.is_nearly_due(now) {
            Wait::SleepUntil(self.due - MARGIN)
        } else if may_spin && now < self.due + MARGIN {
            Wait::SpinUntil(self.due + MARGIN)
        } else {
            let pause =
                (now.duration_since(self.due) / BACK_OFF).clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
            Wait::SleepUntil(self.due.max(now + pause))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Waits for a chain on virtual time. Gives how late its end is seen, and the time spun.
    fn wait_for(
        durations: &mut Durations,
        takes: Duration,
        may_spin: bool,
    ) -> (Duration, Duration) {
        let mut now = Instant::now();
        let (mut timing, end, mut spun) = (durations.start(0, now), now + takes, Duration::ZERO);
        while now < end {
            timing.note_running(now);
            match timing.wait(now, may_spin) {
                Wait::SleepUntil(at) => now = at + Duration::from_micros(60),
                Wait::SpinUntil(_) => {
                    now += Duration::from_micros(1);
                    spun += Duration::from_micros(1);
                }
            }
        }
        durations.learn(0, timing);
        (now - end, spun)
    }

    #[test]
    fn a_steady_chain_is_seen_at_once_for_a_short_spin_however_long_it_takes() {
        for micros in [20, 300, 2_000, 50_000] {
            let mut durations = Durations::default();
            let mut wait = |_| wait_for(&mut durations, Duration::from_micros(micros), true);
            let waits: Vec<_> = (0..40).map(&mut wait).collect();
            assert!(waits.iter().all(|&(_, spun)| spun <= 2 * MARGIN), "{micros}");
            assert!(
                waits[30..].iter().all(|&(late, _)| late.as_micros() <= 1),
                "{micros}: {waits:?}"
            );
        }
    }

    #[test]
    fn a_slow_run_delays_no_other_and_a_quicker_pace_is_soon_learned() {
        let (mut durations, usual) = (Durations::default(), Duration::from_millis(2));
        (0..30).for_each(|_| _ = wait_for(&mut durations, usual, true));
        wait_for(&mut durations, 500 * usual, true);
        assert!(wait_for(&mut durations, usual, true).0.as_micros() <= 1);
        let late: Vec<_> = (0..12).map(|_| wait_for(&mut durations, usual / 8, true).0).collect();
        assert!(late[11].as_micros() <= 1, "{late:?}");
    }

    #[test]
    fn with_no_core_to_spare_it_never_spins() {
        let mut durations = Durations::default();
        for _ in 0..40 {
            let (late, spun) = wait_for(&mut durations, Duration::from_millis(2), false);
            assert!(spun.is_zero() && late < Duration::from_micros(400), "{late:?}");
        }
    }
}
