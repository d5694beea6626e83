//! All that a source of requests knows of models, whether engines, providers or pipelines.

use std::sync::Arc;

use pillion_protocol::Result;
use pillion_tensor::signature::Signature;

use crate::completions::Completions;
use crate::execute::PollGroup;
use crate::request::Shared;

pub trait Endpoint {
    fn signature(&self) -> &Arc<Signature>;

    /// It rises whenever the same inputs may get another answer.
    fn version(&self) -> u64;

    /// Of its content, and that of all models that it reaches. It outlasts a sleep.
    fn fingerprint(&self) -> u64;

    /// What a sequence's request for it carries, in place of its caller's parameters.
    fn parameters(&self, callers: Option<Arc<str>>) -> Option<Arc<str>> {
        callers
    }

    /// The request must have been checked against [`Endpoint::signature`]. Gives the poll group of
    /// the threads that will run it first, if any will.
    fn submit(&self, request: Shared, done: &mut Completions) -> Option<&Arc<PollGroup>>;
}

pub trait Directory: Send + Sync {
    /// Gives `action` the model of a pipeline's step or of a sequence, which stays loaded meanwhile.
    fn with_step(
        &self,
        model: &str,
        action: &mut dyn FnMut(&dyn Endpoint) -> Result<()>,
    ) -> Result<()>;
}
