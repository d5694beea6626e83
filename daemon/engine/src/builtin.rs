//! Models that do nothing, to measure everything else.

use std::sync::Arc;

use pillion_protocol::{Result, fail};
use pillion_tensor::signature::{Port, Signature};
use pillion_tensor::{Layout, Tensor};

use super::{Context, Job, Model};

#[derive(Clone, Copy)]
pub enum Builtin {
    /// `output` is `input`, of any type and shape.
    Identity,
    /// Takes `input`, and has no output.
    Noop,
}

impl Builtin {
    pub fn named(name: &str) -> Result<Self> {
        match name {
            "identity" => Ok(Self::Identity),
            "noop" => Ok(Self::Noop),
            _ => fail!(
                NotFound,
                "no built-in model {name:?}; there are builtin:identity and builtin:noop"
            ),
        }
    }

    pub fn open(self) -> Arc<dyn Model> {
        let outputs = match self {
            Self::Identity => vec![Port::named("output")],
            Self::Noop => Vec::new(),
        };
        Arc::new(Passthrough(Signature { inputs: vec![Port::named("input")], outputs }))
    }
}

/// Each output is the input at the same position.
pub struct Passthrough(pub Signature);

impl Model for Passthrough {
    fn signature(&self) -> &Signature {
        &self.0
    }

    fn has_movable_contexts(&self) -> bool {
        true
    }

    fn context(self: Arc<Self>) -> Result<Box<dyn Context>> {
        Ok(Box::new(PassthroughContext))
    }
}

struct PassthroughContext;

impl Context for PassthroughContext {
    fn can_bind(&self, _: &Tensor) -> bool {
        true
    }

    fn predict(&self, inputs: &[Tensor], output: usize) -> Option<Layout> {
        Some(inputs[output].layout.clone())
    }

    fn enqueue(&mut self, job: &mut Job, outputs: &mut Vec<Tensor>) -> Result<()> {
        for wanted in &job.outputs {
            let input = &job.inputs[wanted.index];
            let is_on_host = |tensor: &Tensor| tensor.data.gpu().is_none();
            let fits = |offer: &&Tensor| {
                offer.layout == input.layout && is_on_host(offer) && is_on_host(input)
            };
            let offer = wanted.offer.as_ref().filter(fits);
            offer.map(|offer| offer.copy_from(input)).transpose()?;
            outputs.push(offer.unwrap_or(input).clone());
        }
        Ok(())
    }
}
