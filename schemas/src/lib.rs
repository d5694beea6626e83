//! What a client and the daemon agree on: messages, their framing, and the limits.
//!
//! This crate is internal and changes without notice. The bytes on the wire are stable, and so
//! are the types that the `pillion` crate exports from here.

pub mod channel;
pub mod device;
mod dtype;
mod error;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
#[allow(clippy::all, clippy::undocumented_unsafe_blocks, unsafe_op_in_unsafe_fn, warnings)]
#[rustfmt::skip]
mod generated;
mod frame_template;
pub mod limits;
mod message;
mod model_info;
mod receiver;
mod sender;
pub mod shape;
pub mod socket_path;
mod stats;
pub mod strings;

pub use dtype::DType;
pub use error::{Error, ErrorKind, Result, printable};
pub use frame_template::FixedFrame;
pub use generated::wire;
pub use message::{Body, Builder, Envelope};
pub use model_info::{ModelInfo, TensorSpec};
pub use receiver::{Fill, Frame, Receiver, Violation, verify};
pub use sender::Sender;
pub use stats::{BatchReason, Fallback, Replay, Stats, StepStats};

/// The newest protocol version. Every version from 1 up to it is spoken.
pub const VERSION: u32 = 1;

/// Region ids from here up are the daemon's to give out; those below are the client's.
pub const FIRST_GRANTED_REGION: u64 = 1 << 63;

/// The `path` of a `Load` whose `settings` define a pipeline.
pub const PIPELINE: &str = "builtin:pipeline";
/// The property behind [`ModelInfo::stands_for`].
pub const STANDS_FOR: &str = "stands_for";
