//! The tensors between steps: where they lie, and the little that the daemon does with them.

use std::sync::Arc;

use parking_lot::Mutex;
use pillion_memory::device::Gpu;
use pillion_memory::{ALIGNMENT, Span};
use pillion_protocol::{DType, Result, fail, shape};
use pillion_tensor::signature::Port;
use pillion_tensor::{Copier, Layout, Pool, Tensor, memory_error, values};

use super::types;
use crate::quota::{Account, Resource};

/// The most that a pipeline keeps of its GPUs between requests, since allocating there is slow.
const KEPT_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct Scratch(Mutex<Pool>);

impl Scratch {
    /// It counts against `account` until its last use.
    pub fn take(&self, gpu: Option<Gpu>, len: usize, account: &Arc<Account>) -> Result<Span> {
        let kind = if gpu.is_some() { Resource::DeviceBytes } else { Resource::HeldBytes };
        let holding = account.hold(&[(kind, len + ALIGNMENT)])?;
        let span = match gpu {
            Some(_) => self.0.lock().take(gpu, len)?,
            None => Span::private(len).map_err(memory_error)?,
        };
        Ok(span.guarded_by(holding))
    }

    pub fn trim(&self) {
        self.0.lock().trim(KEPT_BYTES);
    }
}

pub fn is_true(flag: &Tensor) -> Result<bool> {
    let Tensor { layout, data } = flag;
    if layout.elements() != 1 || layout.dtype == DType::Bytes {
        fail!(InvalidRequest, "a condition is one number or bool, got {layout}");
    }
    let bytes = Copier::with(|copier| Ok(copier.download(data)?.to_vec()))?;
    Ok(values::decode(layout.dtype, &bytes) != [0.0])
}

pub fn empty(port: &Port) -> Result<Tensor> {
    Tensor::from_bytes(types::empty(port), &[])
}

/// Of `parts` one after another, as the tensor `port`. Those with no rows have no say in it.
pub fn joined_layout(port: &Port, parts: &[Tensor]) -> Result<Layout> {
    let rows = |layout: &Layout| layout.rows().unwrap_or(1);
    let mut layouts = parts.iter().map(|part| &part.layout).filter(|layout| rows(layout) > 0);
    let Some(first) = layouts.next() else {
        return Ok(parts.first().map_or_else(|| types::empty(port), |part| part.layout.clone()));
    };
    let mut total = rows(first);
    for layout in layouts {
        if layout.with_axis(0, 0) != first.with_axis(0, 0) {
            fail!(
                ModelError,
                "{:?} cannot be joined from parts of {first} and {layout}; they may differ only in \
                 their first axis",
                port.name
            );
        }
        total += rows(layout);
    }
    let shape = [total].into_iter().chain(first.shape.iter().skip(1).copied()).collect();
    let layout = Layout { dtype: first.dtype, shape };
    shape::checked_size(layout.dtype, &layout.shape).map(|_| layout)
}
