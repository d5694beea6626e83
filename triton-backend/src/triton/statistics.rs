//! The counts and times that Triton keeps for each model.

use rustix::time::{ClockId, clock_gettime};

use super::{Request, sys, warn_of};

/// Those of the instance that is executing.
pub struct Statistics(pub(super) *mut sys::Instance);

/// Each is a reading of [`now`].
#[derive(Clone, Copy)]
pub struct Times {
    pub started: u64,
    pub submitted: u64,
    pub answered: u64,
}

/// Nanoseconds on the clock of Triton's own statistics.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Statistics {
    /// Counts a request that ends now.
    pub fn count_request(&self, request: &Request, has_succeeded: bool, times: Times) {
        let Times { started, submitted, answered } = times;
        // SAFETY: the instance is executing, and the request is ours.
        warn_of(unsafe {
            sys::ModelInstanceReportStatistics(
                self.0,
                request.raw,
                has_succeeded,
                started,
                submitted,
                answered,
                now(),
            )
        });
    }

    /// Counts an execution that ends now.
    pub fn count_batch(&self, rows: usize, times: Times) {
        let Times { started, submitted, answered } = times;
        // SAFETY: the instance is executing.
        warn_of(unsafe {
            sys::ModelInstanceReportBatchStatistics(
                self.0,
                rows as u64,
                started,
                submitted,
                answered,
                now(),
            )
        });
    }
}
