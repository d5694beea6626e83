//! What an operator can see: counts, metrics, logs and a timeline.

pub mod http;
mod log;
mod meter;
mod metrics;
mod names;
mod status;
pub mod trace;

pub use self::log::start_log;
pub use self::meter::{Activity, Counts, Meter, Outline, Receipt, Tally, why_not_batching};
pub use self::names::Names;
pub use self::status::{
    ClientStatus, DeviceStatus, ModelStatus, NameStatus, PadStatus, ProgramsStatus, ReplayStatus,
    Status, Usage,
};
