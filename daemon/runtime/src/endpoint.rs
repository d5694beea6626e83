//! All that a source of requests knows of models, whether engines, providers or pipelines.

use std::sync::Arc;

use pillion_protocol::Result;
use pillion_tensor::signature::Signature;

use crate::execute::PollGroup;
use crate::request::Shared;

/// Is told the desk of the threads that will run a request first, if it has one.
pub type Noted<'a> = &'a mut dyn FnMut(&Arc<PollGroup>);

pub trait Endpoint {
    fn signature(&self) -> &Arc<Signature>;

    /// It rises whenever the same inputs may get another answer.
    fn version(&self) -> u64;

    /// The request must have been checked against [`Endpoint::signature`].
    fn submit(&self, request: Shared, noted: Noted<'_>);
}

pub trait Directory: Send + Sync {
    /// Gives `action` the model of a pipeline's step, which stays loaded meanwhile.
    fn with_step(
        &self,
        model: &str,
        action: &mut dyn FnMut(&dyn Endpoint) -> Result<()>,
    ) -> Result<()>;
}
