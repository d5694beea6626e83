//! Accepts connections, and gives each to one of the gateway's threads for good.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use pillion_config::Port;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::{self, Handle};
use tokio_rustls::TlsAcceptor;

use super::linger::Linger;
use super::visitor::Visitor;
use super::{Gateway, grpc, http};

const THREADS: usize = 8;
const TIME_TO_SHAKE_HANDS: Duration = Duration::from_secs(10);
const IDLE_TIME: Duration = Duration::from_secs(10 * 60);
const STREAMS: u32 = 1024;
/// A whole tensor should fit, or its sender waits for our acknowledgements.
const WINDOW: u32 = 16 << 20;
const FRAME_BYTES: u32 = 1 << 20;

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

impl Gateway {
    pub fn listen(self: &Arc<Self>, ports: Vec<(Port, TcpListener)>) -> io::Result<()> {
        keep_freed_memory();
        // A runtime that steals work would wake a second thread for each request.
        let count = (num_cpus::get() / 2).clamp(1, THREADS);
        let threads: Vec<_> = (0..count).map(|_| start_thread()).collect::<io::Result<_>>()?;
        for (port, listener) in ports {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            let (gateway, threads) = (self.clone(), threads.clone());
            tokio::spawn(async move {
                tokio::select! {
                    () = gateway.accept(port, &listener, &threads) => {}
                    () = gateway.until_stopping() => {}
                }
            });
        }
        Ok(())
    }

    async fn accept(
        self: &Arc<Self>,
        port: Port,
        listener: &tokio::net::TcpListener,
        threads: &[(Handle, Arc<Linger>)],
    ) {
        for (thread, linger) in threads.iter().cycle() {
            match listener.accept().await.and_then(|(stream, from)| Ok((stream.into_std()?, from)))
            {
                Ok((stream, from)) => {
                    _ = thread.spawn(self.clone().attend(port, stream, from.ip(), linger.clone()))
                }
                Err(cause) => {
                    tracing::warn!("cannot accept a connection: {cause}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn attend(
        self: Arc<Self>,
        port: Port,
        stream: TcpStream,
        from: IpAddr,
        linger: Arc<Linger>,
    ) -> Option<()> {
        let _keeps_the_drain_waiting = self.is_stopping.subscribe();
        let visitor = Visitor::new(&self, from)
            .inspect_err(
                |error| tracing::warn!(%from, "refusing a connection: {}", error.message()),
            )
            .ok()?;
        stream.set_nodelay(true).ok()?;
        let stream = tokio::net::TcpStream::from_std(stream).ok()?;
        let stream: Box<dyn Stream> = match self.policy().tls.clone() {
            Some(mut tls) => {
                tls.alpn_protocols =
                    vec![if port == Port::Grpc { "h2" } else { "http/1.1" }.into()];
                let handshake = TlsAcceptor::from(Arc::new(tls)).accept(stream);
                Box::new(tokio::time::timeout(TIME_TO_SHAKE_HANDS, handshake).await.ok()?.ok()?)
            }
            None => Box::new(stream),
        };
        let (stream, visitor) = (TokioIo::new(stream), &visitor);
        if port == Port::Grpc {
            let service = service_fn(|request| {
                infallible(linger.clone(), grpc::answer(visitor.clone(), request))
            });
            let connection = http2::Builder::new(TokioExecutor::new())
                .timer(TokioTimer::new())
                .keep_alive_interval(IDLE_TIME)
                .max_concurrent_streams(STREAMS)
                .initial_stream_window_size(WINDOW)
                .initial_connection_window_size(WINDOW)
                .max_frame_size(FRAME_BYTES)
                .max_send_buf_size(WINDOW as usize)
                .auto_date_header(false)
                .serve_connection(stream, service);
            self.run(connection, |connection| connection.graceful_shutdown()).await;
        } else {
            let service = service_fn(|request| {
                infallible(linger.clone(), http::answer(visitor.clone(), request))
            });
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE_TIME)
                .title_case_headers(true)
                .auto_date_header(false)
                .serve_connection(stream, service);
            self.run(connection, |connection| connection.graceful_shutdown()).await;
        }
        Some(())
    }

    async fn run<C: Future>(&self, connection: C, wind_down: impl FnOnce(Pin<&mut C>)) {
        let mut connection = pin!(connection);
        tokio::select! {
            biased;
            _ = &mut connection => return,
            () = self.until_stopping() => wind_down(connection.as_mut()),
        }
        connection.await;
    }
}

async fn infallible<T>(
    linger: Arc<Linger>,
    answer: impl Future<Output = T>,
) -> Result<T, Infallible> {
    Ok(linger.around(answer).await)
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

fn start_thread() -> io::Result<(Handle, Arc<Linger>)> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(4)
        .thread_name("gateway")
        .build()?;
    let linger = Arc::new(Linger::default());
    let parts = (runtime.handle().clone(), linger.clone());
    let thread = std::thread::Builder::new().name("gateway".into());
    thread.spawn(move || runtime.block_on(linger.run())).map(|_| parts)
}
