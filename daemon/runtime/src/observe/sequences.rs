//! Counts the sequences of a model or a client.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

#[derive(Default)]
pub struct SequenceMeter {
    open: AtomicUsize,
    state_bytes: AtomicUsize,
    started: AtomicU64,
    expired: AtomicU64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SequenceCounts {
    pub open: usize,
    /// Of both copies.
    pub state_bytes: usize,
    pub started: u64,
    /// Those that their idle limit has ended.
    pub expired: u64,
}

/// Counts a sequence as open until it is dropped.
pub struct OpenSequence {
    meters: [Arc<SequenceMeter>; 2],
    state_bytes: usize,
}

impl SequenceMeter {
    pub fn counts(&self) -> SequenceCounts {
        SequenceCounts {
            open: self.open.load(Relaxed),
            state_bytes: self.state_bytes.load(Relaxed),
            started: self.started.load(Relaxed),
            expired: self.expired.load(Relaxed),
        }
    }
}

impl OpenSequence {
    pub fn new(meters: [Arc<SequenceMeter>; 2]) -> Self {
        for meter in &meters {
            meter.open.fetch_add(1, Relaxed);
            meter.started.fetch_add(1, Relaxed);
        }
        Self { meters, state_bytes: 0 }
    }

    pub fn set_bytes(&mut self, bytes: usize) {
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.state_bytes, bytes));
        if change != 0 {
            self.meters.iter().for_each(|meter| _ = meter.state_bytes.fetch_add(change, Relaxed));
        }
    }

    pub fn note_expiry(&self) {
        self.meters.iter().for_each(|meter| _ = meter.expired.fetch_add(1, Relaxed));
    }
}

impl Drop for OpenSequence {
    fn drop(&mut self) {
        self.set_bytes(0);
        self.meters.iter().for_each(|meter| _ = meter.open.fetch_sub(1, Relaxed));
    }
}
