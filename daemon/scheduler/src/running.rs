//! The batches that are running on a device, and the part of its time that each has had.

use std::time::{Duration, Instant};

use super::queue::Payers;

/// A run that takes this many times both its slice and its estimate may never end.
const OVERRUN: f64 = 4.0;

pub type QueueId = usize;
pub type RunId = usize;

pub struct Run {
    pub queue: QueueId,
    pub started: Instant,
    /// That of its first request.
    pub(super) connection: u64,
    pub(super) requests: usize,
    pub threads: usize,
    /// In seconds: what it was charged at its start.
    pub(super) estimate: f64,
    /// At its start. `None` if it does not use the device.
    pub(super) clock: Option<Clock>,
    pub(super) bytes_each: usize,
    pub(super) payers: Payers,
    pub(super) priority: i32,
    pub(super) is_suspect: bool,
    pub(super) is_trial: bool,
    pub(super) has_failed: bool,
}

/// Device time, which batches that run at once divide by their threads.
#[derive(Clone, Copy)]
pub struct Clock {
    /// The threads that the device runs at once. A GPU counts as one, which any batch can fill.
    pub cores: usize,
    /// The seconds of a batch of one thread that had been running for ever.
    per_thread: f64,
    /// The same, less what it lost to threads beyond the cores.
    unhindered: f64,
    pub busy: f64,
    threads: usize,
    starts: u64,
    read: Option<Instant>,
}

impl Run {
    /// One that has been charged nothing, and is not on the device's clock.
    pub(super) fn new(queue: QueueId, connection: u64, threads: usize, started: Instant) -> Self {
        Self {
            queue,
            started,
            connection,
            requests: 1,
            threads,
            estimate: 0.0,
            clock: None,
            bytes_each: 0,
            payers: Payers::new(),
            priority: 0,
            is_suspect: false,
            is_trial: false,
            has_failed: false,
        }
    }

    /// 0 for direct calls.
    pub fn rows(&self) -> usize {
        self.payers.iter().map(|&(_, rows)| rows).sum()
    }

    pub(super) fn overruns_at(&self, slice: Duration) -> Instant {
        self.started + Duration::from_secs_f64(OVERRUN * self.estimate.max(slice.as_secs_f64()))
    }

    /// Its part of the device's time until `clock` was read, in seconds.
    pub(super) fn used(&self, clock: &Clock) -> Option<f64> {
        Some((clock.per_thread - self.clock?.per_thread) * self.threads as f64)
    }

    /// The batches that started after it, until then.
    pub(super) fn passed_by(&self, clock: &Clock) -> u64 {
        self.clock.map_or(0, |own| clock.starts - own.starts)
    }

    /// What it would have taken until then, had the device not been overbooked.
    pub(super) fn unhindered(&self, clock: &Clock) -> Option<f64> {
        Some(clock.unhindered - self.clock?.unhindered)
    }
}

impl Clock {
    pub fn new(cores: usize) -> Self {
        let (per_thread, unhindered, busy, threads, starts, read) = Default::default();
        Self { cores, per_thread, unhindered, busy, threads, starts, read }
    }

    /// From now on, `change` more threads are running.
    pub fn advance(&mut self, now: Instant, change: isize) {
        // Threads read the time before they get here, and so not quite in order.
        let last = self.read.replace(self.read.map_or(now, |last| last.max(now)));
        if let Some(last) = last.filter(|_| self.threads > 0) {
            let seconds = now.duration_since(last).as_secs_f64();
            self.busy += seconds;
            self.per_thread += seconds / self.threads as f64;
            self.unhindered += seconds * (self.cores as f64 / self.threads as f64).min(1.0);
        }
        self.threads = self.threads.saturating_add_signed(change);
        self.starts += u64::from(change > 0);
    }

    pub fn at(mut self, now: Instant) -> Self {
        self.advance(now, 0);
        self
    }
}
