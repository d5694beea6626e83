//! The tensors of one call to a provider's function.

use std::cell::RefCell;
use std::{fmt, slice};

use pillion_protocol::channel::encode_tensor;
use pillion_protocol::shape::{self, Shape};
use pillion_protocol::{Body, Builder, DType, Result, body, error, fail, strings, wire};

use super::channel::Channel;
use super::tensor::BatchTensor;
use crate::Element;
use crate::errors::out_of_memory;

/// The inputs of one or more requests, joined along their first axis, and room for their outputs.
/// All of it is memory that the daemon shares with this provider alone.
pub struct Batch<'a> {
    inputs: Vec<(String, BatchTensor)>,
    rows: Shape,
    parameters: Vec<String>,
    state: RefCell<State<'a>>,
}

struct State<'a> {
    channel: &'a mut Channel,
    outputs: Vec<Output>,
}

pub(super) struct Output {
    name: String,
    dtype: DType,
    shape: Shape,
    extent: wire::Extent,
}

impl<'a> Batch<'a> {
    pub(super) fn new(
        channel: &'a mut Channel,
        inputs: Vec<(String, BatchTensor)>,
        rows: Shape,
        parameters: Vec<String>,
    ) -> Self {
        let state = RefCell::new(State { channel, outputs: Vec::new() });
        Self { inputs, rows, parameters, state }
    }

    /// How many rows each request has in it, in order. Empty for one request that was not taken
    /// as rows, as without `max_batch`.
    pub fn request_rows(&self) -> &[usize] {
        &self.rows
    }

    /// The `parameters` that each request was sent to the gateway with, as JSON objects, in order.
    /// Empty if none has any.
    pub fn request_parameters(&self) -> &[String] {
        &self.parameters
    }

    /// Its inputs in the order offered. Of a stream, only the first batch has them.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, &BatchTensor)> {
        self.inputs.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// An input of any type, on the host or on a GPU.
    pub fn tensor(&self, name: &str) -> Result<&BatchTensor> {
        let found = self.inputs().find(|&(known, _)| known == name).map(|(_, tensor)| tensor);
        found.ok_or_else(|| error!(ModelError, "the batch has no input {name:?}"))
    }

    /// The elements of an input on the host.
    pub fn input<T: Element>(&self, name: &str) -> Result<&[T]> {
        let bytes = self.bytes(name, T::DTYPE)?;
        if T::DTYPE == DType::Bool && bytes.iter().any(|&byte| byte > 1) {
            fail!(InvalidRequest, "input {name:?} holds a byte other than 0 and 1");
        }
        // SAFETY: the channel found it aligned, and any other type takes every bit pattern.
        Ok(unsafe { slice::from_raw_parts(bytes.as_ptr().cast(), bytes.len() / size_of::<T>()) })
    }

    /// The elements of an input of byte strings.
    pub fn strings(&self, name: &str) -> Result<Vec<&[u8]>> {
        strings::split(self.bytes(name, DType::Bytes)?, self.tensor(name)?.shape.iter().product())
    }

    /// An output on the host, to be written in place. It starts as zeros.
    #[expect(clippy::mut_from_ref, reason = "each call gives other memory")]
    pub fn output<T: Element>(&self, name: &str, shape: &[usize]) -> Result<&mut [T]> {
        let BatchTensor { span, .. } = self.add_output(name, T::DTYPE, shape, false)?;
        // SAFETY: the channel keeps it mapped and gives it to nobody else while the batch lives.
        // It is aligned, and holds valid values.
        Ok(unsafe { slice::from_raw_parts_mut(span.as_ptr().cast(), span.len() / size_of::<T>()) })
    }

    /// An output on the provider's GPU, to be written in place. It starts as zeros. The library
    /// waits for all of this process's work on that GPU before it answers.
    pub fn output_on_device(
        &self,
        name: &str,
        dtype: DType,
        shape: &[usize],
    ) -> Result<BatchTensor> {
        self.add_output(name, dtype, shape, true)
    }

    /// An output of byte strings, in row-major order.
    pub fn output_strings(
        &self,
        name: &str,
        shape: &[usize],
        values: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<()> {
        let mut bytes = Vec::new();
        values.into_iter().try_for_each(|value| strings::push(&mut bytes, value.as_ref()))?;
        let span = self.state.borrow_mut().channel.room(bytes.len(), false)?;
        span.write(0, &bytes).map_err(out_of_memory)?;
        self.give(name, DType::Bytes, shape, span.as_ptr(), span.len(), false).map(drop)
    }

    fn bytes(&self, name: &str, dtype: DType) -> Result<&[u8]> {
        let tensor = self.tensor(name)?;
        if tensor.dtype != dtype {
            fail!(ModelError, "asked for {dtype}, but input {name:?} holds {}", tensor.dtype);
        } else if tensor.is_on_device() {
            fail!(ModelError, "input {name:?} is on a GPU; use its address");
        }
        // SAFETY: the daemon leaves it alone until the batch is answered, and for good if it gives
        // up on this channel.
        Ok(unsafe { slice::from_raw_parts(tensor.span.as_ptr(), tensor.span.len()) })
    }

    pub(crate) fn add_output(
        &self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        on_device: bool,
    ) -> Result<BatchTensor> {
        let tensor = self.output_to_fill(name, dtype, shape, on_device)?;
        self.state.borrow_mut().channel.zero(&tensor.span).map(|()| tensor)
    }

    /// It holds an earlier caller's answer, so all of it must be written.
    pub(crate) fn output_to_fill(
        &self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        on_device: bool,
    ) -> Result<BatchTensor> {
        let tensor = shared_room(self.state.borrow_mut().channel, dtype, shape, on_device)?;
        self.give(name, dtype, shape, tensor.span.as_ptr(), tensor.size(), on_device)?;
        Ok(tensor)
    }

    /// Zeros, in the channel's memory unless too much of that is kept.
    #[cfg_attr(not(feature = "raw"), allow(dead_code))]
    pub(crate) fn room(
        &self,
        dtype: DType,
        shape: &[usize],
        on_device: bool,
    ) -> Result<BatchTensor> {
        let channel = &mut *self.state.borrow_mut().channel;
        if channel.outputs[usize::from(on_device)].is_crowded() {
            let span = channel.private_room(size(dtype, shape)?, on_device)?;
            return Ok(BatchTensor { dtype, shape: shape.into(), span, _lease: None });
        }
        let tensor = shared_room(channel, dtype, shape, on_device)?;
        channel.zero(&tensor.span).map(|()| tensor)
    }

    /// Makes these bytes an output, if they lie in the channel's memory.
    pub(crate) fn give(
        &self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        start: *const u8,
        len: usize,
        on_device: bool,
    ) -> Result<bool> {
        let State { channel, outputs } = &mut *self.state.borrow_mut();
        if outputs.iter().any(|output| output.name == name) {
            fail!(ModelError, "output {name:?} is given twice");
        }
        let extent = channel.rooms.locate(start, len, channel.gpu.filter(|_| on_device));
        let output = |extent| Output { name: name.to_owned(), dtype, shape: shape.into(), extent };
        outputs.extend(extent.map(output));
        Ok(extent.is_some())
    }

    pub(super) fn into_outputs(self) -> Vec<Output> {
        self.state.into_inner().outputs
    }
}

pub(super) fn encode_reply(builder: &mut Builder, outputs: &[Output]) -> Body {
    let encode = |Output { name, dtype, shape, extent }: &Output| {
        encode_tensor(builder, name, *dtype, shape, extent)
    };
    let outputs: Vec<_> = outputs.iter().map(encode).collect();
    let outputs = Some(builder.create_vector(&outputs));
    body!(builder, InferReply, InferReplyArgs { outputs, stats: None, steps: None })
}

fn shared_room(
    channel: &mut Channel,
    dtype: DType,
    shape: &[usize],
    on_device: bool,
) -> Result<BatchTensor> {
    let span = channel.room(size(dtype, shape)?, on_device)?;
    let _lease = Some(channel.outputs[usize::from(on_device)].lease.clone());
    Ok(BatchTensor { dtype, shape: shape.into(), span, _lease })
}

fn size(dtype: DType, shape: &[usize]) -> Result<usize> {
    let size = shape::checked_size(dtype, shape)?;
    size.ok_or_else(|| error!(ModelError, "byte strings have no fixed size"))
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.inputs()).finish()
    }
}
