//! An `InferRequest` as a call, and its outputs as an `InferReply`.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use pillion_protocol::limits;
use pillion_repository::proto::parameter::Value;
use pillion_repository::proto::{InferReply, InferRequest, InferTensor, Parameter, infer_request};
use pillion_repository::{Card, ports};
use pillion_tensor::{Layout, Tensor};
use prost::encoding::{DecodeContext, decode_key, skip_field};

use super::codec::{Outgoing, decode};
use super::contents;
use crate::call::{self, Call, Content, Given, Input, Output, Pending, model_name};
use crate::fault::{Result, fault};
use crate::parameters::{for_the_model, is_for_the_model};
use crate::regions::Extent;
use crate::visitor::Visitor;

/// Room for the most inputs, their contents and the most outputs, and as many parameters.
const FIELDS: usize = 4 * limits::TENSORS;

pub type Parameters = BTreeMap<String, Parameter>;

pub async fn answer(visitor: Arc<Visitor>, bytes: Bytes) -> Result<Outgoing> {
    let mut request = read(bytes)?;
    let id = std::mem::take(&mut request.id);
    let pending = submit(&visitor, request, 0)?;
    let tensors = pending.flight.answer().await?;
    encode(&pending, id, tensors).map(Outgoing::of)
}

/// Two bytes can stand for a tensor of hundreds, so they are counted first.
pub fn read(bytes: Bytes) -> Result<InferRequest> {
    let mut rest = &bytes[..];
    let skip = |rest: &mut &[u8]| {
        let (tag, kind) = decode_key(rest).ok()?;
        skip_field(kind, tag, rest, DecodeContext::default()).ok()
    };
    if std::iter::from_fn(|| rest.has_remaining().then(|| skip(&mut rest))?).nth(FIELDS).is_some() {
        return Err(fault!(
            InvalidArgument,
            "a request has at most {} inputs, and as many outputs",
            limits::TENSORS
        ));
    }
    decode(bytes)
}

pub fn submit(visitor: &Arc<Visitor>, mut request: InferRequest, window: usize) -> Result<Pending> {
    let (name, version) =
        (std::mem::take(&mut request.model_name), std::mem::take(&mut request.model_version));
    let name = model_name(&name, &version)?;
    let card = visitor.card(&name)?;
    let call = call_of(&card, request)?;
    visitor.submit(&name, card, call, window)
}

pub fn call_of(card: &Card, request: InferRequest) -> Result<Call> {
    let InferRequest { parameters, inputs, outputs, raw_inputs, .. } = request;
    let (has_raw, mut raw) = (!raw_inputs.is_empty(), raw_inputs.into_iter());
    let input = |mut tensor: InferTensor| {
        let (name, raw) = (std::mem::take(&mut tensor.name), has_raw.then_some(&mut raw));
        let (layout, content) = decode_input(card, tensor, raw)
            .map_err(|it| it.about(format_args!("input {name:?}")))?;
        Ok(Input { name, layout, content })
    };
    let inputs = inputs.into_iter().map(input).collect::<Result<_>>()?;
    if raw.len() > 0 {
        return Err(fault!(
            InvalidArgument,
            "{} of `raw_input_contents` belong to no input",
            raw.len()
        ));
    }
    let output = |infer_request::Output { name, mut parameters }| {
        let classes = number(&parameters, "classification")?.unwrap_or(0) as usize;
        Ok(Output { name, classes, extent: extent(&mut parameters)?, is_binary: true })
    };
    let outputs = match outputs.is_empty() {
        true => Output::all(card, true),
        false => outputs.into_iter().map(output).collect::<Result<_>>()?,
    };
    let (priority, timeout) = (number(&parameters, "priority")?, number(&parameters, "timeout")?);
    let (priority, timeout_us) = (priority.unwrap_or(0), timeout.unwrap_or(0));
    let own = parameters.into_iter().filter(|(key, _)| is_for_the_model(key)).map(to_json);
    let parameters = for_the_model(own.collect::<Result<_>>()?)?;
    Ok(Call { inputs, outputs, priority, timeout_us, parameters })
}

fn to_json((key, parameter): (String, Parameter)) -> Result<(String, serde_json::Value)> {
    let value = match parameter.value {
        None => serde_json::Value::Null,
        Some(Value::BoolParam(flag)) => flag.into(),
        Some(Value::StringParam(text)) => text.into(),
        Some(Value::Int64Param(number)) => number.into(),
        Some(Value::Uint64Param(number)) => number.into(),
        Some(Value::DoubleParam(number)) if number.is_finite() => number.into(),
        Some(Value::DoubleParam(number)) => {
            return Err(fault!(InvalidArgument, "parameter {key:?} must be finite, got {number}"));
        }
    };
    Ok((key, value))
}

fn decode_input(
    card: &Card,
    mut tensor: InferTensor,
    raw: Option<&mut impl Iterator<Item = Bytes>>,
) -> Result<(Layout, Content)> {
    let layout = call::layout(card, ports::kserve_type(&tensor.datatype)?, &tensor.shape)?;
    let typed = tensor.contents.filter(|contents| *contents != Default::default());
    let content = match (extent(&mut tensor.parameters)?, raw, typed) {
        (Some(extent), _, None) => Content::Shared(extent),
        (None, Some(raw), None) => Content::Inline(raw.next().unwrap_or_default()),
        (None, None, typed) => Content::Inline(
            contents::read(typed.unwrap_or_default(), layout.dtype, card.follows_amd())?.into(),
        ),
        _ => {
            return Err(fault!(
                InvalidArgument,
                "`contents` cannot go with `raw_input_contents` or shared memory"
            ));
        }
    };
    Ok((layout, content))
}

fn extent(parameters: &mut Parameters) -> Result<Option<Extent>> {
    let region = match parameters.remove("shared_memory_region").and_then(|it| it.value) {
        Some(Value::StringParam(name)) => Some(name),
        Some(_) => return Err(fault!(InvalidArgument, "`shared_memory_region` must be a string")),
        None => None,
    };
    Extent::of(
        region,
        number(parameters, "shared_memory_offset")?,
        number(parameters, "shared_memory_byte_size")?,
    )
}

fn number(parameters: &Parameters, key: &str) -> Result<Option<u64>> {
    match parameters.get(key).and_then(|it| it.value.as_ref()) {
        None => Ok(None),
        Some(&Value::Uint64Param(number)) => Ok(Some(number)),
        Some(&Value::Int64Param(number @ 0..)) => Ok(Some(number.cast_unsigned())),
        Some(other) => Err(fault!(
            InvalidArgument,
            "`{key}` must be a whole number of 0 or more, got {other:?}"
        )),
    }
}

/// Triton's clients read only raw contents, and AMD's only typed ones.
pub fn encode(pending: &Pending, id: String, tensors: Vec<Tensor>) -> Result<InferReply> {
    let listing = &pending.card.listing;
    let mut reply = InferReply {
        model_name: listing.name.clone(),
        model_version: listing.version.to_string(),
        id,
        ..InferReply::default()
    };
    for Given { asked, layout, bytes } in pending.given(tensors)? {
        let bytes = bytes.unwrap_or_default();
        let contents = pending.card.follows_amd().then(|| contents::write(layout.dtype, &bytes));
        reply.raw_outputs.extend(contents.is_none().then_some(bytes));
        reply.outputs.push(InferTensor {
            name: asked.name.clone(),
            datatype: ports::kserve_name(Some(layout.dtype)).into(),
            shape: layout.shape.iter().map(|&length| length as i64).collect(),
            parameters: Parameters::new(),
            contents,
        });
    }
    Ok(reply)
}
