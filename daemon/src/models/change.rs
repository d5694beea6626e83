//! What the supervisor is told of the models, so that it can bring them back after a crash.

use serde::{Deserialize, Serialize};

use super::Origin;
use crate::backends::Kind;

#[derive(Serialize, Deserialize)]
pub enum Change {
    /// May come with the model's file.
    Serving {
        name: String,
        origin: Box<Origin>,
        /// `None` for a pipeline or a `model.py`.
        engine: Option<Kind>,
    },
    /// By a provider of this user.
    Offered(String, u32),
    Unloaded(String),
}
