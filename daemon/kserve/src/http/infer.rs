//! The `infer` route: JSON, and after it any binary tensors.

use std::borrow::Cow;
use std::io::Write;

use bytes::Bytes;
use hyper::body::Incoming;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::{HeaderMap, Response};
use pillion_protocol::{DType, limits, shape, strings};
use pillion_repository::{Metadata, ports};
use pillion_tensor::{Layout, Tensor};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::body::{self, Chunks, Coding};
use super::elements;
use super::json::{bad_json, without_mark};
use crate::call::{self, Call, Content, Input, Output, too_many_tensors};
use crate::fault::{Result, blocking, invalid, refuse};
use crate::gateway::Connection;
use crate::parameters::{RequestParameters, TensorParameters, check_size};
use crate::policy::Policy;
use crate::proto::ModelName;
use crate::submit::{Pending, submit};

static JSON_LENGTH: HeaderName = HeaderName::from_static("inference-header-content-length");
/// More than this is parsed, printed or compressed on another thread.
const QUICK_BYTES: usize = 64 << 10;

#[derive(Deserialize)]
#[serde(expecting = "an object with `inputs`")]
struct Request<'a> {
    id: Option<String>,
    #[serde(borrow)]
    parameters: Option<&'a RawValue>,
    #[serde(borrow)]
    inputs: Vec<RequestInput<'a>>,
    outputs: Option<Vec<RequestOutput>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `name`, `datatype` and `shape`")]
struct RequestInput<'a> {
    name: String,
    #[serde(borrow)]
    datatype: Cow<'a, str>,
    shape: Vec<i64>,
    parameters: Option<TensorParameters>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `name`")]
struct RequestOutput {
    name: String,
    parameters: Option<TensorParameters>,
}

pub async fn answer(
    connection: &Connection,
    policy: &Policy,
    name: &ModelName,
    headers: &HeaderMap,
    body: &mut Incoming,
) -> Result<Response<Chunks>> {
    let catalog = &connection.catalog;
    let (bytes, claims) = body::read(&catalog.client, headers, body, policy.body_bytes()).await?;
    let (name, len) = (name.served()?, bytes.len());
    let model = catalog.get(&name)?;
    let stated = headers.get(&JSON_LENGTH).map(|it| it.to_str().ok()?.parse().ok());
    let Some(json_len) = stated.unwrap_or(Some(len)).filter(|&it| it <= len) else {
        refuse!("expected {JSON_LENGTH} to be at most the body's {len} bytes");
    };
    let own = model.clone();
    let decode = move || match stated {
        Some(Some(0)) => Ok((decode_raw(&own, bytes)?, None)),
        _ => decode(&own, &bytes[..json_len], bytes.slice(json_len..)),
    };
    let (call, id) = if json_len > QUICK_BYTES { blocking(decode).await? } else { decode() }?;

    let mut pending = submit(catalog, &connection.gateway.regions, &name, model, call, 0)?;
    drop(claims);
    let (tensors, coding) = (pending.responses.answer().await?, Coding::accepted(headers));
    let is_unprinted = |it: &Output| it.classes == 0 && (it.is_binary || it.extent.is_some());
    let is_quick = tensors.iter().map(|it| it.data.len()).sum::<usize>() <= QUICK_BYTES
        || (coding.is_none() && pending.outputs.iter().all(|(output, _)| is_unprinted(output)));
    let encode = move || encode(&pending, tensors, id.as_deref(), coding);
    if is_quick { encode() } else { blocking(encode).await? }
}

/// With the request's id.
pub fn decode(model: &Metadata, json: &[u8], mut binary: Bytes) -> Result<(Call, Option<String>)> {
    let json = &*without_mark(json)?;
    let Request { id, parameters, inputs, outputs } = match serde_json::from_slice(json) {
        Ok(request) => request,
        Err(cause) => {
            let quoted = elements::quote_not_finite(json).ok_or_else(|| bad_json(cause))?;
            return decode(model, &quoted, binary);
        }
    };
    let parameters = parameters.map(decode_parameters).transpose()?.unwrap_or_default();
    let outputs = outputs.unwrap_or_default().into_iter();
    if inputs.len().max(outputs.len()) > limits::TENSORS {
        return Err(too_many_tensors());
    }
    let input = |mut input: RequestInput<'_>| {
        Input::new(std::mem::take(&mut input.name), decode_input(model, input, &mut binary))
    };
    let inputs = inputs.into_iter().map(input).collect::<Result<_>>()?;
    if !binary.is_empty() {
        refuse!("{} bytes of the body belong to no input", binary.len());
    }
    let outputs = outputs.map(|it| Output::new(it.name, it.parameters.unwrap_or_default()));
    Ok((Call { inputs, outputs: outputs.collect::<Result<_>>()?, parameters }, id))
}

fn decode_parameters(json: &RawValue) -> Result<RequestParameters> {
    check_size(json.get().len())?;
    serde_json::from_str(json.get()).map_err(|it| invalid!("the request's `parameters`: {it}"))
}

fn decode_input(
    model: &Metadata,
    input: RequestInput<'_>,
    binary: &mut Bytes,
) -> Result<(Layout, Content)> {
    let layout = call::layout(model, &input.datatype, &input.shape)?;
    let (parameters, left) = (input.parameters.unwrap_or_default(), binary.len());
    let bytes = match (input.data, parameters.binary_data_size, parameters.extent()?) {
        (Some(data), None, None) => {
            elements::check_type(model, layout.dtype)?;
            elements::read(data.get(), layout.dtype, layout.elements())?.into()
        }
        (None, Some(size), None) if size <= left => binary.split_to(size),
        (None, Some(size), None) => {
            refuse!("it has {size} bytes, but only {left} of the body are left")
        }
        (None, None, Some(extent)) => return Ok((layout, Content::Shared(extent))),
        _ => refuse!("expected just one of `data`, `binary_data_size` and `shared_memory_region`"),
    };
    Ok((layout, Content::Inline(bytes)))
}

/// A body with no JSON is one row of the only input.
fn decode_raw(model: &Metadata, mut bytes: Bytes) -> Result<Call> {
    let unfit =
        || invalid!("a body with no JSON needs a model of one input, whose shape its size settles");
    let [port] = &model.inputs[..] else { return Err(unfit()) };
    let row = port.layout(|_, _| Some(1)).ok_or_else(unfit)?;
    let rest = match row.dtype {
        DType::Bytes => {
            let mut encoded = Vec::new();
            strings::push(&mut encoded, &bytes)?;
            bytes = encoded.into();
            1
        }
        _ => bytes.len() / row.size()?.max(1),
    };
    let length = |axis| if axis == 0 && model.has_rows() { 1 } else { rest };
    let layout = port.layout(|axis, _| Some(length(axis))).ok_or_else(unfit)?;
    shape::check_len(layout.dtype, &layout.shape, bytes.len())?;
    let inputs = vec![Input { name: port.name.clone(), layout, content: Content::Inline(bytes) }];
    let mut parameters = RequestParameters::default();
    parameters.binary_data_output = true;
    Ok(Call { inputs, outputs: Vec::new(), parameters })
}

fn encode(
    pending: &Pending,
    tensors: Vec<Tensor>,
    id: Option<&str>,
    coding: Option<Coding>,
) -> Result<Response<Chunks>> {
    let (model, mut json, mut chunks) =
        (&pending.model, Vec::with_capacity(256), Chunks::default());
    // Writing to memory cannot fail.
    let member = |json: &mut Vec<u8>, before: &str, text: &str| {
        json.extend_from_slice(before.as_bytes());
        let _ = serde_json::to_writer(json, text);
    };
    member(&mut json, r#"{"model_name":"#, &model.listing.name);
    id.into_iter().for_each(|id| member(&mut json, r#","id":"#, id));
    let _ = write!(json, r#","model_version":"{}","outputs":["#, model.listing.version);
    for value in pending.values(tensors) {
        let (asked, (layout, bytes)) = value?;
        member(&mut json, r#"{"name":"#, &asked.name);
        member(&mut json, r#","datatype":"#, ports::kserve_name(Some(layout.dtype)));
        json.extend_from_slice(br#","shape":"#);
        let _ = serde_json::to_writer(&mut json, &layout.shape[..]);
        match bytes {
            Some(bytes) if asked.is_binary => {
                let _ = write!(json, r#","parameters":{{"binary_data_size":{}}}"#, bytes.len());
                chunks.0.push_back(bytes);
            }
            Some(bytes) => {
                json.extend_from_slice(br#","data":"#);
                elements::check_type(model, layout.dtype)
                    .and_then(|()| elements::write(&mut json, layout.dtype, &bytes))
                    .map_err(|it| it.about("output", &asked.name))?;
            }
            None => {}
        }
        json.extend_from_slice(b"},");
    }
    json.pop_if(|last| *last == b',');
    json.extend_from_slice(b"]}");

    let mut headers = HeaderMap::new();
    let kind = if chunks.0.is_empty() { "application/json" } else { "application/octet-stream" };
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    if !chunks.0.is_empty() {
        headers.insert(&JSON_LENGTH, json.len().into());
    }
    chunks.0.push_front(json.into());
    if let Some(coding) = coding {
        headers.insert(CONTENT_ENCODING, HeaderValue::from_static(coding.into()));
        chunks = coding.compress(chunks)?;
    }
    let mut response = Response::new(chunks);
    *response.headers_mut() = headers;
    Ok(response)
}
