//! What the runtime counts and traces, and the status that tells of it.

mod cpu_share;
mod meter;
mod names;
mod records;
mod sequences;
mod status;
pub mod trace;

pub use self::meter::{Activity, Counts, Histogram, Meter, Tally, why_not_batching};
pub use self::names::Names;
pub use self::records::{Outline, Receipt};
pub use self::sequences::{OpenSequence, SequenceCounts, SequenceMeter};
pub use self::status::{
    ClientStatus, DeviceStatus, HolderStatus, ModelStatus, NameStatus, PadStatus, ProgramsStatus,
    Quarantine, ReplayStatus, RunStatus, Status, Usage, client_label,
};
