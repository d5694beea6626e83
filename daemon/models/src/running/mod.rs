//! A model that runs on an engine.

mod model;
pub mod model_warmup;
mod reshape;
mod tail;

pub use self::model::{Candidate, Identity, Model, Start, open_instances, replaced};
pub use self::reshape::Reshaping;
