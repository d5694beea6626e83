//! Models that do nothing, to measure everything else.

use std::path::Path;
use std::sync::Arc;

use pillion_protocol::{Result, fail};

use super::{Engine, Finished, Job, Opened};
use crate::tensor::signature::{Port, Signature};
use crate::tensor::{Layout, Tensor, Tensors};

#[derive(Clone, Copy)]
pub enum Builtin {
    /// `output` is `input`, of any type and shape.
    Identity,
    /// Takes `input`, and has no output.
    Noop,
}

impl Builtin {
    pub fn name_in(path: &Path) -> Option<&str> {
        path.to_str()?.strip_prefix("builtin:")
    }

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

    fn submit(&mut self, job: Job) -> Result<()> {
        let mut outputs = Tensors::new();
        for wanted in job.outputs {
            let input = &job.inputs[wanted.index];
            let is_on_host = |tensor: &Tensor| tensor.data.gpu().is_none();
            let fits = |offer: &Tensor| {
                offer.layout == input.layout && is_on_host(offer) && is_on_host(input)
            };
            outputs.push(match wanted.offer.filter(fits) {
                Some(offer) => offer.copy_from(input).map(|_| offer)?,
                None => input.clone(),
            });
        }
        self.0.push(outputs)
    }

    fn complete(&mut self) -> Result<Tensors> {
        self.0.pop()
    }
}
