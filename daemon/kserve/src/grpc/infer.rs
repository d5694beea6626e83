//! An `InferRequest` as a call, and its outputs as an `InferReply`.

use std::collections::BTreeMap;
use std::mem::take;

use bytes::{Buf, Bytes};
use pillion_protocol::limits;
use pillion_repository::{Metadata, ports};
use pillion_tensor::{Layout, Tensor};
use prost::encoding::{DecodeContext, decode_key, skip_field};
use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;

use super::codec::{Outgoing, decode};
use super::contents;
use crate::call::{self, Call, Content, Input, Output, too_many_tensors};
use crate::fault::{Result, invalid, refuse};
use crate::gateway::Connection;
use crate::parameters::TensorParameters;
use crate::proto::parameter::Value;
use crate::proto::{InferReply, InferRequest, InferTensor, ModelName, Parameter};
use crate::submit::{self, Pending};

/// Room for the most inputs, their contents and the most outputs, and as many parameters.
const FIELDS: usize = 4 * limits::TENSORS;

pub type Parameters = BTreeMap<String, Parameter>;

pub async fn answer(connection: &Connection, bytes: Bytes) -> Result<Outgoing> {
    let mut request = read(bytes)?;
    let id = take(&mut request.id);
    let mut pending = submit(connection, request, 0)?;
    let tensors = pending.responses.answer().await?;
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
        return Err(too_many_tensors());
    }
    decode(bytes)
}

pub fn submit(
    connection: &Connection,
    mut request: InferRequest,
    window: usize,
) -> Result<Pending> {
    let (name, version) = (take(&mut request.model_name), take(&mut request.model_version));
    let name = ModelName { name, version };
    let (catalog, name) = (&connection.catalog, name.served()?);
    let model = catalog.get(&name)?;
    let call = call_of(&model, request)?;
    submit::submit(catalog, &connection.gateway.regions, &name, model, call, window)
}

pub fn call_of(model: &Metadata, request: InferRequest) -> Result<Call> {
    let InferRequest { parameters, inputs, outputs, raw_inputs, .. } = request;
    let (has_raw, mut raw) = (!raw_inputs.is_empty(), raw_inputs.into_iter());
    let input = |mut tensor: InferTensor| {
        Input::new(take(&mut tensor.name), decode_input(model, tensor, has_raw.then_some(&mut raw)))
    };
    let inputs = inputs.into_iter().map(input).collect::<Result<_>>()?;
    if raw.len() > 0 {
        refuse!("{} of `raw_input_contents` belong to no input", raw.len());
    }
    let outputs = outputs.into_iter().map(|it| Output::new(it.name, parse(it.parameters)?));
    Ok(Call { inputs, outputs: outputs.collect::<Result<_>>()?, parameters: parse(parameters)? })
}

fn decode_input(
    model: &Metadata,
    tensor: InferTensor,
    raw: Option<&mut impl Iterator<Item = Bytes>>,
) -> Result<(Layout, Content)> {
    let layout = call::layout(model, &tensor.datatype, &tensor.shape)?;
    let typed = tensor.contents.unwrap_or_default();
    let is_typed = typed != Default::default();
    let bytes = match (parse::<TensorParameters>(tensor.parameters)?.extent()?, raw) {
        (Some(extent), _) if !is_typed => return Ok((layout, Content::Shared(extent))),
        (None, Some(raw)) if !is_typed => raw.next().unwrap_or_default(),
        (None, None) => contents::read(typed, layout.dtype, model.follows_amd())?.into(),
        _ => refuse!("`contents` cannot go with `raw_input_contents` or shared memory"),
    };
    Ok((layout, Content::Inline(bytes)))
}

/// As if they were an object of JSON.
pub fn parse<T: DeserializeOwned>(parameters: Parameters) -> Result<T> {
    let mut pairs = Vec::new();
    for (key, Parameter { value }) in parameters {
        let value = match value {
            None => serde_json::Value::Null,
            Some(Value::BoolParam(flag)) => flag.into(),
            Some(Value::StringParam(text)) => text.into(),
            Some(Value::Int64Param(number)) => number.into(),
            Some(Value::Uint64Param(number)) => number.into(),
            Some(Value::DoubleParam(number)) if number.is_finite() => number.into(),
            Some(Value::DoubleParam(it)) => refuse!("parameter {key:?} must be finite, got {it}"),
        };
        pairs.push((key, value));
    }
    let mut current = "";
    let pairs = pairs.iter().map(|(key, value)| (&**key, value)).inspect(|pair| current = pair.0);
    let parsed = T::deserialize(MapDeserializer::<_, serde_json::Error>::new(pairs));
    parsed.map_err(|cause| invalid!("parameter {current:?}: {cause}"))
}

/// Triton's clients read only raw contents, and AMD's only typed ones.
pub fn encode(pending: &Pending, id: String, tensors: Vec<Tensor>) -> Result<InferReply> {
    let listing = &pending.model.listing;
    let (model_name, model_version) = (listing.name.clone(), listing.version.to_string());
    let mut reply = InferReply { model_name, model_version, id, ..InferReply::default() };
    for value in pending.values(tensors) {
        let (asked, (layout, bytes)) = value?;
        let bytes = bytes.unwrap_or_default();
        let contents = pending.model.follows_amd().then(|| contents::write(layout.dtype, &bytes));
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
