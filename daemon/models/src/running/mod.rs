//! A model that runs on an engine.

mod configured;
mod model;
pub mod model_warmup;
mod reshape;
mod tail;

pub use self::configured::Configured;
pub use self::model::{Candidate, Identity, Model, Start, open_instances, replaced};
