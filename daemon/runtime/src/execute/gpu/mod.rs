//! Feeds a GPU: one loop for all of its models, and threads for whatever can block.

mod event_loop;
mod instance;
mod lanes;
mod messages;
mod timing;

pub use self::event_loop::Loop;
pub use self::instance::serve;
pub use self::messages::{Inbox, Instance, Message};
