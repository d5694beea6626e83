//! What a program has asked of its options, most of which ONNX Runtime has no way to show.

pub mod providers;
pub mod run;
pub mod session;
mod settings;

pub use self::providers::Provider;
pub use self::run::RUNS;
pub use self::session::{SESSIONS, keep_all_in_process, may_be_seeded, note_plugin};
pub use self::settings::{GpuRequest, Plan};

const UNSEEN: &str = "its options did not come through pillion";
