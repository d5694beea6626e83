//! Checks a request against its model, once, as its source names each tensor.

use std::sync::Arc;

use parking_lot::Mutex;
use pillion_memory::Span;
use pillion_protocol::{DType, Error, Result, Stats, error, fail, limits, shape, strings};

use super::values::Checked;
use super::{Asked, Caller, Request, State, Ticket, rows_to_serve};
use crate::schedule::Urgency;
use crate::tensor::signature::{Port, Signature, find_port};
use crate::tensor::{Layout, Tensor, about, memory_error};

pub enum Data<'a> {
    Shared(Span),
    Inline(&'a [u8]),
}

pub struct Draft<'a> {
    signature: &'a Arc<Signature>,
    inputs: Vec<Option<Tensor>>,
    inputs_named: usize,
    outputs: Vec<Asked>,
    private_bytes: usize,
    private_budget: usize,
}

impl<'a> Draft<'a> {
    /// `private_budget` bounds the copies that the request may hold.
    pub fn new(signature: &'a Arc<Signature>, private_budget: usize) -> Self {
        let inputs = vec![None; signature.inputs.len()];
        Self {
            signature,
            inputs,
            inputs_named: 0,
            outputs: Vec::new(),
            private_bytes: 0,
            private_budget,
        }
    }

    pub fn input(&mut self, name: &str, layout: Layout, data: Data<'_>) -> Result<()> {
        let ports = &self.signature.inputs;
        let index = find_port(ports, "input", name, self.inputs_named)?;
        if self.inputs[index].is_some() {
            fail!(InvalidRequest, "input {name:?} is given twice");
        }
        let tensor = self.admit(&ports[index], layout, data);
        self.inputs[index] =
            Some(tensor.map_err(|error| about(format_args!("input {name:?}"), error))?);
        self.inputs_named += 1;
        Ok(())
    }

    /// With no call to this, the request asks for every output.
    pub fn output(
        &mut self,
        name: &str,
        place: Option<Span>,
        expected: Option<Layout>,
    ) -> Result<()> {
        let ports = &self.signature.outputs;
        let index = find_port(ports, "output", name, self.outputs.len())?;
        if self.outputs.iter().any(|asked| asked.index == index) {
            fail!(InvalidRequest, "output {name:?} is asked for twice");
        }
        let asked = Asked { index, place, expected };
        check_output(&ports[index], &asked)
            .map_err(|error| about(format_args!("output {name:?}"), error))?;
        self.outputs.push(asked);
        Ok(())
    }

    /// After success, `caller` is owed an answer.
    pub fn finish(
        self,
        caller: Arc<dyn Caller>,
        ticket: Ticket,
        urgency: Urgency,
        inline_limit: usize,
    ) -> Result<Arc<Request>> {
        let Self { signature, inputs, mut outputs, private_bytes, .. } = self;
        if let Some(missing) = inputs.iter().position(Option::is_none) {
            fail!(InvalidRequest, "input {} is missing", signature.inputs[missing].spec());
        }
        let inputs: Vec<Tensor> = inputs.into_iter().flatten().collect();
        let checked = Checked::unless_on_a_gpu(signature, &inputs)?;
        check_overlap(signature, &inputs, &outputs)?;
        if outputs.is_empty() {
            let all = 0..signature.outputs.len();
            outputs.extend(all.map(|index| Asked { index, place: None, expected: None }));
        }

        let mut stats = Stats::default();
        stats.bytes_copied = private_bytes as u64;
        let placed = outputs.iter().map(|_| None).collect();
        // However many outputs there are, the reply must fit in a frame.
        let room =
            (limits::FRAME_BYTES / 4 / outputs.len().max(1)).min(limits::INLINE_TENSOR_BYTES);
        let rows_left = rows_to_serve(&inputs);
        let ticket = Ticket { private_bytes, ..ticket };
        caller.admit(ticket)?;
        Ok(Arc::new(Request {
            ticket,
            urgency,
            inputs,
            checked,
            outputs,
            inline_limit: inline_limit.min(room),
            signature: signature.clone(),
            caller,
            state: Mutex::new(State {
                placed,
                rows_left,
                stats,
                own_compute_us: 0.0,
                meter: None,
                failure: None,
            }),
        }))
    }

    fn admit(&mut self, port: &Port, layout: Layout, data: Data<'_>) -> Result<Tensor> {
        let len = match &data {
            Data::Shared(span) => span.len(),
            Data::Inline(bytes) => bytes.len(),
        };
        check_layout(port, &layout)?;
        shape::check_len(layout.dtype, &layout.shape, len)?;
        if let Data::Shared(span) = &data {
            check_alignment(span, layout.dtype)?;
        }
        let data = match data {
            Data::Shared(span) if span.gpu().is_some() => {
                if layout.dtype == DType::Bytes {
                    fail!(
                        InvalidRequest,
                        "byte strings cannot lie on a GPU; put them in host memory"
                    );
                }
                // An engine's thread fetches it, since this one must not wait for a GPU.
                self.reserve(if port.is_checked() { len } else { 0 })?;
                span
            }
            Data::Shared(span) if !port.private && layout.dtype != DType::Bytes => span,
            Data::Shared(span) => {
                self.reserve(len)?;
                let copy = span.to_private().map_err(memory_error)?;
                span.is_intact().then_some(copy).ok_or_else(shrunk)?
            }
            Data::Inline(_) if len > limits::INLINE_TENSOR_BYTES => fail!(
                InvalidRequest,
                "an inline tensor has at most {} bytes, got {len}; put it in a region",
                limits::INLINE_TENSOR_BYTES
            ),
            Data::Inline(bytes) => {
                self.reserve(len)?;
                Span::private_from(bytes).map_err(memory_error)?
            }
        };
        if layout.dtype == DType::Bytes {
            strings::split(&data.to_vec(), layout.elements())?;
        }
        Ok(Tensor { layout, data })
    }

    fn reserve(&mut self, len: usize) -> Result<()> {
        self.private_bytes += len;
        if self.private_bytes > self.private_budget {
            fail!(
                Overloaded,
                "indices, strings and inline tensors are copied, and one connection's requests may \
                 hold {} bytes of them; send less at once",
                limits::PRIVATE_BYTES
            );
        }
        Ok(())
    }
}

pub(super) fn shrunk() -> Error {
    error!(InvalidRequest, "a region shrank after it was registered; register it again")
}

pub(super) fn check_alignment(span: &Span, dtype: DType) -> Result<()> {
    let size = dtype.size().unwrap_or(1);
    let excess = span.as_ptr().addr() % size;
    if excess != 0 {
        fail!(
            InvalidRequest,
            "{dtype} must be aligned to {size} bytes, but its offset in the memory is {excess} past \
             a multiple of {size}"
        );
    }
    Ok(())
}

fn check_layout(port: &Port, layout: &Layout) -> Result<()> {
    if !port.accepts(layout) {
        let spec = port.spec();
        let dtype = spec.dtype.unwrap_or(layout.dtype);
        let shape = spec.shape.map(|shape| format!(" {shape:?}")).unwrap_or_default();
        fail!(InvalidRequest, "expected {dtype}{shape}, got {layout}");
    }
    Ok(())
}

fn check_output(port: &Port, asked: &Asked) -> Result<()> {
    if let Some(expected) = &asked.expected {
        // Files often declare an output's shape wrongly, so only the run can refuse that.
        if let Some(dtype) = port.dtype.filter(|&dtype| dtype != expected.dtype) {
            fail!(InvalidRequest, "the model gives {dtype}, but {expected} was asked for");
        }
        let size = shape::checked_size(expected.dtype, &expected.shape)?.unwrap_or(0);
        if let Some(place) = asked.place.as_ref().filter(|place| place.len() < size) {
            fail!(
                InvalidRequest,
                "{expected} takes {size} bytes, but its place has {}",
                place.len()
            );
        }
    }
    match (&asked.place, asked.expected.as_ref().map(|expected| expected.dtype).or(port.dtype)) {
        (Some(place), Some(dtype)) => check_alignment(place, dtype),
        _ => Ok(()),
    }
}

/// An engine would read what it has just written.
fn check_overlap(signature: &Signature, inputs: &[Tensor], outputs: &[Asked]) -> Result<()> {
    for (at, asked) in outputs.iter().enumerate() {
        let Some(place) = &asked.place else { continue };
        let earlier = outputs[..at].iter().filter_map(|earlier| earlier.place.as_ref());
        if inputs.iter().map(|input| &input.data).chain(earlier).any(|other| other.overlaps(place))
        {
            let name = &signature.outputs[asked.index].name;
            fail!(
                InvalidRequest,
                "output {name:?} overlaps another tensor of the request; give it memory of its own"
            );
        }
    }
    Ok(())
}
