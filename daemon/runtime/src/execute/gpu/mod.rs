//! Feeds a GPU: one loop for all of its models, and threads for whatever can block.
//!
//! Replays go on lanes that all models share; the one of high priority is for clients below their share.
//! Buffers belong to a graph and not to a lane, so a graph serves on any. An instance has one scratch
//! memory, so its runs never overlap, and it changes stream only behind an event.
//!
//! Waiting for a client's stream is left to the client's own callback. An IPC event would save a
//! wake-up, but it looks complete where /dev/shm is not shared, and a dead client can hang its waiter.

mod event_loop;
mod instance;
mod lanes;
mod messages;
mod timing;

pub use self::event_loop::Loop;
pub use self::instance::serve;
pub use self::messages::{Inbox, Instance, Message};
