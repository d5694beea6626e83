//! Accepts connections, and gives each to one of the gateway's threads for good.

use std::io;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use pillion_config::Port;
use pillion_protocol::Error;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::{self, Handle};
use tokio_rustls::TlsAcceptor;

use crate::gateway::{Connection, Gateway};
use crate::spin::BusyPoll;
use crate::{grpc, http};

const THREADS: usize = 8;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const IDLE_TIME: Duration = Duration::from_secs(10 * 60);
/// For a caller to finish sending a request that has been refused.
const LINGER: Duration = Duration::from_secs(30);
const STREAMS: u32 = 1024;
/// A whole tensor should fit, or its sender waits for our acknowledgements.
const WINDOW: u32 = 16 << 20;
const FRAME_BYTES: u32 = 1 << 20;

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

pub fn listen(gateway: &Arc<Gateway>, ports: Vec<(Port, TcpListener)>) -> io::Result<()> {
    keep_freed_memory();
    // A runtime that steals work would wake a second thread for each request.
    let count = (num_cpus::get() / 2).clamp(1, THREADS);
    let threads: Vec<_> = (0..count).map(|_| start_thread()).collect::<io::Result<_>>()?;
    for (port, listener) in ports {
        let listener = tokio::net::TcpListener::from_std(listener)?;
        tokio::spawn(accept(gateway.clone(), port, listener, threads.clone()));
    }
    Ok(())
}

async fn accept(
    gateway: Arc<Gateway>,
    port: Port,
    listener: tokio::net::TcpListener,
    threads: Vec<(Handle, Arc<BusyPoll>)>,
) {
    for (thread, poll) in threads.iter().cycle() {
        let accepted = tokio::select! {
            biased;
            () = gateway.until_stopping() => return,
            accepted = listener.accept() => accepted,
        };
        match accepted.and_then(|(stream, from)| Ok((stream.into_std()?, from.ip()))) {
            Ok((stream, from)) => {
                _ = thread.spawn(serve(gateway.clone(), port, stream, from, poll.clone()))
            }
            Err(cause) => {
                tracing::warn!("cannot accept a connection: {cause}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn serve(
    gateway: Arc<Gateway>,
    port: Port,
    stream: TcpStream,
    from: IpAddr,
    poll: Arc<BusyPoll>,
) -> Option<()> {
    let warn = |error: &Error| tracing::warn!(%from, "refusing a connection: {}", error.message());
    let connection = Connection::new(gateway.clone(), from).inspect_err(warn).ok()?;
    stream.set_nodelay(true).ok()?;
    let stream = tokio::net::TcpStream::from_std(stream).ok()?;
    let mut stream: Box<dyn Stream> = match gateway.policy().tls.clone() {
        Some(mut tls) => {
            tls.alpn_protocols = vec![if port == Port::Grpc { "h2" } else { "http/1.1" }.into()];
            let handshake = TlsAcceptor::from(Arc::new(tls)).accept(stream);
            Box::new(tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()?.ok()?)
        }
        None => Box::new(stream),
    };
    if port == Port::Grpc {
        let answer = |request| poll.clone().around(grpc::answer(connection.clone(), request));
        let served = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(IDLE_TIME)
            .max_concurrent_streams(STREAMS)
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .max_frame_size(FRAME_BYTES)
            .max_send_buf_size(WINDOW as usize)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(stream), service_fn(answer));
        run(&gateway, served, |served| served.graceful_shutdown()).await;
    } else {
        let answer = |request| poll.clone().around(http::answer(connection.clone(), request));
        let served = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIME)
            .title_case_headers(true)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(&mut stream), service_fn(answer));
        run(&gateway, served, |served| served.graceful_shutdown()).await;
        discard_rest(&gateway, stream).await;
    }
    Some(())
}

/// Closing with unread bytes resets the connection, and a caller that is still sending a body that
/// was refused would never learn why.
async fn discard_rest(gateway: &Gateway, mut stream: Box<dyn Stream>) {
    let mut nowhere = tokio::io::sink();
    tokio::select! {
        _ = tokio::time::timeout(LINGER, tokio::io::copy(&mut stream, &mut nowhere)) => {}
        () = gateway.until_stopping() => {}
    }
}

async fn run<C: Future>(gateway: &Gateway, connection: C, shut_down: impl FnOnce(Pin<&mut C>)) {
    let mut connection = pin!(connection);
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = gateway.until_stopping() => shut_down(connection.as_mut()),
    }
    connection.await;
}

/// Otherwise glibc gives a tensor's pages back after each request, and faulting them in again takes
/// longer than all else. These are the values that it reaches by itself after freeing 32 MiB.
fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the calls have no preconditions.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 20);
    }
}

fn start_thread() -> io::Result<(Handle, Arc<BusyPoll>)> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(4)
        .thread_name("gateway")
        .build()?;
    let poll = Arc::new(BusyPoll::default());
    let parts = (runtime.handle().clone(), poll.clone());
    let thread = std::thread::Builder::new().name("gateway".into());
    thread.spawn(move || runtime.block_on(poll.run())).map(|_| parts)
}
