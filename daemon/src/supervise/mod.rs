//! `pillion serve` is a small supervisor that holds the socket, and a child that does all the
//! serving. After a crash the supervisor starts another child, and tells it all that the last knew.

mod black_box;
mod blame;
mod channel;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod listener;
mod messages;
mod process;
mod supervisor;
mod systemd;
mod uplink;

pub use self::black_box::{Recorder, Sender};
pub use self::blame::{Quarantine, Verdicts};
pub use self::messages::{Briefing, Instruction, Port, Report};
pub use self::supervisor::{Reading, Setup, run};
pub use self::systemd::take_socket;
pub use self::uplink::{CHILD_VARIABLE, Downlink, before_dying, die, is_child, report};
