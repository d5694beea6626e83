use std::fmt;

use flatbuffers::WIPOffset;

use crate::{Builder, wire};

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident $name:literal,)*) => {
        /// Why a batch left the queue when it did.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum BatchReason {
            $($(#[$doc])* $variant,)*
            /// A reason from a later release.
            Other,
        }

        impl BatchReason {
            /// The lower-case name, such as `full`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                    Self::Other => "other",
                }
            }
        }

        impl wire::BatchReason {
            fn encode(reason: BatchReason) -> Self {
                match reason {
                    $(BatchReason::$variant => Self::$variant,)*
                    BatchReason::Other => Self(u8::MAX),
                }
            }

            fn decode(self) -> BatchReason {
                match self {
                    $(Self::$variant => BatchReason::$variant,)*
                    _ => BatchReason::Other,
                }
            }
        }
    };
}

reasons! {
    /// An engine was free, and took what was waiting.
    #[default]
    Idle "idle",
    /// No further request would fit.
    Full "full",
    /// `max_wait` ran out.
    Waited "waited",
    /// Waiting longer would have put a request's timeout at risk.
    Deadline "deadline",
    /// The model, or this request, cannot share a batch.
    Unbatched "unbatched",
    /// Its batch failed, so the request ran again alone.
    Retried "retried",
    /// The request had no rows.
    Empty "empty",
    /// The model was being unloaded, or the daemon stopped.
    Draining "draining",
    /// A further row would have passed the model's `latency_target`, or the daemon's `slice` while
    /// clients were competing.
    Capped "capped",
    /// More were waiting, but this model gains nothing from a larger batch.
    Enough "enough",
    /// Nothing ran for it: the answer came from the cache, or from an identical request.
    Cached "cached",
}

impl fmt::Display for BatchReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What served a request because no program for its batch's shape was compiled yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Fallback {
    /// The program of another bucket.
    Bucket,
    /// The CPU engine.
    Cpu,
    /// Something from a later release.
    Other,
}

impl Fallback {
    /// The lower-case name, such as `cpu`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bucket => "bucket",
            Self::Cpu => "cpu",
            Self::Other => "other",
        }
    }
}

/// Whether a run on a GPU was replayed from a captured graph, and if not, why.
///
/// The `max` of several is `Replayed` only if all are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Replay {
    /// It was one launch of a graph.
    Replayed,
    /// There is no proven graph for these shapes or tensors yet.
    Pending,
    /// The cap on the number or the memory of graphs has been reached.
    Limit,
    /// The run cannot be captured.
    Unsupported,
    /// Its graph did not give a plain run's answer.
    Mismatch,
    /// The model has `replay = false`.
    Off,
    /// A reason from a later release.
    Other,
}

impl Replay {
    /// The lower-case name, such as `replayed`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Replayed => "replayed",
            Self::Pending => "pending",
            Self::Limit => "limit",
            Self::Unsupported => "unsupported",
            Self::Mismatch => "mismatch",
            Self::Off => "off",
            Self::Other => "other",
        }
    }
}

impl wire::Replay {
    fn encode(replay: Option<Replay>) -> Self {
        match replay {
            None => Self::None,
            Some(Replay::Replayed) => Self::Replayed,
            Some(Replay::Pending) => Self::Pending,
            Some(Replay::Limit) => Self::Limit,
            Some(Replay::Unsupported) => Self::Unsupported,
            Some(Replay::Mismatch) => Self::Mismatch,
            Some(Replay::Off) => Self::Off,
            Some(Replay::Other) => Self(u8::MAX),
        }
    }

    fn decode(self) -> Option<Replay> {
        Some(match self {
            Self::None => return None,
            Self::Replayed => Replay::Replayed,
            Self::Pending => Replay::Pending,
            Self::Limit => Replay::Limit,
            Self::Unsupported => Replay::Unsupported,
            Self::Mismatch => Replay::Mismatch,
            Self::Off => Replay::Off,
            _ => Replay::Other,
        })
    }
}

/// How one request was served.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// Rows in its batch, from all clients. For a split request, in the largest of its batches.
    pub batch_size: u32,
    pub batch_reason: BatchReason,
    /// Tensor bytes that the client library and the daemon copied for this request.
    pub bytes_copied: u64,
    /// Microseconds from its arrival until an engine took it.
    pub queue_us: f64,
    /// Microseconds that the engine spent on its batches.
    pub compute_us: f64,
    /// `None` if the model's own engine served it as planned.
    pub fallback: Option<Fallback>,
    /// The GPU that ran it, by its number in `pillion status`. `None` for the CPU.
    pub device: Option<u32>,
    /// Whether its runs on a GPU were replayed. `None` if nothing ran on one.
    pub replay: Option<Replay>,
}

/// What one step of a pipeline did for a request.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepStats {
    pub name: String,
    /// 0 if it was skipped, and more than 1 if it ran for each part of a stream.
    pub runs: u32,
    /// Times and bytes are sums over its runs, and the batch is the largest.
    pub stats: Stats,
}

impl wire::Step<'_> {
    pub fn encode(
        builder: &mut Builder,
        name: &str,
        runs: u32,
        stats: &Stats,
    ) -> WIPOffset<wire::Step<'static>> {
        let name = Some(builder.create_string(name));
        let stats = Some(wire::Stats::encode(builder, stats));
        wire::Step::create(builder, &wire::StepArgs { name, runs, stats })
    }

    pub fn decode(&self) -> StepStats {
        let stats = self.stats().map(|stats| stats.decode()).unwrap_or_default();
        StepStats { name: self.name().to_owned(), runs: self.runs(), stats }
    }
}

impl Stats {
    pub(crate) fn of(wire: &wire::StatsArgs) -> Self {
        Self {
            batch_size: wire.batch_size,
            batch_reason: wire.batch_reason.decode(),
            bytes_copied: wire.bytes_copied,
            queue_us: wire.queue_ns as f64 / 1e3,
            compute_us: wire.compute_ns as f64 / 1e3,
            fallback: match wire.fallback {
                wire::Fallback::None => None,
                wire::Fallback::Bucket => Some(Fallback::Bucket),
                wire::Fallback::Cpu => Some(Fallback::Cpu),
                _ => Some(Fallback::Other),
            },
            device: wire.device.try_into().ok(),
            replay: wire.replay.decode(),
        }
    }

    pub(crate) fn arguments(&self) -> wire::StatsArgs {
        wire::StatsArgs {
            batch_size: self.batch_size,
            batch_reason: wire::BatchReason::encode(self.batch_reason),
            bytes_copied: self.bytes_copied,
            queue_ns: (self.queue_us * 1e3) as u64,
            compute_ns: (self.compute_us * 1e3) as u64,
            fallback: match self.fallback {
                None => wire::Fallback::None,
                Some(Fallback::Bucket) => wire::Fallback::Bucket,
                Some(Fallback::Cpu) => wire::Fallback::Cpu,
                Some(Fallback::Other) => wire::Fallback(u8::MAX),
            },
            device: self.device.map_or(-1, u32::cast_signed),
            replay: wire::Replay::encode(self.replay),
        }
    }
}

impl wire::Stats<'_> {
    pub fn encode(builder: &mut Builder, stats: &Stats) -> WIPOffset<wire::Stats<'static>> {
        wire::Stats::create(builder, &stats.arguments())
    }

    pub fn decode(&self) -> Stats {
        Stats::of(&wire::StatsArgs {
            batch_size: self.batch_size(),
            batch_reason: self.batch_reason(),
            bytes_copied: self.bytes_copied(),
            queue_ns: self.queue_ns(),
            compute_ns: self.compute_ns(),
            fallback: self.fallback(),
            device: self.device(),
            replay: self.replay(),
        })
    }
}
