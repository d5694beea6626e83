//! The methods of `inference.GRPCInferenceService`, and gRPC's own health check.

mod codec;
mod contents;
pub mod infer;
mod stream;

use std::future::ready;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyStream, StreamBody};
use hyper::body::{Body, Incoming};
use hyper::{Request, Response};
use prost::Message;
use tokio_stream::StreamExt;
use tonic::codec::CompressionEncoding;
use tonic::server::Grpc;
use tower::service_fn;

use self::codec::{Codec, Outgoing, decode};
use crate::arriving::Arriving;
use crate::catalog::{has_hardware, server_metadata};
use crate::fault::{Fault, Result, blocking, fault};
use crate::gateway::Connection;
use crate::proto::{
    AmdLoad, ConfigReply, DeviceRegions, Flag, Health, IndexRequest, ModelName, Name, Names,
    RepositoryRequest, SystemRegions, WorkerLoad,
};
use crate::regions::{Description, Kind, Regions};
use crate::statistics::statistics;

const SERVICE: &str = "/inference.GRPCInferenceService/";
const HEALTH: &str = "/grpc.health.v1.Health/Check";
/// For all methods but those that infer.
const SMALL_MESSAGE: usize = 1 << 20;

pub async fn answer(
    connection: Arc<Connection>,
    request: Request<Incoming>,
) -> Response<tonic::body::Body> {
    let (uri, policy) = (request.uri().clone(), connection.gateway.policy());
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
    let arriving = Arc::new(Arriving::new(&connection.catalog.client.account));
    let request = request.map(|body| counted(body, arriving.clone()));
    if method == "ModelStreamInfer" {
        let serve = |calls: tonic::Request<_>| {
            ready(
                Ok(stream::serve(connection.clone(), calls.into_inner(), arriving.clone()).into()),
            )
        };
        return grpc.streaming(service_fn(serve), request).await;
    }
    let (connection, is_infer) = (&connection, method == "ModelInfer");
    let arriving = &arriving;
    let serve = |request: tonic::Request<Bytes>| async move {
        // From here on, a request counts what it keeps.
        drop(arriving.take_claims());
        let reply = match request.into_inner() {
            bytes if is_infer => infer::answer(connection, bytes).await,
            // It is large, and would be moved with every call to infer.
            bytes => Box::pin(call(connection.clone(), method, bytes)).await,
        };
        Ok(reply?.into())
    };
    grpc.unary(service_fn(serve), request).await
}

fn counted(
    body: Incoming,
    arriving: Arc<Arriving>,
) -> impl Body<Data = Bytes, Error = tonic::Status> + Send {
    StreamBody::new(BodyStream::new(body).map(move |frame| {
        let frame = frame.map_err(|cause| tonic::Status::from_error(cause.into()))?;
        arriving.add(frame.data_ref().map_or(0, Bytes::len)).map_err(Fault::from)?;
        Ok(frame)
    }))
}

async fn call(connection: Arc<Connection>, method: &str, bytes: Bytes) -> Result<Outgoing> {
    let (catalog, regions) = (&connection.catalog, &connection.gateway.regions);
    let (control, flag) = (connection.control(), |value| reply(Flag { value }));
    match method {
        HEALTH => reply(Health { status: if catalog.unreadiness().is_none() { 1 } else { 2 } }),
        "ServerLive" => flag(true),
        "ServerReady" => flag(catalog.unreadiness().is_none()),
        "ModelReady" => flag(catalog.find(&decode(bytes)?).is_ok()),
        "ServerMetadata" => reply(server_metadata(regions.is_enabled())),
        "ModelMetadata" => reply(catalog.model_metadata(&decode(bytes)?)?),
        "ModelConfig" => {
            let config = catalog.find(&decode(bytes)?)?.config.encode_to_vec().into();
            reply(ConfigReply { config })
        }
        "ModelStatistics" => reply(statistics(catalog, &decode(bytes)?)?),
        "ModelList" => reply(Names { names: catalog.model_names() }),
        "HasHardware" => flag(blocking(|| decode(bytes).map(has_hardware)).await??),
        "RepositoryIndex" => {
            let IndexRequest { ready } = decode(bytes)?;
            reply(blocking(move || control.index(ready)).await?)
        }
        "RepositoryModelLoad" => {
            let RepositoryRequest { model_name, parameters } = decode(bytes)?;
            let model = ModelName::any_version(model_name);
            control.load(model, parameters.keys().next()).await.and_then(reply)
        }
        "RepositoryModelUnload" => {
            let RepositoryRequest { model_name, parameters } = decode(bytes)?;
            let with_steps = parameters.get("unload_dependents").is_some_and(|option| option.is_on);
            control.unload(ModelName::any_version(model_name), with_steps).await.and_then(reply)
        }
        "ModelLoad" => {
            let AmdLoad { name, version, parameters } = decode(bytes)?;
            let model = ModelName { name, version };
            control.load(model, parameters.keys().next()).await.and_then(reply)
        }
        "ModelUnload" | "WorkerUnload" => {
            control.unload(decode(bytes)?, false).await.and_then(reply)
        }
        "WorkerLoad" => {
            let WorkerLoad { name, mut parameters } = decode(bytes)?;
            parameters.retain(|_, parameter| parameter.value.is_some());
            reply(Name { name: control.load_worker(&name, &infer::parse(parameters)?).await? })
        }
        "SystemSharedMemoryRegister" => {
            regions.register_system(&catalog.client, decode(bytes)?).and_then(reply)
        }
        "CudaSharedMemoryRegister" => {
            connection.clone().register_device(decode(bytes)?).await.and_then(reply)
        }
        "SystemSharedMemoryUnregister" => unregister(regions, Kind::System, decode(bytes)?),
        "CudaSharedMemoryUnregister" => unregister(regions, Kind::Device, decode(bytes)?),
        "SystemSharedMemoryStatus" => describe(regions, Kind::System, decode(bytes)?),
        "CudaSharedMemoryStatus" => describe(regions, Kind::Device, decode(bytes)?),
        _ => Err(fault!(Unimplemented, "pillion has no method {method:?}")),
    }
}

fn unregister(regions: &Regions, kind: Kind, Name { name }: Name) -> Result<Outgoing> {
    regions.unregister(kind, &name);
    reply(())
}

fn describe(regions: &Regions, kind: Kind, Name { name }: Name) -> Result<Outgoing> {
    let (mut system, mut device) = (SystemRegions::default(), DeviceRegions::default());
    for region in regions.describe(kind, &name)? {
        match region {
            Description::System(it) => _ = system.regions.insert(it.name.clone(), it),
            Description::Device(it) => _ = device.regions.insert(it.name.clone(), it),
        }
    }
    if kind == Kind::System { reply(system) } else { reply(device) }
}

/// `()` is the empty message.
fn reply(message: impl Message + 'static) -> Result<Outgoing> {
    Ok(Outgoing::of(message))
}
