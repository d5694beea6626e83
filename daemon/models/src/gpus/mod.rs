//! The GPUs that this daemon owns. No driver is loaded until a model or a region needs one.

mod import;
mod owned;

pub use self::import::{allocate, import};
pub use self::owned::{are_selected, find, of_any_api, owned, select, status};
