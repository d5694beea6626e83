//! A checked request, from any source.
//!
//! Each of its holders ends with [`Shared::finish`]. The last one's completion answers it, so it is
//! answered exactly once, and only when no engine can touch its memory.

mod builder;
mod checks;
mod outputs;
mod pool;
mod shared;
mod sink;
mod state;
#[cfg(test)]
pub(crate) mod tests;

pub use self::builder::{Data, RequestBuilder};
pub(crate) use self::checks::shrunk;
pub use self::pool::RENEWED_BYTES;
pub use self::shared::Shared;
pub use self::sink::{
    Answer, Asked, Control, Home, Placed, RequestKey, ResponseSink, Room, StepTally, Ticket,
};
pub use self::state::{Request, RequestPool, Served, Spare};
