//! `pillion serve` is a small supervisor that holds the socket, and a child that does all the
//! serving. After a crash the supervisor starts another child, and tells it all that the last knew.

mod channel;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod listener;
mod messages;
mod process;
mod quarantine;
mod supervisor;
mod supervisor_link;
mod systemd;

pub use self::channel::{Files, Inbox};
pub use self::messages::{Instruction, Past, Report, Startup};
pub use self::supervisor::{Catalog, Setup, run};
pub use self::supervisor_link::{CHILD_VARIABLE, SupervisorLink};
pub use self::systemd::take_socket;
