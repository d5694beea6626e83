//! The `infer` route: JSON, and after it any binary tensors.

use std::borrow::Cow;
use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use hyper::body::Incoming;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::{HeaderMap, Response};
use pillion_protocol::{DType, limits, shape, strings};
use pillion_repository::proto::ModelName;
use pillion_repository::{Card, ports};
use pillion_tensor::{Layout, Tensor};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::body::{self, Coding, Pieces};
use super::{bad_json, elements, without_mark};
use crate::call::{self, Call, Content, Given, Input, Output, Pending, model_name};
use crate::control::aside;
use crate::fault::{Result, fault};
use crate::parameters::{check_size, for_the_model};
use crate::policy::Policy;
use crate::regions::Extent;
use crate::visitor::Visitor;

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
    inputs: Vec<Sent<'a>>,
    outputs: Option<Vec<Asked>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `name`, `datatype` and `shape`")]
struct Sent<'a> {
    name: String,
    #[serde(borrow)]
    datatype: Cow<'a, str>,
    shape: Vec<i64>,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `name`")]
struct Asked {
    name: String,
    parameters: Option<Parameters>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object as `parameters`")]
struct RequestParameters {
    priority: u64,
    timeout: u64,
    binary_data_output: bool,
    #[serde(flatten)]
    others: serde_json::Map<String, serde_json::Value>,
}

/// Of an input or an output.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Parameters {
    binary_data_size: Option<usize>,
    binary_data: Option<bool>,
    classification: usize,
    shared_memory_region: Option<String>,
    shared_memory_offset: Option<u64>,
    shared_memory_byte_size: Option<u64>,
}

pub async fn answer(
    visitor: &Arc<Visitor>,
    policy: &Policy,
    model: &ModelName,
    headers: &HeaderMap,
    body: Incoming,
) -> Result<Response<Pieces>> {
    let (bytes, claims) = body::read(visitor, headers, body, policy.body_bytes()).await?;
    let name = model_name(&model.name, &model.version)?;
    let card = visitor.card(&name)?;
    let stated = headers
        .get(&JSON_LENGTH)
        .map(|it| it.to_str().ok()?.parse().ok().filter(|&it| it <= bytes.len()));
    let json_len = stated.unwrap_or(Some(bytes.len())).ok_or_else(|| {
        fault!(
            InvalidArgument,
            "expected {JSON_LENGTH} to be at most the body's {} bytes",
            bytes.len()
        )
    })?;
    let own = card.clone();
    let decode = move || {
        if stated == Some(Some(0)) {
            decode_raw(&own, bytes)
        } else {
            decode(&own, &bytes[..json_len], bytes.slice(json_len..))
        }
    };
    let (call, id) = if json_len > QUICK_BYTES { aside(decode).await? } else { decode() }?;

    let pending = visitor.submit(&name, card, call, 0)?;
    drop(claims);
    let tensors = pending.flight.answer().await?;
    let (size, coding) =
        (tensors.iter().map(|it| it.data.len()).sum::<usize>(), Coding::accepted(headers));
    let is_quick = size <= QUICK_BYTES
        || (coding.is_none()
            && pending.asked().all(|it| it.classes == 0 && (it.is_binary || it.extent.is_some())));
    let encode = move || encode(&pending, tensors, id.as_deref(), coding);
    if is_quick { encode() } else { aside(encode).await? }
}

/// With the request's id.
pub fn decode(card: &Card, json: &[u8], mut binary: Bytes) -> Result<(Call, Option<String>)> {
    let json = &*without_mark(json)?;
    let Request { id, parameters, inputs, outputs } = match serde_json::from_slice(json) {
        Ok(request) => request,
        Err(cause) => {
            return decode(
                card,
                &elements::quote_not_finite(json).ok_or_else(|| bad_json(cause))?,
                binary,
            );
        }
    };
    let RequestParameters { priority, timeout, binary_data_output, others } =
        parameters.map(RequestParameters::read).transpose()?.unwrap_or_default();
    let (parameters, outputs) = (for_the_model(others)?, outputs.unwrap_or_default());
    if inputs.len().max(outputs.len()) > limits::TENSORS {
        return Err(fault!(
            InvalidArgument,
            "a request has at most {} inputs, and as many outputs",
            limits::TENSORS
        ));
    }
    let input = |mut sent: Sent<'_>| {
        let name = std::mem::take(&mut sent.name);
        let (layout, content) = decode_input(card, sent, &mut binary)
            .map_err(|it| it.about(format_args!("input {name:?}")))?;
        Ok(Input { name, layout, content })
    };
    let inputs = inputs.into_iter().map(input).collect::<Result<_>>()?;
    if !binary.is_empty() {
        return Err(fault!(
            InvalidArgument,
            "{} bytes of the body belong to no input",
            binary.len()
        ));
    }
    let output = |Asked { name, parameters }| {
        let mut it = parameters.unwrap_or_default();
        Ok(Output {
            name,
            classes: it.classification,
            extent: it.extent()?,
            is_binary: it.binary_data.unwrap_or(false),
        })
    };
    let outputs = match outputs.is_empty() {
        true => Output::all(card, binary_data_output),
        false => outputs.into_iter().map(output).collect::<Result<_>>()?,
    };
    Ok((Call { inputs, outputs, priority, timeout_us: timeout, parameters }, id))
}

impl RequestParameters {
    fn read(json: &RawValue) -> Result<Self> {
        check_size(json.get().len())?;
        serde_json::from_str(json.get())
            .map_err(|cause| fault!(InvalidArgument, "the request's `parameters`: {cause}"))
    }
}

impl Parameters {
    fn extent(&mut self) -> Result<Option<Extent>> {
        Extent::of(
            self.shared_memory_region.take(),
            self.shared_memory_offset,
            self.shared_memory_byte_size,
        )
    }
}

fn decode_input(card: &Card, sent: Sent<'_>, binary: &mut Bytes) -> Result<(Layout, Content)> {
    let mut parameters = sent.parameters.unwrap_or_default();
    let layout = call::layout(card, ports::kserve_type(&sent.datatype)?, &sent.shape)?;
    let content = match (sent.data, parameters.binary_data_size, parameters.extent()?) {
        (Some(data), None, None) => {
            if !card.follows_amd() {
                elements::check_type(layout.dtype)?;
            }
            Content::Inline(elements::read(data.get(), layout.dtype, layout.elements())?.into())
        }
        (None, Some(size), None) if size <= binary.len() => Content::Inline(binary.split_to(size)),
        (None, Some(size), None) => {
            return Err(fault!(
                InvalidArgument,
                "it has {size} bytes, but only {} of the body are left",
                binary.len()
            ));
        }
        (None, None, Some(extent)) => Content::Shared(extent),
        _ => {
            return Err(fault!(
                InvalidArgument,
                "expected just one of `data`, `binary_data_size` and `shared_memory_region`"
            ));
        }
    };
    Ok((layout, content))
}

/// A body with no JSON is one row of the only input.
fn decode_raw(card: &Card, mut bytes: Bytes) -> Result<(Call, Option<String>)> {
    let unfit = || {
        fault!(
            InvalidArgument,
            "a body with no JSON needs a model of one input, whose shape its size settles"
        )
    };
    let [port] = &card.inputs[..] else { return Err(unfit()) };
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
    let layout = port
        .layout(|axis, _| Some(if axis == 0 && card.has_rows() { 1 } else { rest }))
        .ok_or_else(unfit)?;
    shape::check_len(layout.dtype, &layout.shape, bytes.len())?;
    let inputs = vec![Input { name: port.name.clone(), layout, content: Content::Inline(bytes) }];
    Ok((Call { inputs, outputs: Output::all(card, true), ..Call::default() }, None))
}

fn encode(
    pending: &Pending,
    tensors: Vec<Tensor>,
    id: Option<&str>,
    coding: Option<Coding>,
) -> Result<Response<Pieces>> {
    let (card, mut json, mut pieces) = (&pending.card, Vec::with_capacity(256), Pieces::default());
    // Writing to memory cannot fail.
    let member = |json: &mut Vec<u8>, before: &str, text: &str| {
        json.extend_from_slice(before.as_bytes());
        let _ = serde_json::to_writer(json, text);
    };
    member(&mut json, r#"{"model_name":"#, &card.listing.name);
    id.into_iter().for_each(|id| member(&mut json, r#","id":"#, id));
    let _ = write!(json, r#","model_version":"{}","outputs":["#, card.listing.version);
    for Given { asked, layout, bytes } in pending.given(tensors)? {
        member(&mut json, r#"{"name":"#, &asked.name);
        member(&mut json, r#","datatype":"#, ports::kserve_name(Some(layout.dtype)));
        json.extend_from_slice(br#","shape":"#);
        let _ = serde_json::to_writer(&mut json, &layout.shape[..]);
        match bytes {
            Some(bytes) if asked.is_binary => {
                let _ = write!(json, r#","parameters":{{"binary_data_size":{}}}"#, bytes.len());
                pieces.0.push_back(bytes);
            }
            Some(bytes) => {
                json.extend_from_slice(br#","data":"#);
                let allowed =
                    if card.follows_amd() { Ok(()) } else { elements::check_type(layout.dtype) };
                let written =
                    allowed.and_then(|()| elements::write(&mut json, layout.dtype, &bytes));
                written.map_err(|it| it.about(format_args!("output {:?}", asked.name)))?;
            }
            None => {}
        }
        json.extend_from_slice(b"},");
    }
    json.pop_if(|last| *last == b',');
    json.extend_from_slice(b"]}");

    let mut headers = HeaderMap::new();
    let kind = if pieces.0.is_empty() { "application/json" } else { "application/octet-stream" };
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    if !pieces.0.is_empty() {
        headers.insert(&JSON_LENGTH, json.len().into());
    }
    pieces.0.push_front(json.into());
    if let Some(coding) = coding {
        headers.insert(CONTENT_ENCODING, HeaderValue::from_static(coding.name()));
        pieces = coding
            .compress(pieces)
            .map_err(|cause| fault!(Internal, "cannot compress the reply: {cause}"))?;
    }
    let mut response = Response::new(pieces);
    *response.headers_mut() = headers;
    Ok(response)
}
