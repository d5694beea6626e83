//! What the runtime counts and traces, and the status that tells of it.

mod meter;
mod names;
mod status;
pub mod trace;

pub use self::meter::{
    Activity, Counts, Histogram, Meter, Outline, Receipt, Tally, why_not_batching,
};
pub use self::names::Names;
pub use self::status::{
    ClientStatus, DeviceStatus, ModelStatus, NameStatus, PadStatus, ProgramsStatus, Quarantine,
    ReplayStatus, Status, Usage,
};
