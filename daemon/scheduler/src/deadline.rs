//! The least that a request will take, so that one with less time than that can be refused.
//!
//! The tuner's estimates are guesses, which a batch corrects. A refused request corrects nothing,
//! so this goes by recent measurements alone, and errs on the side of running it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use pillion_protocol::{Error, error};

/// The quickest of this many batches counts.
const REMEMBERED: usize = 32;
/// Nothing is refused unless this many batches are fresh. So refusals end by themselves.
const EVIDENCE: usize = 8;
/// A batch is fresh for this many seconds...
const FRESH_SECONDS: f64 = 2.0;
/// ...or this many times the quickest one's time, so that hopeless work gets a fifth of a device.
const FRESH_BATCHES: f64 = 5.0 * EVIDENCE as f64;
/// A request may be this much quicker than any before it.
const MARGIN: f64 = 0.75;

/// Why a request was not queued.
#[derive(Debug, PartialEq)]
pub enum Refusal {
    Closed,
    TooLate {
        left: Duration,
        needed: Duration,
        /// Those of its own connection that count in `needed`.
        rows_ahead: usize,
    },
}

/// The last batches of one size of row, the latest first.
pub struct RecentBatches(VecDeque<Sample>);

struct Sample {
    rows: usize,
    seconds: f64,
    ended: Instant,
}

/// How a model's rows get through its engines.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub max_batch: usize,
    pub concurrency: usize,
}

impl Default for RecentBatches {
    fn default() -> Self {
        Self(VecDeque::with_capacity(REMEMBERED))
    }
}

impl RecentBatches {
    pub fn note(&mut self, rows: usize, seconds: f64, ended: Instant) {
        self.0.truncate(REMEMBERED - 1);
        self.0.push_front(Sample { rows, seconds, ended });
    }

    /// A quick test that spares most requests [`RecentBatches::refusal`].
    pub fn is_ample(&self, left: Duration, rows: usize, capacity: Capacity) -> bool {
        let batches = rows.div_ceil(capacity.max_batch) as f64;
        self.0.front().is_none_or(|latest| batches * latest.seconds <= left.as_secs_f64())
    }

    /// For a request of `rows`. `ahead` has the rows and deadline of each that must go before it.
    pub fn refusal(
        &self,
        rows: usize,
        ahead: impl Iterator<Item = (usize, Option<Instant>)>,
        Capacity { max_batch, concurrency }: Capacity,
        now: Instant,
        left: Duration,
    ) -> Option<Refusal> {
        let age = now.duration_since(self.0.get(EVIDENCE - 1)?.ended).as_secs_f64();
        let quickest = self.0.iter().map(|sample| sample.seconds).reduce(f64::min)?;
        if age > FRESH_SECONDS.max(FRESH_BATCHES * quickest) {
            return None;
        }
        let full = self.least_time(max_batch);
        let refusal = |rows_ahead: usize| {
            // Other engines may still be running what was ahead.
            let all = rows + rows_ahead.saturating_sub((concurrency - 1) * max_batch);
            let each = all.div_ceil(concurrency);
            let seconds = (each / max_batch) as f64 * full + self.least_time(each % max_batch);
            let needed = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
            (seconds * MARGIN > left.as_secs_f64()).then_some(Refusal::TooLate {
                left,
                needed,
                rows_ahead,
            })
        };
        // A request holds up those behind it only until its own deadline.
        let rows_by = |at: Instant| {
            (at.duration_since(now).as_secs_f64() / full * (max_batch * concurrency) as f64)
                as usize
        };
        refusal(0).or_else(|| {
            refusal(ahead.fold(0, |before, (rows, deadline)| {
                deadline.map_or(usize::MAX, rows_by).clamp(before, before + rows)
            }))
        })
    }

    /// In seconds. It is 0 unless a fresh batch was no larger, as a smaller one may be any quicker.
    fn least_time(&self, rows: usize) -> f64 {
        if self.0.iter().take(EVIDENCE).all(|sample| sample.rows > rows) {
            return 0.0;
        }
        let time = |sample: &Sample| sample.seconds * (rows as f64 / sample.rows as f64).min(1.0);
        self.0.iter().map(time).fold(f64::INFINITY, f64::min)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let Refusal::TooLate { left, needed, rows_ahead } = refusal else {
            return error!(Unavailable, "the daemon is stopping");
        };
        let work = match rows_ahead {
            0 => "its run takes".into(),
            _ => format!("its run and the {rows_ahead} rows that its connection has queued take"),
        };
        error!(
            DeadlineExceeded,
            "the timeout cannot be met, so the request was refused: {left:.1?} is left, and going \
             by the model's last batches, {work} at least {needed:.1?}"
        )
    }
}
