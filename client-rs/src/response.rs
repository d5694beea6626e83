use std::sync::Arc;

use pillion_memory::Span;
use pillion_protocol::shape::{self, Shape};
use pillion_protocol::{DType, Result, Stats, StepStats, error, fail, wire};

use crate::buffer::{Buffer, Home};
use crate::errors::{broken, out_of_memory};
use crate::input::Held;
use crate::link::Granted;
use crate::loan::Loan;
use crate::sequence::Undo;
use crate::{AnyTensor, DeviceTensor, Element, Tensor};

/// With `None` for one that went to a view.
pub(crate) type Outputs = Vec<(String, Option<AnyTensor>)>;

/// A model's answer.
#[derive(Clone, Debug)]
pub struct Response {
    pub(crate) own: Outputs,
    /// In their place, those of a prepared call.
    bound: Option<Arc<Outputs>>,
    pub(crate) stats: Stats,
    /// Boxed, so that the usual response is small to move.
    extras: Option<Box<Extras>>,
    /// For whoever fails to hand over an answer of a sequence.
    pub(crate) undo: Option<Undo>,
}

/// What only a pipeline, or an output that stays on a GPU, adds to a response.
#[derive(Clone, Debug, Default)]
pub(crate) struct Extras {
    steps: Vec<StepStats>,
    /// Of every output, if some had destinations of a guessed size.
    pub(crate) layouts: Vec<(DType, Shape)>,
    /// By their index among the outputs.
    pub(crate) on_device: Vec<(usize, DeviceTensor)>,
}

impl Response {
    /// An output, with no copy. It stays valid after the response is dropped.
    pub fn get<T: Element>(&self, name: &str) -> Result<Tensor<T>> {
        self.get_any(name)?.typed()
    }

    /// An output of any type, byte strings included.
    pub fn get_any(&self, name: &str) -> Result<&AnyTensor> {
        match self.all().iter().find(|(known, _)| known == name) {
            Some((_, Some(tensor))) => Ok(tensor),
            Some((_, None)) => {
                fail!(InvalidRequest, "output {name:?} is in the view given for it, or on its GPU")
            }
            None => {
                let names: Vec<_> = self.all().iter().map(|(name, _)| name).collect();
                fail!(InvalidRequest, "the response has no output {name:?}; it has {names:?}")
            }
        }
    }

    /// An output whose destination was a [`crate::Device`].
    pub fn get_on_device(&self, name: &str) -> Result<&DeviceTensor> {
        let mut on_device = self.extras.iter().flat_map(|extras| &extras.on_device);
        match on_device.find(|(at, _)| self.own[*at].0 == name) {
            Some((_, tensor)) => Ok(tensor),
            None => fail!(InvalidRequest, "no output {name:?} was asked to stay on a GPU"),
        }
    }

    /// The outputs in the order asked for, else in the model's, less those that went to a
    /// [`crate::View`] or a [`crate::Device`].
    pub fn outputs(&self) -> impl Iterator<Item = (&str, &AnyTensor)> {
        self.all().iter().filter_map(|(name, tensor)| Some((name.as_str(), tensor.as_ref()?)))
    }

    /// How the request was served.
    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    /// What each step did, if the model is a pipeline.
    pub fn steps(&self) -> &[StepStats] {
        self.extras.as_ref().map_or(&[], |extras| &extras.steps)
    }

    pub(crate) fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    #[cfg(feature = "raw")]
    pub(crate) fn take_on_device(&mut self) -> Vec<(usize, DeviceTensor)> {
        self.extras.as_mut().map_or_else(Vec::new, |extras| std::mem::take(&mut extras.on_device))
    }

    /// For a reply that lists no outputs.
    pub(crate) fn bare(mut stats: Stats, loan: &Loan) -> Self {
        stats.bytes_copied += loan.bytes_copied;
        Self {
            own: Outputs::new(),
            bound: loan.bound_outputs.clone(),
            stats,
            extras: None,
            undo: None,
        }
    }

    pub(crate) fn all(&self) -> &Outputs {
        self.bound.as_deref().unwrap_or(&self.own)
    }

    pub(crate) fn decode(
        reply: wire::InferReply<'_>,
        loan: &Loan,
        granted: &Granted,
    ) -> Result<Self> {
        let stats = reply.stats().map(|stats| stats.decode()).unwrap_or_default();
        let mut response = Self::bare(stats, loan);
        if let Some(steps) = reply.steps() {
            response.extras().steps = steps.iter().map(|step| step.decode()).collect();
        }
        if response.bound.is_some() {
            return Ok(response);
        }
        response.own.reserve_exact(reply.outputs().map_or(0, |outputs| outputs.len()));
        for (index, output) in reply.outputs().iter().flatten().enumerate() {
            let has_moved = loan.may_move && (output.extent().is_some() || output.data().is_some());
            let tensor = match loan.destinations.get(index).and_then(Option::as_ref) {
                Some(Held::Tensor(tensor)) => Some(tensor.clone()),
                Some(Held::View(_)) if !has_moved => None,
                _ => Some(decode_tensor(output, granted)?),
            };
            if loan.may_move {
                response.extras().layouts.push(decode_layout(output)?);
            }
            response.own.push((output.name().to_owned(), tensor));
        }
        Ok(response)
    }
}

fn decode_layout(output: wire::Tensor<'_>) -> Result<(DType, Shape)> {
    let dtype = output.dtype().decode().ok_or_else(|| {
        error!(ModelError, "output {:?} has a type that needs a newer client", output.name())
    })?;
    Ok((dtype, shape::decode(output.shape())))
}

fn decode_tensor(output: wire::Tensor<'_>, granted: &Granted) -> Result<AnyTensor> {
    let buffer = match output.extent() {
        Some(&extent) => {
            let (offset, size) = (shape::to_usize(extent.offset()), shape::to_usize(extent.size()));
            let outside = || broken("an output lies outside its region");
            let (whole, region) = granted.regions.get(&extent.region()).ok_or_else(outside)?;
            let span = whole.slice(offset, size).map_err(|_| outside())?;
            let extent = wire::Extent::new(region.id, extent.offset(), extent.size());
            let (returns, _region) = (granted.returns.clone(), region.clone());
            Buffer::new(span, Home::Granted { returns, extent, _region })
        }
        None => {
            let bytes = output.data().map_or(&[][..], |data| data.bytes());
            Buffer::new(Span::private_from(bytes).map_err(out_of_memory)?, Home::Private)
        }
    };
    let (dtype, shape) = decode_layout(output)?;
    shape::check_len(dtype, &shape, buffer.span.len()).map_err(broken)?;
    if !buffer.span.as_ptr().addr().is_multiple_of(dtype.size().unwrap_or(1)) {
        return Err(broken("an output is not aligned"));
    }
    Ok(AnyTensor { dtype, shape, buffer })
}
