//! The HTTP routes.

mod body;
mod elements;
pub mod infer;
mod json;

use std::borrow::Cow;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode};
use percent_encoding::percent_decode_str;
use pillion_repository::proto::to_json;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use smallvec::SmallVec;

use self::body::Chunks;
use self::json::parse;
use crate::catalog::{has_hardware, server_metadata};
use crate::fault::{Fault, Result, blocking, fault, invalid, refuse};
use crate::gateway::Connection;
use crate::proto::{DeviceRegistration, IndexRequest, ModelName, SystemRegion};
use crate::regions::Kind;
use crate::statistics::statistics;

/// For all routes but `infer`.
const SMALL_BODY: usize = 1 << 20;

pub async fn answer(connection: Arc<Connection>, request: Request<Incoming>) -> Response<Chunks> {
    let (head, mut body) = request.into_parts();
    let outcome = route(&connection, &head, &mut body).await;
    let mut response = outcome.unwrap_or_else(|fault| failure(fault.http_status(), &fault.message));
    if !response.status().is_success() && !body.is_end_stream() {
        // The caller's next request would otherwise meet a connection that has ended.
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn route(
    connection: &Arc<Connection>,
    head: &Parts,
    body: &mut Incoming,
) -> Result<Response<Chunks>> {
    let words = head.uri.path().split('/').skip(1).take(9);
    let words: SmallVec<[Cow<'_, str>; 8]> =
        words.map(|word| percent_decode_str(word).decode_utf8_lossy()).collect();
    let words: SmallVec<[&str; 8]> = words.iter().map(|word| &**word).collect();
    let policy = connection.gateway.policy();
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
    let wanted = if is_posted { Method::POST } else { Method::GET };
    if head.method != wanted {
        return Ok(failure(StatusCode::METHOD_NOT_ALLOWED, &format!("expected {wanted} here")));
    } else if !is_posted {
        return get(connection, head, path);
    } else if let Some((model, ["infer"])) = of_model(path) {
        return infer::answer(connection, &policy, &model, &head.headers, body).await;
    }
    policy.check_origin(&head.headers)?;
    let limit = SMALL_BODY.min(policy.body_bytes());
    let (bytes, _claims) =
        body::read(&connection.catalog.client, &head.headers, body, limit).await?;
    // It is large, and would be moved with every call to infer.
    Box::pin(post(connection, head, path, &bytes)).await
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

fn get(connection: &Connection, head: &Parts, path: &[&str]) -> Result<Response<Chunks>> {
    let (catalog, regions) = (&connection.catalog, &connection.gateway.regions);
    let readiness = |why_not: Option<String>| match why_not {
        Some(why) => refuse!("not ready: {}", why.trim_end_matches(" []")),
        None => Ok(Response::default()),
    };
    Ok(match (path, of_model(path), of_region(path)) {
        ([], ..) => reply(server_metadata(regions.is_enabled())),
        (["health", "live"], ..) => Response::default(),
        (["health", "ready"], ..) => readiness(catalog.unreadiness())?,
        (["models"], ..) => reply(json!({ "models": catalog.model_names() })),
        (["models", "stats"], ..) => reply(statistics(catalog, &ModelName::default())?),
        (_, Some((model, [])), _) => reply(catalog.model_metadata(&model)?),
        (_, Some((model, ["config"])), _) => reply(to_json(&catalog.find(&model)?.config)),
        (_, Some((model, ["stats"])), _) => reply(statistics(catalog, &model)?),
        (_, Some((model, ["ready"])), _) => {
            readiness(catalog.find(&model).err().map(|it| it.message))?
        }
        (.., Some((kind, name, "status"))) => reply(regions.describe(kind, name)?),
        _ => return Err(no_route(head)),
    })
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DeviceRegion {
    raw_handle: Map<String, Value>,
    device_id: i64,
    byte_size: u64,
}

async fn post(
    connection: &Arc<Connection>,
    head: &Parts,
    path: &[&str],
    body: &[u8],
) -> Result<Response<Chunks>> {
    let (control, regions) = (connection.control(), &connection.gateway.regions);
    let mut members: Map<String, Value> = parse(body)?;
    if let ["workers", worker, "load"] = path {
        return Ok(Response::new(Chunks::of(control.load_worker(worker, &members).await?)));
    }
    let parameters = members.remove("parameters").map(Map::deserialize).transpose();
    let parameters = parameters.map_err(json::bad_json)?.unwrap_or_default();
    match (path, path.strip_prefix(&["repository"]).and_then(of_model), of_region(path)) {
        (["repository", "index"], ..) => {
            let IndexRequest { ready } = parse(body)?;
            return Ok(reply(blocking(move || control.index(ready).models).await?));
        }
        // AMD's client sends its parameters with no wrapper.
        (_, Some((model, ["load"])), _) => {
            control.load(model, parameters.keys().chain(members.keys()).next()).await?
        }
        (_, Some((model, ["unload"])), _) => {
            control.unload(model, parameters.get("unload_dependents") == Some(&json!(true))).await?
        }
        (&["workers", endpoint, "unload"], ..) => {
            control.unload(ModelName::any_version(endpoint), false).await?
        }
        (["hardware"], ..) => {
            let wanted = parse(body)?;
            let is_there = blocking(move || has_hardware(wanted)).await?;
            is_there.then_some(()).ok_or_else(|| fault!(NotFound, "there is no such hardware"))?
        }
        (.., Some((kind, name, "unregister"))) => regions.unregister(kind, name),
        (.., Some((Kind::System, name, "register"))) => {
            let region = SystemRegion { name: name.into(), ..parse(body)? };
            regions.register_system(&connection.catalog.client, region)?
        }
        (.., Some((Kind::Device, name, "register"))) => {
            let DeviceRegion { raw_handle, device_id, byte_size } = parse(body)?;
            let text = raw_handle.get("b64").and_then(Value::as_str);
            let handle = text.and_then(|text| BASE64_STANDARD.decode(text.replace('\n', "")).ok());
            let handle =
                handle.ok_or_else(|| invalid!("expected `raw_handle` with `b64`, in base 64"))?;
            let (name, raw_handle) = (name.into(), handle.into());
            let region = DeviceRegistration { name, raw_handle, device_id, byte_size };
            connection.clone().register_device(region).await?
        }
        _ => return Err(no_route(head)),
    }
    Ok(Response::default())
}

fn no_route(head: &Parts) -> Fault {
    fault!(NotFound, "there is no route {:?}; KServe v2's are under /v2", head.uri.path())
}

fn reply(value: impl Serialize) -> Response<Chunks> {
    let mut response = Response::new(Chunks::of(json!(value).to_string()));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

fn failure(status: StatusCode, message: &str) -> Response<Chunks> {
    let mut response = reply(json!({ "error": message }));
    *response.status_mut() = status;
    response
}
