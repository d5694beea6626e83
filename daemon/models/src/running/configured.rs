//! A repository's model as Triton's clients and ensembles see it. Native clients get its own tensors.

use std::sync::Arc;

use pillion_repository::Metadata;
use pillion_runtime::completions::Completions;
use pillion_runtime::execute::Devices;
use pillion_runtime::request::Shared;
use pillion_tensor::signature::Signature;

use super::reshape::Reshaping;

pub struct Configured {
    reshaping: Arc<Reshaping>,
}

impl Configured {
    /// `None` if they see it as it is.
    pub fn new(metadata: &Metadata, model: &Signature, devices: &Arc<Devices>) -> Option<Self> {
        let [inputs, outputs] = metadata.widened.clone();
        Some(Self { reshaping: Reshaping::between(inputs, outputs, model, devices)? })
    }

    pub fn signature(&self) -> &Arc<Signature> {
        &self.reshaping.outer
    }

    /// The request for `model` itself. `None` if `request` has failed.
    pub fn translate(
        &self,
        request: Shared,
        model: &Arc<Signature>,
        done: &mut Completions,
    ) -> Option<Shared> {
        self.reshaping.translate(request, model, done)
    }
}
