//! What the supervisor is told of the models, so that it can bring them back after a crash.

use std::os::fd::AsFd;

use serde::{Deserialize, Serialize};

use super::Origin;
use crate::backends::Kind;
use crate::supervisor_link;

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

impl Change {
    pub(super) fn report_serving(name: &str, origin: &Origin, engine: Option<Kind>) {
        let change = Self::Serving { name: name.into(), origin: Box::new(origin.clone()), engine };
        supervisor_link::report(&change, origin.file.as_ref().map(AsFd::as_fd));
    }
}
