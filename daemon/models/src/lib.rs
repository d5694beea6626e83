//! Loads, checks, names and replaces models. `load/engine.rs` has the steps of a load.
//!
//! It touches model files, engines and child processes, and hands what it loads to the runtime. It
//! opens no socket, and reports changes through a callback in its [`Services`].

mod answers;
mod backends;
pub mod child;
pub mod compile;
mod configured;
mod files;
pub mod gpus;
mod inspect;
mod load;
mod load_request;
mod options;
mod origin;
pub mod pipeline;
pub mod provider;
mod registry;
mod running;
mod services;

pub use self::backends::Engine;
pub use self::files::Source;
pub use self::inspect::{Inspected, decide, gpus_for, sandbox_load};
pub use self::load_request::{Cause, Event, LoadRequest};
pub use self::origin::Origin;
pub use self::registry::{Found, LINGER, ModelState, Models, Offer, state_map};
pub use self::services::{Change, Services};
