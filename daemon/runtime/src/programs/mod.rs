//! Compiled programs, one for each set of input shapes. No request ever waits for one.
//!
//! Engine threads take programs from a model's [`ProgramTable`], and queue any that is missing to
//! be compiled.

pub mod compile_queue;
mod table;

pub use self::table::{Lease, Needs, Program, ProgramTable, Readiness, show};
