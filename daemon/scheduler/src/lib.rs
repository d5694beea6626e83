//! What runs on one device, together with what, and when. docs/sharing.md gives the rules.
//!
//! It does no I/O and reads no clock: the caller brings the time, so tests run it on virtual time.

mod admission;
mod contest;
mod cores;
mod cost;
mod deadline;
mod forecast;
mod limit;
mod queue;
mod rank;
mod running;
mod scheduler;
mod shares;
#[cfg(test)]
mod tests;
mod threads;
mod trial;

use std::ops::Range;
use std::time::{Duration, Instant};

use pillion_protocol::BatchReason;
use smallvec::SmallVec;

pub use self::running::{QueueId, Run, RunId};
pub use self::scheduler::Scheduler;

/// No request joins a batch whose inputs it would take past this. Beyond it, gathering costs more
/// than batching saves.
pub const BATCH_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub max_batch: usize,
    /// With `None`, what the model's batches have taken decides their size and their wait.
    pub max_wait: Option<Duration>,
    pub latency_target: Option<Duration>,
    /// How many of its batches can compute side by side.
    pub concurrency: usize,
    /// In place of `concurrency`, as many run side by side as the cores hold, and one more beside
    /// any that overruns.
    pub is_elastic: bool,
    /// The most that one batch takes.
    pub threads: usize,
    /// Whether its batches may take one thread each instead, where that is measured to gain.
    pub tunes_threads: bool,
    pub split: Split,
}

/// Where a request with more rows than `max_batch` is cut.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Split {
    Never,
    AtMaxBatch,
    /// Only where a piece would take too long.
    ByTime,
    /// The same for an engine that pads its rows to a power of two.
    ByTimeInBuckets,
}

/// Requests share a batch only if their classes are equal.
pub type Class = SmallVec<[usize; 12]>;

pub enum Work {
    /// Runs alone, and is never split.
    Whole { bytes: usize },
    Rows {
        count: usize,
        /// Rows of one class may differ in this, and a batch then pads them to its longest.
        bytes_each: usize,
        class: Class,
    },
}

/// Whose share a request is paid from.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    /// Its user, container, process and connection. No number serves at two levels.
    pub path: [u64; 4],
    pub user_weight: f64,
    /// At each level below the user.
    pub weight: f64,
    /// It runs with nobody beside it, so that a crash shows whose doing it was.
    pub is_suspect: bool,
}

/// Everything about a request that decides its turn.
#[derive(Clone, Copy, Debug)]
pub struct Urgency {
    pub owner: Owner,
    pub priority: i32,
    pub arrived: Instant,
    pub deadline: Option<Instant>,
    /// It replaces its connection's queued request of the same stream.
    pub stream: Option<u64>,
}

/// A request's share of a batch.
#[derive(Debug)]
pub struct Part<T> {
    pub request: T,
    /// `None` for [`Work::Whole`].
    pub rows: Option<Range<usize>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Batch {
    pub reason: BatchReason,
    /// Requests of other shapes were waiting too.
    pub left_other_shapes: bool,
    /// Several clients are using the device.
    pub is_contested: bool,
    /// Its first client has no backlog, and has lately had far less of the device than its share.
    pub is_below_share: bool,
    /// Its model leaves half of the cores to a crowd of clients, whose requests are light.
    pub is_light: bool,
    pub threads: usize,
}

/// What a free engine should do.
#[derive(Debug)]
pub enum Step<T> {
    /// [`Scheduler::finish`] must follow.
    Run(RunId, Batch),
    /// Fail these, and ask again.
    Expired(Vec<T>),
    /// Ask again when a request arrives, when [`Scheduler::startable`] says so, and at this time.
    Wait(Option<Instant>),
    /// The queue is closed and empty.
    Stop,
}

impl Policy {
    /// For one engine with one thread.
    pub fn new(max_batch: usize) -> Self {
        Self {
            max_batch,
            max_wait: None,
            latency_target: None,
            concurrency: 1,
            is_elastic: false,
            threads: 1,
            tunes_threads: false,
            split: Split::AtMaxBatch,
        }
    }

    /// The longest that a batch should take, and that a request should wait: half the target each.
    fn budget(&self) -> Option<Duration> {
        self.latency_target.map(|target| target / 2)
    }
}

impl Owner {
    pub fn process(&self) -> u64 {
        self.path[2]
    }

    pub fn connection(&self) -> u64 {
        self.path[3]
    }
}

fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}
