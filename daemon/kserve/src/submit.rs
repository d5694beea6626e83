//! Checks a call against its model's configuration, submits it, and makes outputs of its answers.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use pillion_access::GATEWAY_USER;
use pillion_memory::Span;
use pillion_models::Found;
use pillion_protocol::{DType, limits, shape};
use pillion_repository::Metadata;
use pillion_runtime::completions::Completions;
use pillion_runtime::endpoint::Endpoint;
use pillion_runtime::quota::Resource;
use pillion_runtime::request::{Data, RequestBuilder, Ticket};
use pillion_tensor::signature::find_port;
use pillion_tensor::{Layout, Tensor, memory_error};

use crate::call::{Call, Content, Input, Output};
use crate::catalog::Catalog;
use crate::client::Client;
use crate::fault::{Fault, Result, refuse};
use crate::regions::Regions;
use crate::responses::Responses;
use crate::{amd, classify};

/// A call that has been submitted. Dropping it cancels it.
pub struct Pending {
    pub model: Arc<Metadata>,
    pub responses: Responses,
    /// Each with its place in shared memory.
    pub outputs: Vec<(Output, Option<Span>)>,
}

/// An output's layout, and its bytes unless they are in shared memory.
type Value = (Layout, Option<Bytes>);

/// `model` is served as `name`. With a `window`, the caller takes a stream.
pub fn submit(
    Catalog { models, client }: &Catalog,
    regions: &Regions,
    name: &str,
    model: Arc<Metadata>,
    call: Call,
    window: usize,
) -> Result<Pending> {
    let Call { mut inputs, mut outputs, parameters } = call;
    if outputs.is_empty() {
        let is_binary = parameters.binary_data_output;
        let output = |name| Output { name, is_binary, ..Output::default() };
        outputs.extend(model.outputs.iter().map(|port| output(port.name.clone())));
    }
    let priority = own_priority(&model, parameters.priority.unwrap_or(0));
    let (timeout_us, parameters) = (parameters.timeout.unwrap_or(0), parameters.for_the_model()?);
    let is_decoupled = model.config.is_decoupled();
    if is_decoupled && window == 0 {
        refuse!(
            Unimplemented,
            "model {name:?} gives any number of replies; call it on a gRPC stream"
        );
    } else if model.follows_amd() {
        amd::shape_inputs(&model, &mut inputs)?;
    } else {
        for input in &inputs {
            check_input(&model, input, &inputs[0]).map_err(|it| it.about("input", &input.name))?;
        }
    }
    let mut outputs = find_outputs(&model, regions, outputs)?;
    let uses_regions = outputs.iter().any(|(_, place)| place.is_some())
        || inputs.iter().any(|it| matches!(it.content, Content::Shared(_)));
    let data = inputs.iter().map(|input| {
        data(client, regions, input).map_err(|fault: Fault| fault.about("input", &input.name))
    });
    let data: Vec<_> = data.collect::<Result<_>>()?;

    let (rights, responses) = (client.rights(), Responses::new(client, uses_regions));
    let urgency = rights.urgency(priority, Instant::now(), timeout_us);
    let ticket = Ticket { uid: GATEWAY_USER, window, ..Ticket::default() };
    let submit = |found: Found<'_>, done: &mut Completions| {
        for (output, _) in outputs.iter_mut().filter(|(output, _)| output.classes > 0) {
            output.labels = found.labels(&output.name);
        }
        let found = found.as_configured();
        let mut builder = RequestBuilder::derived(found.signature());
        builder.parameters = parameters;
        for (input, data) in inputs.iter().zip(data) {
            builder.input(&input.name, input.layout.clone(), data)?;
        }
        for (Output { name, .. }, place) in &outputs {
            let dtype = model.outputs.iter().find(|it| it.name == *name).and_then(|it| it.dtype);
            let is_bound =
                |it: &Span| !is_decoupled && is_aligned(it, dtype.unwrap_or(DType::Int64));
            builder.output(name, place.clone().filter(is_bound), None)?;
        }
        found.submit(builder.finish(responses.sink(), ticket, urgency, 0, None)?, done);
        Ok(())
    };
    Completions::scope_inline(|done| models.with(name, 0, &rights, |found| submit(found, done)))?;
    Ok(Pending { model, responses, outputs })
}

/// What a configuration says beyond the model's own signature.
fn check_input(model: &Metadata, Input { name, layout, .. }: &Input, first: &Input) -> Result<()> {
    let port = model.inputs.iter().find(|port| port.name == *name);
    port.map(|port| port.check(layout)).transpose()?;
    let (Some(most), Some(rows)) = (model.most_rows, layout.rows()) else { return Ok(()) };
    if !(1..=most).contains(&rows) {
        refuse!("expected 1 to {most} rows, by `max_batch_size`, got {rows}");
    } else if first.layout.rows() != Some(rows) {
        refuse!("it has {rows} rows, but {:?} is {}", first.name, first.layout);
    }
    Ok(())
}

fn find_outputs(
    model: &Metadata,
    regions: &Regions,
    asked: Vec<Output>,
) -> Result<Vec<(Output, Option<Span>)>> {
    let mut found: Vec<(Output, _)> = Vec::new();
    for output in asked {
        find_port(&model.outputs, "output", &output.name, found.len())?;
        let place = output.extent.as_ref().map(|extent| match output.classes {
            0 => regions.resolve(extent),
            _ => refuse!("classes cannot go to shared memory"),
        });
        let place = place.transpose().map_err(|it| it.about("output", &output.name))?;
        if found.iter().all(|(earlier, _)| earlier.name != output.name) {
            found.push((output, place));
        }
    }
    Ok(found)
}

fn data<'a>(client: &Client, regions: &Regions, input: &'a Input) -> Result<Data<'a>> {
    let copy = match &input.content {
        Content::Inline(bytes) if bytes.len() <= limits::INLINE_TENSOR_BYTES => {
            return Ok(Data::Inline(bytes));
        }
        Content::Inline(bytes) => Span::private_from(bytes),
        Content::Shared(extent) => match regions.resolve(extent)? {
            span if is_aligned(&span, input.layout.dtype) => return Ok(Data::Shared(span)),
            span => {
                shape::check_len(input.layout.dtype, &input.layout.shape, span.len())?;
                let copy = span.to_private();
                check_intact(&span).map(|()| copy)?
            }
        },
    };
    let copy = copy.map_err(memory_error)?;
    let holding = client.account.hold(&[(Resource::HeldBytes, copy.len())])?;
    Ok(Data::Shared(copy.guarded_by(holding)))
}

/// Triton takes any offset, so on the host we copy what an engine could not use where it lies.
fn is_aligned(span: &Span, dtype: DType) -> bool {
    span.gpu().is_some() || span.as_ptr().addr().is_multiple_of(dtype.size().unwrap_or(1))
}

fn check_intact(span: &Span) -> Result<()> {
    if !span.is_intact() {
        refuse!("its region has shrunk, or /dev/shm is full; register it again");
    }
    Ok(())
}

/// Ours count upwards from the default.
fn own_priority(model: &Metadata, level: u64) -> i32 {
    let usual = model.config.batching().map_or(0, |it| it.default_priority_level).max(1);
    let above = if level == 0 { 0 } else { i128::from(usual) - i128::from(level) };
    above.clamp(i32::MIN.into(), i32::MAX.into()) as i32
}

impl Pending {
    /// Of an answer, or of a part of a stream.
    pub fn values(&self, tensors: Vec<Tensor>) -> impl Iterator<Item = Result<(&Output, Value)>> {
        self.outputs.iter().zip(tensors).map(|((output, place), tensor)| {
            let value = match place {
                Some(place) => write_to(place, tensor).map(|layout| (layout, None)),
                None => self.inline(output, tensor).map(|(layout, bytes)| (layout, Some(bytes))),
            };
            Ok((output, value.map_err(|it| it.about("output", &output.name))?))
        })
    }

    fn inline(&self, output: &Output, Tensor { layout, data }: Tensor) -> Result<(Layout, Bytes)> {
        match bytes_of(data) {
            bytes if output.classes > 0 => classify::best(&self.model, output, &layout, &bytes),
            bytes if self.model.follows_amd() => amd::shape_output(layout, bytes),
            bytes => Ok((layout, bytes)),
        }
    }
}

fn write_to(place: &Span, Tensor { layout, data }: Tensor) -> Result<Layout> {
    if place.as_ptr() == data.as_ptr() {
        return Ok(layout);
    } else if place.len() < data.len() {
        refuse!("{layout} takes {} bytes, but its place has {}", data.len(), place.len());
    } else if place.gpu().is_some() {
        refuse!("a stream's parts cannot go to a GPU");
    }
    place.write(0, &bytes_of(data)).map_err(memory_error)?;
    check_intact(place).map(|()| layout)
}

/// With no copy. `room` must be one that the sink has made.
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
