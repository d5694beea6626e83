//! The methods of `inference.GRPCInferenceService`, and gRPC's own health check.

mod codec;
mod contents;
pub mod infer;
mod stream;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use hyper::body::Incoming;
use hyper::{Request, Response};
use pillion_repository::Value;
use pillion_repository::proto::parameter::Value as Parameter;
use pillion_repository::proto::{
    AmdLoad, ConfigReply, DeviceRegions, Empty, Flag, Health, IndexRequest, ModelName, Name, Names,
    RepositoryRequest, SystemRegions, WorkerLoad,
};
use prost::Message;
use tonic::codec::CompressionEncoding;
use tonic::server::Grpc;

use self::codec::{Codec, Outgoing, Streaming, Unary, decode};
use super::control::aside;
use super::describe::has_hardware;
use super::fault::{Result, fault};
use super::regions::{Description, Kind};
use super::visitor::Visitor;

const SERVICE: &str = "/inference.GRPCInferenceService/";
const HEALTH: &str = "/grpc.health.v1.Health/Check";
/// For all methods but those that infer.
const SMALL_MESSAGE: usize = 1 << 20;

pub async fn answer(
    visitor: Arc<Visitor>,
    request: Request<Incoming>,
) -> Response<tonic::body::Body> {
    let (uri, policy) = (request.uri().clone(), visitor.gateway.policy());
    let method = uri.path().strip_prefix(SERVICE).unwrap_or(uri.path());
    // A probe has no token.
    if ![HEALTH, "ServerLive", "ServerReady"].contains(&method)
        && let Err(fault) = policy.check_token(request.headers())
    {
        return tonic::Status::from(fault).into_http();
    }
    let limit = if method.ends_with("Infer") { usize::MAX } else { SMALL_MESSAGE };
    let mut grpc = Grpc::new(Codec)
        .accept_compressed(CompressionEncoding::Gzip)
        .accept_compressed(CompressionEncoding::Deflate)
        .max_decoding_message_size(limit.min(policy.body_bytes()));
    match method {
        "ModelStreamInfer" => {
            grpc.streaming(Streaming(Some(move |calls| stream::serve(visitor, calls))), request)
                .await
        }
        "ModelInfer" => {
            grpc.unary(Unary(Some(move |bytes| infer::answer(visitor, bytes))), request).await
        }
        // It is large, and would be moved with every call to infer.
        _ => {
            grpc.unary(
                Unary(Some(move |bytes| Box::pin(call(visitor, method.to_owned(), bytes)))),
                request,
            )
            .await
        }
    }
}

async fn call(visitor: Arc<Visitor>, method: String, bytes: Bytes) -> Result<Outgoing> {
    let flag = |value| reply(Flag { value });
    match &*method {
        HEALTH => reply(Health { status: if visitor.unreadiness().is_none() { 1 } else { 2 } }),
        "ServerLive" => flag(true),
        "ServerReady" => flag(visitor.unreadiness().is_none()),
        "ModelReady" => flag(visitor.card_of(&decode(bytes)?).is_ok()),
        "ServerMetadata" => reply(visitor.server_metadata()),
        "ModelMetadata" => reply(visitor.model_metadata(&decode(bytes)?)?),
        "ModelConfig" => {
            reply(ConfigReply { config: Some(visitor.card_of(&decode(bytes)?)?.config.clone()) })
        }
        "ModelStatistics" => reply(visitor.statistics(&decode(bytes)?)?),
        "ModelList" => reply(Names { names: visitor.model_names() }),
        "HasHardware" => flag(aside(|| decode(bytes).map(has_hardware)).await??),
        "RepositoryIndex" => {
            let IndexRequest { ready } = decode(bytes)?;
            reply(aside(move || visitor.index(ready)).await?)
        }
        "RepositoryModelLoad" => {
            let RepositoryRequest { model_name, parameters } = decode(bytes)?;
            done(visitor.load(any_version(model_name), parameters.into_keys().collect()).await)
        }
        "RepositoryModelUnload" => {
            let RepositoryRequest { model_name, parameters } = decode(bytes)?;
            let with_steps = parameters.get("unload_dependents").is_some_and(|option| option.is_on);
            done(visitor.unload(any_version(model_name), with_steps).await)
        }
        "ModelLoad" => {
            let AmdLoad { name, version, parameters } = decode(bytes)?;
            done(visitor.load(ModelName { name, version }, parameters.into_keys().collect()).await)
        }
        "ModelUnload" | "WorkerUnload" => done(visitor.unload(decode(bytes)?, false).await),
        "WorkerLoad" => {
            let WorkerLoad { name, parameters } = decode(bytes)?;
            let parameters: BTreeMap<_, _> = parameters
                .into_iter()
                .filter_map(|(key, it)| Some((key, value(it.value?))))
                .collect();
            reply(Name { name: visitor.load_worker(&name, &parameters).await? })
        }
        "SystemSharedMemoryRegister" => done(visitor.register_system(decode(bytes)?)),
        "CudaSharedMemoryRegister" => {
            done(aside(move || visitor.register_device(decode(bytes)?)).await?)
        }
        "SystemSharedMemoryUnregister" => unregister(&visitor, Kind::System, decode(bytes)?),
        "CudaSharedMemoryUnregister" => unregister(&visitor, Kind::Device, decode(bytes)?),
        "SystemSharedMemoryStatus" => describe_regions(&visitor, Kind::System, decode(bytes)?),
        "CudaSharedMemoryStatus" => describe_regions(&visitor, Kind::Device, decode(bytes)?),
        _ => Err(fault!(Unimplemented, "pillion has no method {method:?}")),
    }
}

fn unregister(visitor: &Visitor, kind: Kind, Name { name }: Name) -> Result<Outgoing> {
    visitor.gateway.regions.unregister(kind, &name);
    reply(Empty {})
}

fn describe_regions(visitor: &Visitor, kind: Kind, Name { name }: Name) -> Result<Outgoing> {
    let (mut system, mut device) = (SystemRegions::default(), DeviceRegions::default());
    for region in visitor.gateway.regions.describe(kind, &name)? {
        match region {
            Description::System(it) => _ = system.regions.insert(it.name.clone(), it),
            Description::Device(it) => _ = device.regions.insert(it.name.clone(), it),
        }
    }
    if kind == Kind::System { reply(system) } else { reply(device) }
}

fn any_version(name: String) -> ModelName {
    ModelName { name, version: String::new() }
}

fn value(parameter: Parameter) -> Value {
    match parameter {
        Parameter::BoolParam(flag) => Value::Flag(flag),
        Parameter::StringParam(text) => Value::Text(text),
        Parameter::Int64Param(number) => Value::Number(number as f64),
        Parameter::Uint64Param(number) => Value::Number(number as f64),
        Parameter::DoubleParam(number) => Value::Number(number),
    }
}

fn reply(message: impl Message + 'static) -> Result<Outgoing> {
    Ok(Outgoing::of(message))
}

fn done(outcome: Result<()>) -> Result<Outgoing> {
    outcome.and_then(|()| reply(Empty {}))
}
