//! The `pillion` program: the daemon and its command line. docs/architecture.md follows a request
//! through these modules. It is a library only so that its parsers can be fuzzed.

mod access;
mod backends;
mod cache;
mod child;
mod cli;
mod compile;
mod config;
mod connection;
mod directory;
mod execute;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod gateway;
mod gpus;
#[cfg(test)]
mod layers;
mod models;
mod observe;
mod pipeline;
mod proto;
mod provider;
mod repository;
mod request;
mod schedule;
mod supervise;
#[cfg(test)]
mod testing;
mod uplink;

#[doc(hidden)]
pub use cli::run;
