//! The processes that the daemon starts to provide models.

mod launch;
pub mod python;

pub use self::launch::{Launcher, Processes};
