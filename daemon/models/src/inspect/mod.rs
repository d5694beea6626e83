//! What is found out about a model before it is served. `pillion check` ends here.

pub(crate) mod background;
mod batch_axes;
mod batch_check;
mod check;
mod check_cache;
mod decision;
mod inspected;
mod pad_check;
pub mod sandbox_load;

pub use self::check::{Check, CheckResults, FREED_NOTE, Observer};
pub use self::check_cache::CacheEntry;
pub use self::decision::{Decision, decide, gpus_for};
pub use self::inspected::Inspected;
