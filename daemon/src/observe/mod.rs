//! What an operator reads: metrics and the log.

pub mod http;
mod log;
mod metrics;

pub use self::log::start_log;
