//! Compiled programs, one for each set of input shapes. No request ever waits for one.
//!
//! Engine threads take programs from a model's [`Shelf`], and leave a wish for any that is
//! missing. The model's [`Builder`] thread gets those from the [`Cache`], or from a child process.

mod builder;
mod cache;
pub mod child;
mod recipe;
mod shelf;
mod turns;
mod wishes;

use pillion_tensor::Layout;

pub use self::builder::{Builder, Target};
pub use self::cache::Cache;
pub use self::recipe::Recipe;
pub use self::shelf::{Lease, Needs, Readiness, Shelf};

/// A program's input shapes, for people. Neighbours that are equal show once.
pub fn show(inputs: &[Layout]) -> String {
    let mut shapes: Vec<_> = inputs.iter().map(|layout| format!("{:?}", layout.shape)).collect();
    shapes.dedup();
    shapes.join(" ")
}
