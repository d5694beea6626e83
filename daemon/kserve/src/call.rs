//! A request to infer and its reply, in neither protocol's form.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use pillion_access::GATEWAY_USER;
use pillion_config::versioned;
use pillion_memory::Span;
use pillion_models::Found;
use pillion_protocol::{DType, ErrorKind, limits, shape};
use pillion_repository::Card;
use pillion_runtime::completions::Completions;
use pillion_runtime::endpoint::Endpoint;
use pillion_runtime::quota::Resource;
use pillion_runtime::request::{Data, RequestBuilder, Ticket};
use pillion_tensor::signature::find_port;
use pillion_tensor::{Layout, Tensor, memory_error};

use super::exchange::Flight;
use super::fault::{Fault, Result, fault};
use super::regions::Extent;
use super::visitor::Visitor;
use super::{classify, sample};

#[derive(Default)]
pub struct Call {
    pub inputs: Vec<Input>,
    pub outputs: Vec<Output>,
    /// 1 is the highest, and 0 the default.
    pub priority: u64,
    pub timeout_us: u64,
    /// The model's, as a JSON object.
    pub parameters: Option<Arc<str>>,
}

pub struct Input {
    pub name: String,
    pub layout: Layout,
    pub content: Content,
}

pub enum Content {
    Inline(Bytes),
    Shared(Extent),
}

#[derive(Default)]
pub struct Output {
    pub name: String,
    /// Unless 0, this many of the best classes stand in for it.
    pub classes: usize,
    pub extent: Option<Extent>,
    /// Over HTTP, it follows the JSON.
    pub is_binary: bool,
}

/// One output of a reply.
pub struct Given<'a> {
    pub asked: &'a Output,
    pub layout: Layout,
    /// `None` if it is in shared memory.
    pub bytes: Option<Bytes>,
}

/// A call that has been submitted. Dropping it cancels it.
pub struct Pending {
    pub card: Arc<Card>,
    pub flight: Flight,
    /// Each with its place in shared memory.
    outputs: Vec<(Output, Option<Span>)>,
}

/// Our name for what a route or a message calls a model and a version.
pub fn model_name<'a>(name: &'a str, version: &str) -> Result<Cow<'a, str>> {
    match version {
        "" => Ok(name.into()),
        _ => version.parse().map(|number| versioned(name, number).into()).map_err(|_| {
            fault!(InvalidArgument, "expected a number as the version, got {version:?}")
        }),
    }
}

/// Of an input.
pub fn layout(card: &Card, dtype: DType, axes: &[i64]) -> Result<Layout> {
    // AMD's client sends one string, with its length as the shape.
    let axes = if card.follows_amd() && dtype == DType::Bytes { &[1] } else { axes };
    let shape = axes
        .iter()
        .take(limits::RANK + 1)
        .map(|&axis| usize::try_from(axis).ok())
        .collect::<Option<shape::Shape>>();
    let shape = shape.ok_or_else(|| fault!(InvalidArgument, "a shape has a negative length"))?;
    shape::checked_size(dtype, &shape)?;
    Ok(Layout { dtype, shape })
}

impl Output {
    pub fn all(card: &Card, is_binary: bool) -> Vec<Self> {
        card.outputs
            .iter()
            .map(|port| Self { name: port.name.clone(), is_binary, ..Self::default() })
            .collect()
    }
}

impl Visitor {
    pub fn card(&self, model: &str) -> Result<Arc<Card>> {
        let models = &self.gateway.models;
        let found = models.with(model, 0, &self.rights(), |found| Ok(found.card().clone()));
        // As in Triton, a model that failed to load is not there.
        found.map_err(|error| match error.kind() {
            ErrorKind::ModelError => fault!(NotFound, "{}", error.message()),
            _ => error.into(),
        })
    }

    /// `card` is that of `model`. With a `window`, the caller takes a stream.
    pub fn submit(
        self: &Arc<Self>,
        model: &str,
        card: Arc<Card>,
        call: Call,
        window: usize,
    ) -> Result<Pending> {
        let Call { mut inputs, outputs, priority, timeout_us, parameters } = call;
        if card.config.is_decoupled() && window == 0 {
            return Err(fault!(
                Unimplemented,
                "model {model:?} gives any number of replies; call it on a gRPC stream"
            ));
        }
        match card.follows_amd() {
            true => sample::shape_inputs(&card, &mut inputs)?,
            false => check_inputs(&card, &inputs)?,
        }
        let outputs = self.find_outputs(&card, outputs)?;
        let uses_regions = outputs.iter().any(|(_, place)| place.is_some())
            || inputs.iter().any(|it| matches!(it.content, Content::Shared(_)));
        let data = inputs.iter().map(|input| {
            self.data(input).map_err(|it| it.about(format_args!("input {:?}", input.name)))
        });
        let data: Vec<_> = data.collect::<Result<_>>()?;

        let (rights, arrived, flight) =
            (self.rights(), Instant::now(), Flight::new(self, uses_regions));
        let urgency = rights.urgency(own_priority(&card, priority), arrived, timeout_us);
        let ticket = Ticket { uid: GATEWAY_USER, window, ..Ticket::default() };
        let submit = |found: Found<'_>, done: &mut Completions| {
            let mut draft = RequestBuilder::derived(found.signature());
            draft.parameters = parameters;
            for (input, data) in inputs.iter().zip(data) {
                draft.input(&input.name, input.layout.clone(), data)?;
            }
            for (output, place) in &outputs {
                let dtype =
                    card.outputs.iter().find(|it| it.name == output.name).and_then(|it| it.dtype);
                let is_bound = |place: &Span| {
                    !card.config.is_decoupled() && is_fit(place, dtype.unwrap_or(DType::Int64))
                };
                draft.output(&output.name, place.clone().filter(is_bound), None)?;
            }
            found.submit(draft.finish(flight.exchange(), ticket, urgency, 0, None)?, done);
            Ok(())
        };
        let models = &self.gateway.models;
        Completions::scope_inline(|done| models.with(model, 0, &rights, |it| submit(it, done)))?;
        Ok(Pending { card, flight, outputs })
    }

    fn find_outputs(&self, card: &Card, asked: Vec<Output>) -> Result<Vec<(Output, Option<Span>)>> {
        let mut found: Vec<(Output, _)> = Vec::new();
        for output in asked {
            let about = |fault: Fault| fault.about(format_args!("output {:?}", output.name));
            find_port(&card.outputs, "output", &output.name, found.len())?;
            if output.extent.is_some() && output.classes > 0 {
                return Err(about(fault!(InvalidArgument, "classes cannot go to shared memory")));
            }
            let place = output
                .extent
                .as_ref()
                .map(|extent| self.gateway.regions.resolve(extent))
                .transpose()
                .map_err(about)?;
            if found.iter().all(|(earlier, _)| earlier.name != output.name) {
                found.push((output, place));
            }
        }
        Ok(found)
    }

    fn data<'a>(&self, input: &'a Input) -> Result<Data<'a>> {
        let copy = match &input.content {
            Content::Inline(bytes) if bytes.len() <= limits::INLINE_TENSOR_BYTES => {
                return Ok(Data::Inline(bytes));
            }
            Content::Inline(bytes) => Span::private_from(bytes),
            Content::Shared(extent) => match self.gateway.regions.resolve(extent)? {
                span if is_fit(&span, input.layout.dtype) => return Ok(Data::Shared(span)),
                span => {
                    shape::check_len(input.layout.dtype, &input.layout.shape, span.len())?;
                    let copy = span.to_private();
                    check_intact(&span).map(|()| copy)?
                }
            },
        };
        let copy = copy.map_err(memory_error)?;
        let holding = self.account.hold(&[(Resource::HeldBytes, copy.len())])?;
        Ok(Data::Shared(copy.guarded_by(holding)))
    }
}

/// Triton takes any offset, so on the host we copy what an engine could not use where it lies.
fn is_fit(span: &Span, dtype: DType) -> bool {
    span.gpu().is_some() || span.as_ptr().addr().is_multiple_of(dtype.size().unwrap_or(1))
}

fn check_intact(span: &Span) -> Result<()> {
    span.is_intact().then_some(()).ok_or_else(|| {
        fault!(InvalidArgument, "its region has shrunk, or /dev/shm is full; register it again")
    })
}

/// Ours count upwards from the default.
fn own_priority(card: &Card, level: u64) -> i32 {
    let usual = card.config.batching().map_or(0, |it| it.default_priority_level).max(1);
    let above = if level == 0 { 0 } else { i128::from(usual) - i128::from(level) };
    above.clamp(i32::MIN.into(), i32::MAX.into()) as i32
}

/// What a configuration says beyond the model's own signature.
fn check_inputs(card: &Card, inputs: &[Input]) -> Result<()> {
    for Input { name, layout, .. } in inputs {
        let about = |fault: Fault| fault.about(format_args!("input {name:?}"));
        let port = card.inputs.iter().find(|port| port.name == *name);
        port.map(|port| port.check(layout)).transpose().map_err(|error| about(error.into()))?;
        let (Some(most), Some(rows)) = (card.most_rows, layout.rows()) else { continue };
        if !(1..=most).contains(&rows) {
            return Err(about(fault!(
                InvalidArgument,
                "expected 1 to {most} rows, by `max_batch_size`, got {rows}"
            )));
        } else if inputs[0].layout.rows() != Some(rows) {
            return Err(about(fault!(
                InvalidArgument,
                "it has {rows} rows, but {:?} is {}",
                inputs[0].name,
                inputs[0].layout
            )));
        }
    }
    Ok(())
}

impl Pending {
    pub fn asked(&self) -> impl Iterator<Item = &Output> {
        self.outputs.iter().map(|(output, _)| output)
    }

    /// Of an answer, or of a part of a stream.
    pub fn given(&self, tensors: Vec<Tensor>) -> Result<Vec<Given<'_>>> {
        let give = |(asked, place): &'_ (Output, Option<Span>),
                    tensor: Tensor|
         -> Result<(Layout, Option<Bytes>)> {
            let Tensor { layout, data } = tensor;
            match place {
                Some(place) if place.as_ptr() == data.as_ptr() => Ok((layout, None)),
                Some(place) if place.len() < data.len() => Err(fault!(
                    InvalidArgument,
                    "{layout} takes {} bytes, but its place has {}",
                    data.len(),
                    place.len()
                )),
                Some(place) if place.gpu().is_some() => {
                    Err(fault!(InvalidArgument, "a stream's parts cannot go to a GPU"))
                }
                Some(place) => {
                    place.write(0, &bytes_of(data)).map_err(memory_error)?;
                    check_intact(place).map(|()| (layout, None))
                }
                None if asked.classes > 0 => {
                    classify::best(&self.card, asked, &layout, &bytes_of(data))
                        .map(|(layout, bytes)| (layout, Some(bytes)))
                }
                None if self.card.follows_amd() => sample::of_output(layout, bytes_of(data))
                    .map(|(layout, bytes)| (layout, Some(bytes))),
                None => Ok((layout, Some(bytes_of(data)))),
            }
        };
        let all = self.outputs.iter().zip(tensors).map(|(output, tensor)| {
            let (layout, bytes) = give(output, tensor)
                .map_err(|it| it.about(format_args!("output {:?}", output.0.name)))?;
            Ok(Given { asked: &output.0, layout, bytes })
        });
        all.collect()
    }
}

/// Of a tensor of byte strings that has been checked.
pub fn each_string(mut encoded: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = encoded.split_first_chunk()?;
        let (string, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        encoded = rest;
        Some(string)
    })
}

/// With no copy. `room` must be one that the exchange has made.
fn bytes_of(room: Span) -> Bytes {
    struct Finished(Span);
    impl AsRef<[u8]> for Finished {
        fn as_ref(&self) -> &[u8] {
            // SAFETY: it is private memory on the host, which nothing writes after the answer.
            unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
        }
    }
    if room.is_empty() { Bytes::new() } else { Bytes::from_owner(Finished(room)) }
}
