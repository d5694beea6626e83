//! The counts of one model at one device, and of one client. Their fields are only ever added.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_protocol::{BatchReason, Fallback};
use pillion_scheduler::{Batch, Urgency};
use serde::{Deserialize, Serialize};

use super::records::{Outline, Receipt};
use super::trace;

/// Each histogram's bounds are `first`, twice that, and so on.
const TIME_BOUNDS: (f64, usize) = (16e-6, 21);
const SIZE_BOUNDS: (f64, usize) = (1.0, 11);
/// Larger batches are only in the histogram.
const EXACT_ROWS: usize = 1024;
/// With fewer, it is too early to say why a model does not batch.
const BATCHES_TO_JUDGE: u64 = 8;

pub struct Meter {
    model: String,
    state: Mutex<(Counts, Instant)>,
}

/// Sums over answered requests.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    pub answered: u64,
    pub failed: u64,
    pub queue_us: u64,
    /// Each request counts its rows' part of a batch.
    pub compute_us: f64,
    /// Of the batches that they were in.
    pub batch_rows: u64,
    pub bytes_copied: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    pub device: String,
    pub queued: usize,
    pub requests: u64,
    pub largest_batch: usize,
    /// The device time that its batches were charged.
    pub busy_s: f64,
    #[serde(flatten)]
    pub tally: Tally,
    /// Requests that the CPU served in place of a compiled program.
    pub answered_by_cpu: u64,
    /// Of requests that ran.
    pub queue_s: Histogram,
    /// Of batches.
    pub compute_s: Histogram,
    pub batch_sizes: Histogram,
    /// Requests that failed, by the kind of error.
    pub failures: BTreeMap<String, u64>,
    /// Batches of one row, by their reason, or `shapes` where others of other shapes were waiting.
    pub alone: BTreeMap<String, u64>,
    /// By their rows: how many batches there were, and how long they took.
    #[serde(skip)]
    pub by_rows: Vec<(u64, Duration)>,
    #[serde(skip)]
    pub last_active: Option<Instant>,
}

/// A model's sums over its devices.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    pub queued: usize,
    pub requests: u64,
    pub batches: u64,
    pub rows: u64,
    pub largest_batch: usize,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Histogram {
    /// The first bucket's upper bound. Each further one's is twice the last.
    pub first: f64,
    /// Not cumulative. What lies above the last is in `count` alone.
    pub buckets: Vec<u64>,
    pub count: u64,
    pub sum: f64,
}

impl Meter {
    pub fn new(model: &str, device: String) -> Arc<Self> {
        let [queue_s, compute_s, batch_sizes] = [TIME_BOUNDS, TIME_BOUNDS, SIZE_BOUNDS]
            .map(|(first, len)| Histogram { first, buckets: vec![0; len], ..Histogram::default() });
        let counts = Counts { device, queue_s, compute_s, batch_sizes, ..Counts::default() };
        Arc::new(Self { model: model.to_owned(), state: Mutex::new((counts, Instant::now())) })
    }

    pub fn counts(&self) -> Counts {
        let (counts, last_active) = &*self.state.lock();
        Counts { last_active: (counts.requests > 0).then_some(*last_active), ..counts.clone() }
    }

    pub fn last_active(&self) -> Instant {
        self.state.lock().1
    }

    pub fn note_request(&self, arrived: Instant) {
        let (counts, last_active) = &mut *self.state.lock();
        counts.requests += 1;
        *last_active = arrived.max(*last_active);
    }

    /// Counts the batch as started. [`Meter::note_batch`] follows.
    pub fn outline(&self, batch: &Batch, requests: usize, rows: usize) -> Outline {
        let counts = &mut self.state.lock().0;
        counts.batch_sizes.add(rows as f64);
        counts.largest_batch = counts.largest_batch.max(rows);
        if (counts.by_rows.len()..=EXACT_ROWS).contains(&rows) {
            counts.by_rows.resize(rows + 1, Default::default());
        }
        counts.by_rows.get_mut(rows).into_iter().for_each(|(batches, _)| *batches += 1);
        if rows == 1 {
            let could_wait = matches!(batch.reason, BatchReason::Idle | BatchReason::Waited);
            count(
                &mut counts.alone,
                if could_wait && batch.left_other_shapes { "shapes" } else { batch.reason.name() },
            );
        }
        Outline { rows, requests, reason: batch.reason }
    }

    pub fn note_batch(&self, outline: Outline, time: Range<Instant>, charged: Duration) {
        let (counts, last_active) = &mut *self.state.lock();
        counts.compute_s.add((time.end - time.start).as_secs_f64());
        counts
            .by_rows
            .get_mut(outline.rows)
            .into_iter()
            .for_each(|it| it.1 += time.end - time.start);
        counts.busy_s += charged.as_secs_f64();
        *last_active = time.end;
        trace::batch(&self.model, &counts.device, outline, time);
    }

    pub fn note_answer(&self, urgency: &Urgency, receipt: &Receipt) {
        let counts = &mut self.state.lock().0;
        counts.tally.add(receipt);
        match receipt.failure {
            Some(kind) => count(&mut counts.failures, &format!("{kind:?}")),
            None => {
                counts.queue_s.add(receipt.stats.queue_us / 1e6);
                counts.answered_by_cpu += u64::from(receipt.stats.fallback == Some(Fallback::Cpu));
            }
        }
        trace::request(&self.model, urgency, receipt);
    }
}

fn count(counts: &mut BTreeMap<String, u64>, key: &str) {
    match counts.get_mut(key) {
        Some(count) => *count += 1,
        None => _ = counts.insert(key.to_owned(), 1),
    }
}

impl Tally {
    pub fn add(&mut self, Receipt { stats, own_compute_us, failure }: &Receipt) {
        self.answered += 1;
        self.failed += u64::from(failure.is_some());
        self.queue_us += stats.queue_us.round() as u64;
        self.compute_us += own_compute_us;
        self.batch_rows += u64::from(stats.batch_size);
        self.bytes_copied += stats.bytes_copied;
    }

    /// Field by field, with `sign` 1 or -1.
    pub fn plus(self, sign: i64, other: Self) -> Self {
        let add = |own: u64, other: u64| own.saturating_add_signed(sign * other.cast_signed());
        Self {
            answered: add(self.answered, other.answered),
            failed: add(self.failed, other.failed),
            queue_us: add(self.queue_us, other.queue_us),
            compute_us: (self.compute_us + sign as f64 * other.compute_us).max(0.0),
            batch_rows: add(self.batch_rows, other.batch_rows),
            bytes_copied: add(self.bytes_copied, other.bytes_copied),
        }
    }
}

impl Histogram {
    fn add(&mut self, value: f64) {
        let at = ((value / self.first).ceil() as u64).next_power_of_two().ilog2();
        self.buckets.get_mut(at as usize).into_iter().for_each(|bucket| *bucket += 1);
        self.count += 1;
        self.sum += value;
    }
}

impl Activity {
    pub fn of(devices: &[Counts]) -> Self {
        devices.iter().fold(Self::default(), |all, one| Self {
            queued: all.queued + one.queued,
            requests: all.requests + one.requests,
            batches: all.batches + one.batch_sizes.count,
            rows: all.rows + one.batch_sizes.sum as u64,
            largest_batch: all.largest_batch.max(one.largest_batch),
        })
    }
}

/// For a model that may be batched: why most of its batches have had one row, if they have.
pub fn why_not_batching(devices: &[Counts]) -> Option<String> {
    let mut alone = BTreeMap::<&str, u64>::new();
    for (reason, count) in devices.iter().flat_map(|counts| &counts.alone) {
        *alone.entry(reason).or_default() += count;
    }
    let (lone, batches) = (alone.values().sum::<u64>(), Activity::of(devices).batches);
    let (reason, _) = alone.into_iter().max_by_key(|&(_, count)| count)?;
    let why = match reason {
        // The tuner already waits where that pays, so `max_wait` is no cure.
        "idle" => "no other request was waiting when they began, so there was nothing to gain",
        "waited" => "no other request came while they waited; a `max_wait` only delays them",
        "shapes" => {
            "the requests that were waiting had other shapes; send fewer shapes, or ask \
             `pillion check --pad` whether padding would keep the answers"
        }
        "deadline" => "their timeouts are too short to wait for others",
        "capped" => "two rows would pass `latency_target`, or `slice` while clients compete",
        "enough" => "two rows take nearly as long together as apart",
        "unbatched" => "their inputs differ in their first axis, or hold strings or nothing",
        "full" => "`max_batch` is 1, or the next request did not fit",
        _ => return None,
    };
    (batches >= BATCHES_TO_JUDGE && 2 * lone > batches)
        .then(|| format!("{lone} of {batches} batches had one row: {why}"))
}
