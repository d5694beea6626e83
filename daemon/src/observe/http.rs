//! `--metrics`: `/metrics` for Prometheus, and `/ready` and `/live` for probes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use pillion_runtime::observe::Status;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::metrics;

const CONNECTIONS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(10);

/// Never returns. With no listener, it does nothing.
pub async fn serve(listener: Option<&TcpListener>, status: Arc<dyn Fn() -> Status + Send + Sync>) {
    let Some(listener) = listener else { return std::future::pending().await };
    let permits = Arc::new(Semaphore::new(CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let status = status.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &*status)))
        });
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            let _ = tokio::time::timeout(TIMEOUT, connection).await;
            drop(permit);
        });
    }
}

fn answer(path: &str, status: &dyn Fn() -> Status) -> Response<String> {
    let (code, text) = match path {
        "/metrics" => (StatusCode::OK, metrics::render(&status())),
        "/live" => (StatusCode::OK, "live\n".into()),
        "/ready" => match status().reason {
            None => (StatusCode::OK, "ready\n".into()),
            Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
        },
        _ => (StatusCode::NOT_FOUND, "there are /metrics, /ready and /live\n".into()),
    };
    let response = Response::builder()
        .status(code)
        .header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
    response.body(text).unwrap_or_default()
}
