//! The `pillion` program: the daemon and its command line. docs/architecture.md follows a request
//! through these modules. It is a library only so that its parsers can be fuzzed.

mod child;
mod cli;
mod compile;
mod config;
mod connection;
mod engine;
mod execute;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod gpus;
mod models;
mod onnx;
mod request;
mod schedule;
mod tensor;
#[cfg(test)]
mod testing;

#[doc(hidden)]
pub use cli::run;
