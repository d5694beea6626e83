//! What is found out about a model before it is served. `pillion check` ends here.

mod batch_check;
mod decision;
mod inspected;
pub mod sandbox_load;

pub use self::decision::{Decision, decide, gpus_for};
pub use self::inspected::Inspected;
