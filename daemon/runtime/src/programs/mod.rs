//! Compiled programs, one for each set of input shapes. No request ever waits for one.
//!
//! Engine threads take programs from a model's [`ProgramTable`], and queue any that is missing to
//! be compiled. Only the table decides which programs a model has.

mod compile_queue;
mod table;

pub use self::compile_queue::Job;
pub use self::table::{Failure, Fallbacks, Lease, ProgramTable, Readiness, show};
