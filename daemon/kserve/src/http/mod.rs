//! The HTTP routes.

mod body;
mod elements;
pub mod infer;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use base64::Engine;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode};
use percent_encoding::percent_decode_str;
use pillion_config::diagnose;
use pillion_repository::proto::{self, DeviceRegistration, Hardware, ModelName, SystemRegion};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use smallvec::SmallVec;

use self::body::Pieces;
use super::control::aside;
use super::describe::has_hardware;
use super::fault::{Fault, Result, fault};
use super::regions::{Description, Kind};
use super::visitor::Visitor;

/// For all routes but `infer`.
const SMALL_BODY: usize = 1 << 20;

pub async fn answer(visitor: Arc<Visitor>, request: Request<Incoming>) -> Response<Pieces> {
    let (head, body) = request.into_parts();
    let outcome = route(&visitor, &head, body).await;
    outcome.unwrap_or_else(|fault| failure(fault.http_status(), &fault.message))
}

async fn route(visitor: &Arc<Visitor>, head: &Parts, body: Incoming) -> Result<Response<Pieces>> {
    let words: SmallVec<[Cow<'_, str>; 8]> = head
        .uri
        .path()
        .split('/')
        .skip(1)
        .take(9)
        .map(|it| percent_decode_str(it).decode_utf8_lossy())
        .collect();
    let words: SmallVec<[&str; 8]> = words.iter().map(|word| &**word).collect();
    let policy = visitor.gateway.policy();
    policy.check_host(&head.headers)?;
    let ["v2", path @ ..] = &words[..] else { return Err(no_route(head)) };
    // A probe has no token.
    if path.first() != Some(&"health") {
        policy.check_token(&head.headers)?;
    }
    let is_posted = match path {
        ["models", rest @ ..] => matches!(rest, [_, .., "infer"]),
        ["repository" | "workers" | "hardware", ..] | [_, .., "register" | "unregister"] => true,
        _ => false,
    };
    if head.method != if is_posted { Method::POST } else { Method::GET } {
        let wanted = if is_posted { "POST" } else { "GET" };
        return Ok(failure(StatusCode::METHOD_NOT_ALLOWED, &format!("expected {wanted} here")));
    } else if !is_posted {
        return get(visitor, path).unwrap_or_else(|| Err(no_route(head)));
    } else if let Some((model, ["infer"])) = of_model(path) {
        return infer::answer(visitor, &policy, &model, &head.headers, body).await;
    }
    policy.check_origin(&head.headers)?;
    let (bytes, _claims) =
        body::read(visitor, &head.headers, body, SMALL_BODY.min(policy.body_bytes())).await?;
    // It is large, and would be moved with every call to infer.
    Box::pin(post(visitor.clone(), path, &bytes)).await?.ok_or_else(|| no_route(head))
}

/// For `models/NAME[/versions/N]`, with what follows it.
fn of_model<'a, 'b>(path: &'a [&'b str]) -> Option<(ModelName, &'a [&'b str])> {
    let (name, version, rest) = match *path {
        ["models", name, "versions", version, ref rest @ ..] => {
            (name, version.parse::<u64>().ok().map(|_| version)?, rest)
        }
        ["models", name, ref rest @ ..] => (name, "", rest),
        _ => return None,
    };
    Some((ModelName { name: name.into(), version: version.into() }, rest))
}

/// For `systemsharedmemory[/region/NAME]` and its like, with what follows it.
fn of_region<'a>(path: &[&'a str]) -> Option<(Kind, &'a str, &'a str)> {
    let (family, name, verb) = match *path {
        [family, "region", name, verb] if !name.is_empty() => (family, name, verb),
        [family, verb] => (family, "", verb),
        _ => return None,
    };
    match family {
        "systemsharedmemory" => Some((Kind::System, name, verb)),
        "cudasharedmemory" => Some((Kind::Device, name, verb)),
        _ => None,
    }
}

/// `None` for an unknown path.
fn get(visitor: &Visitor, path: &[&str]) -> Option<Result<Response<Pieces>>> {
    let not_ready = |why: &str| fault!(InvalidArgument, "not ready: {why}");
    let statistics = |model| visitor.statistics(&model).map(|it| proto::to_json(&it));
    let outcome = match (path, of_model(path), of_region(path)) {
        ([], ..) => Ok(proto::to_json(&visitor.server_metadata())),
        (["health", "live"], ..) => return Some(Ok(Response::default())),
        (["health", "ready"], ..) => {
            return Some(visitor.unreadiness().map_or(Ok(Response::default()), |why| {
                Err(not_ready(why.trim_end_matches(" []")))
            }));
        }
        (["models"], ..) => Ok(json!({ "models": visitor.model_names() })),
        (["models", "stats"], ..) => statistics(ModelName::default()),
        (_, Some((model, [])), _) => visitor.model_metadata(&model).map(|it| proto::to_json(&it)),
        (_, Some((model, ["config"])), _) => {
            visitor.card_of(&model).map(|it| proto::to_json(&it.config))
        }
        (_, Some((model, ["stats"])), _) => statistics(model),
        (_, Some((model, ["ready"])), _) => {
            return Some(
                visitor
                    .card_of(&model)
                    .map(|_| Response::default())
                    .map_err(|it| not_ready(&it.message)),
            );
        }
        (.., Some((kind, name, "status"))) => {
            visitor.gateway.regions.describe(kind, name).map(|all| {
                let describe = |region: &Description| match region {
                    Description::System(region) => proto::to_json(region),
                    Description::Device(region) => proto::to_json(region),
                };
                all.iter().map(describe).collect()
            })
        }
        _ => return None,
    };
    Some(outcome.map(|value| reply(&value)))
}

/// What any of the small bodies may have.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    ready: bool,
    parameters: BTreeMap<String, Value>,
    key: String,
    offset: u64,
    byte_size: u64,
    raw_handle: BTreeMap<String, String>,
    device_id: i64,
    name: String,
    num: u32,
}

/// `None` for an unknown path.
async fn post(
    visitor: Arc<Visitor>,
    path: &[&str],
    body: &[u8],
) -> Result<Option<Response<Pieces>>> {
    if let ["workers", worker, "load"] = path {
        let endpoint = visitor.load_worker(worker, &parse(body)?).await?;
        return Ok(Some(Response::new(Pieces::of(endpoint))));
    }
    let Arguments { ready, parameters, key, offset, byte_size, raw_handle, device_id, name, num } =
        parse(body)?;
    let in_repository = path.strip_prefix(&["repository"]).and_then(of_model);
    match (path, in_repository, of_region(path)) {
        (["repository", "index"], ..) => {
            let index = aside(move || visitor.index(ready)).await?;
            let mut models = proto::to_json(&index)["models"].take();
            let all = models.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut);
            all.for_each(|model| model.retain(|_, value| value != ""));
            return Ok(Some(reply(&models)));
        }
        (_, Some((model, ["load"])), _) => {
            // AMD's client sends its own with no wrapper.
            let flat = parse::<BTreeMap<String, Value>>(body)?
                .into_keys()
                .filter(|key| key != "parameters");
            visitor.load(model, parameters.into_keys().chain(flat).collect()).await?
        }
        (_, Some((model, ["unload"])), _) => {
            visitor.unload(model, parameters.get("unload_dependents") == Some(&json!(true))).await?
        }
        (["workers", endpoint, "unload"], ..) => {
            visitor
                .unload(ModelName { name: endpoint.to_string(), version: String::new() }, false)
                .await?
        }
        (["hardware"], ..) => {
            let is_there = aside(move || has_hardware(Hardware { name, num })).await?;
            is_there.then_some(()).ok_or_else(|| fault!(NotFound, "there is no such hardware"))?
        }
        (.., Some((kind, name, "unregister"))) => visitor.gateway.regions.unregister(kind, name),
        (.., Some((Kind::System, name, "register"))) => {
            visitor.register_system(SystemRegion { name: name.into(), key, offset, byte_size })?
        }
        (.., Some((Kind::Device, name, "register"))) => {
            let handle = raw_handle
                .get("b64")
                .and_then(|it| base64::prelude::BASE64_STANDARD.decode(it.replace('\n', "")).ok());
            let raw_handle = handle
                .ok_or_else(|| {
                    fault!(InvalidArgument, "expected `raw_handle` with `b64`, in base 64")
                })?
                .into();
            let registration =
                DeviceRegistration { name: name.into(), raw_handle, device_id, byte_size };
            aside(move || visitor.register_device(registration)).await??
        }
        _ => return Ok(None),
    }
    Ok(Some(Response::default()))
}

/// No body, and `null`, give the default.
fn parse<T: DeserializeOwned + Default>(body: &[u8]) -> Result<T> {
    let body = &*without_mark(body)?;
    let parsed = if body.is_empty() { Ok(None) } else { serde_json::from_slice(body) };
    parsed.map(Option::unwrap_or_default).map_err(bad_json)
}

/// Windows tools put a byte order mark before UTF-8, and before UTF-16.
fn without_mark(json: &[u8]) -> Result<Cow<'_, [u8]>> {
    match json {
        [0xef, 0xbb, 0xbf, rest @ ..] => Ok(rest.into()),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            diagnose::decode(json).map(|text| text.into_bytes().into()).map_err(|_| {
                fault!(InvalidArgument, "the request's JSON is damaged UTF-16; send UTF-8")
            })
        }
        _ => Ok(json.into()),
    }
}

fn bad_json(cause: serde_json::Error) -> Fault {
    fault!(InvalidArgument, "the request's JSON: {cause}")
}

fn no_route(head: &Parts) -> Fault {
    fault!(NotFound, "there is no route {:?}; KServe v2's are under /v2", head.uri.path())
}

fn reply(value: &Value) -> Response<Pieces> {
    let mut response = Response::new(Pieces::of(value.to_string()));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

fn failure(status: StatusCode, message: &str) -> Response<Pieces> {
    let mut response = reply(&json!({ "error": message }));
    *response.status_mut() = status;
    response
}
