//! One sequence's state. A request reads one copy and writes the other, so none is half written.

use std::sync::Arc;

use pillion_memory::{Runs, Span};
use pillion_protocol::{DType, Result, error, fail, limits, shape};
use pillion_tensor::{Tensor, about, memory_error};

use super::map::StateMap;
use crate::quota::Account;
use crate::request::{Data, Room, shrunk};

/// An empty byte string is its length alone.
const EMPTY_STRING_BYTES: usize = 4;

/// By the map's pairs.
#[derive(Default)]
pub(super) struct State(Vec<Copies>);

#[derive(Default)]
struct Copies {
    /// `None` stands for zeros, whose shape the first request settles.
    present: Option<Tensor>,
    /// What it was before the last request, until the next one writes there.
    other: Option<Tensor>,
}

impl State {
    pub fn new(map: &StateMap) -> Self {
        Self(map.pairs.iter().map(|_| Copies::default()).collect())
    }

    pub fn set_first(
        &mut self,
        map: &StateMap,
        (name, layout, data): super::Initial<'_>,
        account: &Arc<Account>,
    ) -> Result<()> {
        let Some(at) = map.pairs.iter().position(|pair| pair.input.name == name) else {
            let names: Vec<_> = map.pairs.iter().map(|pair| &pair.input.name).collect();
            fail!(InvalidRequest, "the model has no state {name:?}; its state is {names:?}");
        };
        let copy = || {
            let len = match &data {
                Data::Shared(span) => span.len(),
                Data::Inline(bytes) => bytes.len(),
            };
            map.pairs[at].input.check(&layout)?;
            shape::check_len(layout.dtype, &layout.shape, len)?;
            if len > limits::PRIVATE_BYTES {
                let limit = limits::PRIVATE_BYTES;
                fail!(InvalidRequest, "its first value has at most {limit} bytes, got {len}");
            }
            let copy = account.allocate(len)?;
            match &data {
                Data::Inline(bytes) => copy.write(0, bytes).map_err(memory_error)?,
                // This thread reads other clients' requests, so it must not wait for a GPU.
                Data::Shared(span) if span.gpu().is_some() => {
                    fail!(InvalidRequest, "its first value must lie in host memory")
                }
                Data::Shared(span) => {
                    copy.copy_from(span, Runs::one(0, 0, len)).map_err(memory_error)?;
                    span.is_intact().then_some(()).ok_or_else(shrunk)?;
                }
            }
            Ok(copy)
        };
        let data = copy().map_err(|error| about(format_args!("state {name:?}"), error))?;
        let twice = |_| Err(error!(InvalidRequest, "state {name:?} is given twice"));
        self.0[at].present.replace(Tensor { layout, data }).map_or(Ok(()), twice)
    }

    /// What a request with these `inputs` reads.
    pub fn read(
        &self,
        map: &StateMap,
        at: usize,
        inputs: &[Tensor],
        account: &Arc<Account>,
    ) -> Result<Tensor> {
        if let Some(present) = &self.0[at].present {
            return Ok(present.clone());
        }
        let layout = map.first_layout(&map.pairs[at].input, inputs)?;
        let len = match layout.dtype {
            DType::Bytes => layout.elements().saturating_mul(EMPTY_STRING_BYTES),
            _ => layout.size()?,
        };
        Ok(Tensor { layout, data: account.allocate(len)? })
    }

    /// Where a request writes.
    pub fn room(
        &mut self,
        map: &StateMap,
        at: usize,
        Room { layout, size, gpu, .. }: Room<'_>,
        account: &Arc<Account>,
    ) -> Result<Span> {
        // The daemon would fetch it for each request.
        let gpu = gpu.filter(|_| !map.pairs[at].input.is_checked());
        let other = &mut self.0[at].other;
        let fits = |it: &Span| (it.len(), it.gpu()) == (size, gpu);
        let kept = other.take().map(|it| it.data).filter(fits);
        let data = kept.map_or_else(|| map.slab.take(gpu, size, account), Ok)?;
        Ok(other.insert(Tensor { layout: layout.clone(), data }).data.clone())
    }

    /// Fails unless the next request can take all that this one has written.
    pub fn check_written(&self, map: &StateMap) -> Result<()> {
        for (pair, copies) in map.pairs.iter().zip(&self.0) {
            let (input, output) = (&pair.input, &map.signature.outputs[pair.output]);
            if let Some(written) = copies.other.as_ref().filter(|it| !input.accepts(&it.layout)) {
                let (name, layout, input) = (&output.name, &written.layout, input.spec());
                fail!(ModelError, "output {name:?} is {layout}, which cannot feed input {input}");
            }
        }
        Ok(())
    }

    /// Takes what a request has written. A second call undoes the first.
    pub fn swap(&mut self) {
        self.0.iter_mut().for_each(|it| std::mem::swap(&mut it.present, &mut it.other));
    }

    pub fn bytes(&self) -> usize {
        let tensors = self.0.iter().flat_map(|it| it.present.iter().chain(&it.other));
        tensors.map(|tensor| tensor.data.len()).sum()
    }
}
