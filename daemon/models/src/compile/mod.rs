//! Gets the programs that a model's table asks for: its [`Builder`] thread takes each from the
//! [`Cache`], or has a child process compile it.

mod builder;
mod cache;
pub mod child;
mod permit;
mod recipe;
mod resources;

pub use self::builder::{Builder, BuilderThread};
pub use self::cache::Cache;
pub use self::child::Built;
pub use self::recipe::Recipe;
pub use crate::answers::Verdict;
