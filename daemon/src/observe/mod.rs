//! What an operator reads: the status, metrics and the log.

pub mod http;
mod log;
mod metrics;
mod status;

pub use self::log::start_log;
pub use self::status::StatusParts;
