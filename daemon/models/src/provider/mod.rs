//! What it takes to have a provider: its offer, and the processes that the daemon starts.

mod launch;
mod offer;
pub mod python;

pub use self::launch::{Kept, Launcher};
pub use self::offer::Offer;
