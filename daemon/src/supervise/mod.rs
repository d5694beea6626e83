//! `pillion serve` is a small supervisor that holds the socket, and a child that does all the
//! serving. After a crash the supervisor starts another child, and tells it all that the last knew.

mod blame;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod listener;
mod messages;
mod process;
mod supervisor;
mod systemd;

pub use self::messages::{Briefing, Instruction};
pub use self::supervisor::{Reading, Setup, run};
pub use self::systemd::take_socket;
