//! Models that do nothing, to measure everything else.

use std::sync::Arc;

use pillion_protocol::{Result, fail};

use super::{Engine, Finished, Job, Opened};
use crate::tensor::signature::{Port, Signature};
use crate::tensor::{Layout, Tensor};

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

    pub fn open(self) -> Arc<dyn Opened> {
        let outputs = match self {
            Self::Identity => vec![Port::named("output")],
            Self::Noop => Vec::new(),
        };
        Arc::new(Passthrough(Signature { inputs: vec![Port::named("input")], outputs }))
    }
}

/// Each output is the input at the same position.
pub struct Passthrough(pub Signature);

impl Opened for Passthrough {
    fn signature(&self) -> &Signature {
        &self.0
    }

    fn has_roaming_engines(&self) -> bool {
        true
    }

    fn engine(self: Arc<Self>) -> Result<Box<dyn Engine>> {
        Ok(Box::new(Instance(Finished::default())))
    }
}

struct Instance(Finished);

impl Engine for Instance {
    fn can_bind(&self, _: &Tensor) -> bool {
        true
    }

    fn predict(&self, inputs: &[Tensor], output: usize) -> Option<Layout> {
        Some(inputs[output].layout.clone())
    }

    fn submit(&mut self, job: &mut Job) -> Result<()> {
        self.0.push(job.outputs.iter_mut().map(|wanted| {
            let input = &job.inputs[wanted.index];
            let is_on_host = |tensor: &Tensor| tensor.data.gpu().is_none();
            let fits = |offer: &Tensor| {
                offer.layout == input.layout && is_on_host(offer) && is_on_host(input)
            };
            match wanted.offer.take().filter(fits) {
                Some(offer) => offer.copy_from(input).map(|_| offer),
                None => Ok(input.clone()),
            }
        }))
    }

    fn complete(&mut self, outputs: &mut Vec<Tensor>) -> Result<()> {
        self.0.pop(outputs)
    }
}
