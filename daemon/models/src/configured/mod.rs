//! A repository's model as Triton's clients and ensembles see it: with no scalars, and with its
//! sequences' controls and state hidden. Native clients get its own tensors.

mod seat;
mod seating;
mod sequences;

use std::sync::Arc;

use pillion_protocol::Result;
use pillion_repository::Metadata;
use pillion_runtime::completions::Completions;
use pillion_runtime::endpoint::Endpoint;
use pillion_runtime::execute::Devices;
use pillion_runtime::request::Shared;
use pillion_tensor::signature::Signature;

pub use self::sequences::Sequences;
use crate::registry::Found;
use crate::running::Reshaping;

/// A clone has the same sequences.
#[derive(Clone)]
pub struct Configured {
    pub signature: Arc<Signature>,
    reshaping: Option<Arc<Reshaping>>,
    /// A load has checked what could fail here.
    sequences: Result<Option<Arc<Sequences>>>,
}

impl Configured {
    /// `None` if they see it as it is.
    pub fn new(
        metadata: &Metadata,
        model: &Arc<Signature>,
        devices: &Arc<Devices>,
    ) -> Option<Self> {
        let sequences = Sequences::new(&metadata.listing, model);
        let inner = sequences.iter().flatten().next().map_or(model, |it| it.signature());
        let [inputs, outputs] = metadata.widened.clone();
        let reshaping = Reshaping::between(inputs, outputs, inner, devices);
        let signature = reshaping.as_ref().map_or(inner, |it| &it.outer).clone();
        let is_needed = reshaping.is_some() || !matches!(sequences, Ok(None));
        is_needed.then_some(Self { signature, reshaping, sequences })
    }

    pub fn sequences(&self) -> Option<&Arc<Sequences>> {
        self.sequences.as_ref().ok()?.as_ref()
    }

    /// Gives the request for `model` itself, unless it has failed or a sequence has it.
    pub fn take(
        &self,
        request: Shared,
        model: Found<'_>,
        done: &mut Completions,
    ) -> Option<Shared> {
        if let Err(error) = &self.sequences {
            request.reject(error.clone(), done);
            return None;
        }
        let inner = self.sequences().map_or(model.signature(), |it| it.signature());
        let request = match &self.reshaping {
            Some(reshaping) => reshaping.translate(request, inner, done)?,
            None => request,
        };
        match self.sequences() {
            Some(sequences) => sequences.take(request, model, done),
            None => Some(request),
        }
    }
}
