//! Checks a pipeline's definition against its models, and makes the graph that the runtime runs.

mod bind;
pub mod draw;
mod outline;
mod state;
#[cfg(test)]
mod tests;

pub use self::bind::{bind, bind_listed};
pub use self::outline::check_nesting;
