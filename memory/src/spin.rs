//! Waiting without sleeping, for only as long as that pays and takes nothing from others.
//!
//! A spin offers its core to other threads, and ends if one takes it. After a spin that failed or lost
//! its core, the caller sleeps through its next waits. Nobody spins on a single core.

use std::time::{Duration, Instant};

/// Going to sleep and being woken takes more CPU time than this, so it is never a loss.
const FREE: Duration = Duration::from_micros(4);
/// Long enough for a peer to wake up and answer.
const LONGEST: Duration = Duration::from_micros(60);
/// The same for a peer with an HTTP or gRPC library.
const LONGEST_FOR_SLOW_PEERS: Duration = Duration::from_micros(200);
/// Offering the core to others takes longer than this if anybody takes it.
const UNCONTESTED: Duration = Duration::from_micros(4);
/// Under a CPU quota, spinning beyond [`FREE`] gets one part in this many of the time...
const QUOTA_SHARE: u32 = 50;
/// ...and can save up this much.
const BURST_BUDGET: Duration = Duration::from_millis(2);
const POLLS_PER_CLOCK: u32 = 16;
/// The most waits that are slept through after spins that failed, or after losing the core.
const MOST_SKIPS: u32 = 512;
const MOST_SKIPS_FOR_LOSS: u32 = 16 << 10;

/// What a process has to run on.
#[derive(Clone, Copy, Debug)]
pub struct Cores {
    /// The lower of those that it may run on, and its cgroup's quota.
    pub count: usize,
    /// The quota is the lower, so a core that looks idle is not free.
    pub has_quota: bool,
}

pub struct Spinner {
    cores: Cores,
    longest: Duration,
    /// Doubles with each failure, and halves with each success.
    backoff: u32,
    skips: u32,
    budget: (Duration, Instant),
}

impl Cores {
    pub fn available() -> Self {
        let count = std::thread::available_parallelism().map_or(1, usize::from);
        let allowed = rustix::thread::sched_getaffinity(None).map_or(0, |set| set.count());
        Self { count, has_quota: count < allowed as usize }
    }
}

impl Spinner {
    pub fn new(cores: Cores) -> Self {
        Self {
            cores,
            longest: LONGEST,
            backoff: 0,
            skips: 0,
            budget: (BURST_BUDGET, Instant::now()),
        }
    }

    pub fn for_slow_peers(cores: Cores) -> Self {
        Self { longest: LONGEST_FOR_SLOW_PEERS, ..Self::new(cores) }
    }

    /// Whether to spin through the wait that begins now. Ask once for each.
    pub fn is_worthwhile(&mut self) -> bool {
        let is_due = self.skips == 0;
        self.skips = self.skips.saturating_sub(1);
        is_due && self.cores.count > 1
    }

    /// Gives whether `has_news` said so in time. Now and then, that is told the time.
    #[inline]
    pub fn spin(&mut self, has_news: impl FnMut(Option<Instant>) -> bool) -> bool {
        self.spin_for(self.longest, has_news)
    }

    /// For news that is known to be due within `longest`.
    #[inline]
    pub fn spin_for(
        &mut self,
        longest: Duration,
        mut has_news: impl FnMut(Option<Instant>) -> bool,
    ) -> bool {
        let mut burst = |now| {
            (0..POLLS_PER_CLOCK).any(|poll| {
                (poll > 0).then(std::hint::spin_loop);
                has_news(if poll == 0 { now } else { None })
            })
        };
        if burst(None) {
            self.backoff /= 2;
            return true;
        }
        let started = Instant::now();
        let (longest, mut now, mut lost) =
            (self.allowance(longest, started), started, Duration::ZERO);
        let succeeded = loop {
            if burst(Some(now)) {
                break true;
            }
            now = Instant::now();
            if now > started + longest || lost > UNCONTESTED {
                break false;
            }
            if now > started + FREE {
                rustix::thread::sched_yield();
                lost = now.elapsed();
            }
        };
        self.settle(succeeded, now - started, lost);
        succeeded
    }

    /// For an event loop, which `has_news` must let run.
    pub async fn spin_in_a_loop(&mut self, mut has_news: impl AsyncFnMut() -> bool) {
        if self.cores.has_quota {
            return;
        }
        let (started, mut lost) = (Instant::now(), Duration::ZERO);
        let succeeded = loop {
            let (succeeded, now) = (has_news().await, Instant::now());
            if succeeded || now > started + self.longest || lost > UNCONTESTED {
                break succeeded;
            }
            rustix::thread::sched_yield();
            lost = now.elapsed();
        };
        self.settle(succeeded, Duration::ZERO, lost);
    }

    fn allowance(&mut self, longest: Duration, now: Instant) -> Duration {
        if !self.cores.has_quota {
            return longest;
        }
        let (saved, counted) = self.budget;
        self.budget = (BURST_BUDGET.min(saved + now.duration_since(counted) / QUOTA_SHARE), now);
        longest.min(FREE + self.budget.0)
    }

    /// `lost` is how long the last offer of the core took.
    fn settle(&mut self, succeeded: bool, spent: Duration, lost: Duration) {
        self.budget.0 = self.budget.0.saturating_sub(spent.saturating_sub(FREE));
        if succeeded && lost <= UNCONTESTED {
            self.backoff /= 2;
            return;
        }
        // A wait for each microsecond, so that whole time slices are rarely given away.
        let for_loss = lost.as_micros().min(MOST_SKIPS_FOR_LOSS.into()) as u32;
        self.skips = self.backoff + for_loss;
        self.backoff = (2 * self.backoff + 1).min(MOST_SKIPS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLENTY: Cores = Cores { count: 8, has_quota: false };

    /// Of 10,000 waits, how many are spun through.
    fn spins(spinner: &mut Spinner, succeeded: bool, lost: Duration) -> usize {
        let wait = |_: &u32| {
            spinner.is_worthwhile() && {
                spinner.settle(succeeded, LONGEST, lost);
                true
            }
        };
        (0..10_000).filter(wait).count()
    }

    #[test]
    fn it_spins_while_that_pays_and_hardly_otherwise() {
        let mut spinner = Spinner::new(PLENTY);
        assert!(spins(&mut spinner, false, Duration::ZERO) < 40);
        assert!(spins(&mut spinner, true, Duration::ZERO) > 9000);
        assert!(spins(&mut spinner, true, Duration::from_millis(3)) < 5);
        assert_eq!(spins(&mut Spinner::new(Cores { count: 1, ..PLENTY }), true, Duration::ZERO), 0);
    }

    #[test]
    fn under_a_quota_long_spins_get_their_share() {
        let mut spinner = Spinner::new(Cores { has_quota: true, ..PLENTY });
        let (start, mut spent) = (Instant::now(), Duration::ZERO);
        for wait in 0..10_000 {
            let allowed = spinner.allowance(LONGEST, start + wait * Duration::from_micros(100));
            spinner.settle(true, allowed, Duration::ZERO);
            spent += allowed - FREE;
        }
        assert!((20..=22).contains(&spent.as_millis()), "{spent:?}");
    }

    #[test]
    fn a_spin_ends_with_news_or_by_itself() {
        let (mut spinner, mut polls) = (Spinner::new(PLENTY), 0);
        assert!(spinner.spin(|_| {
            polls += 1;
            polls == 3
        }));
        assert!(!spinner.spin(|_| false));
    }
}
