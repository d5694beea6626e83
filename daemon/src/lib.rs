//! The `pillion` program: the command line, the supervisor, and the wiring of the other crates.
//! It is a library only so that its parsers can be fuzzed.

mod cli;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod observe;
mod supervise;

#[doc(hidden)]
pub use cli::run;
