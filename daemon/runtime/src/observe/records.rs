//! What meters and the trace are told of requests and batches.

use pillion_protocol::{BatchReason, ErrorKind, Stats};

/// How a request ended.
pub struct Receipt {
    pub stats: Stats,
    /// Its rows' part of its batches' time.
    pub own_compute_us: f64,
    pub failure: Option<ErrorKind>,
}

/// What is kept of a batch while it runs.
#[derive(Clone, Copy)]
pub struct Outline {
    pub rows: usize,
    pub requests: usize,
    pub reason: BatchReason,
}
