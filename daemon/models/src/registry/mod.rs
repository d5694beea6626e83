//! What stands behind each name, and a request's way to it.

pub mod budget;
mod found;
mod holders;
mod models;
mod providers;
mod sequences;
pub mod served;
pub mod table;

pub use self::found::Found;
pub use self::models::{AsConfigured, ModelState, Models};
pub use self::providers::{LINGER, Offer};
pub use self::sequences::state_map;
