//! The GPUs that this daemon owns. No driver is loaded until a model or a region needs one.

mod import;
mod owned;

pub use self::import::{allocate, import};
pub use self::owned::{
    are_selected, find, is_left_out, of_any_api, owned, select, select_all, status,
};
