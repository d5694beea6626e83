//! The thread that accepts detectors and serves them, and the daemon's handle on it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_access::{Access, Credentials};
use pillion_config::FrigateSettings;
use pillion_models::Models;
use pillion_runtime::execute::Devices;
use pillion_runtime::observe::ClientStatus;
use rustix::net::{AddressFamily, getsockname, sockopt};
use tokio::net::{TcpListener, UnixListener};
use tokio::runtime::{self, Handle};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinHandle;

use crate::client::{Client, Traffic, credentials_over_tcp};
use crate::detector;
use crate::service::Service;
use crate::zmtp::Stream;

const CONNECTIONS: usize = 256;
/// They hash uploads and decode boxes.
const HELPERS: usize = 4;
/// For connections to finish their handshakes and replies, once every detection is answered.
const TIME_TO_CLOSE: Duration = Duration::from_secs(2);
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);

pub struct Frigate {
    service: Arc<Service>,
    thread: Handle,
    places: Arc<Semaphore>,
    accepting: Mutex<Option<JoinHandle<()>>>,
}

enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener),
}

impl Frigate {
    pub fn start(models: Models, access: Arc<Access>, devices: Arc<Devices>) -> io::Result<Self> {
        let service = Arc::new(Service {
            models,
            access,
            traffic: Arc::new(Traffic { devices, totals: Default::default() }),
            uploads: Default::default(),
            settings: Default::default(),
            log: Default::default(),
            is_stopping: watch::Sender::new(false),
        });
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(HELPERS)
            .thread_name("frigate")
            .build()?;
        let (thread, sweeping) = (runtime.handle().clone(), sweep(service.clone()));
        std::thread::Builder::new()
            .name("frigate".into())
            .spawn(move || runtime.block_on(sweeping))?;
        let places = Arc::new(Semaphore::new(CONNECTIONS));
        Ok(Self { service, thread, places, accepting: Mutex::default() })
    }

    pub fn configure(&self, settings: FrigateSettings) {
        *self.service.settings.write() = Arc::new(settings);
    }

    /// On a Unix or TCP socket that does not block, in place of any earlier one.
    pub fn listen(&self, socket: OwnedFd) -> io::Result<()> {
        let _context = self.thread.enter();
        let listener = match getsockname(&socket)?.address_family() {
            AddressFamily::UNIX => Listener::Unix(UnixListener::from_std(socket.into())?),
            _ => Listener::Tcp(TcpListener::from_std(socket.into())?),
        };
        let task = tokio::spawn(accept(self.service.clone(), listener, self.places.clone()));
        self.accepting.lock().replace(task).inspect(JoinHandle::abort);
        Ok(())
    }

    /// Takes no more connections, and returns once all detections are answered.
    pub async fn drain(&self) {
        let Service { is_stopping, traffic, .. } = &*self.service;
        is_stopping.send_replace(true);
        while traffic.status().iter().any(|client| client.in_flight > 0) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        let _ = tokio::time::timeout(TIME_TO_CLOSE, is_stopping.closed()).await;
    }

    /// Each user's detectors, as one client.
    pub fn status(&self) -> Vec<ClientStatus> {
        self.service.traffic.status()
    }
}

impl Listener {
    async fn accept(&self) -> io::Result<(Box<dyn Stream>, Credentials)> {
        match self {
            Self::Unix(listener) => {
                let (stream, _) = listener.accept().await?;
                let credentials = Credentials::of_peer(stream.as_fd())?;
                Ok((Box::new(stream), credentials))
            }
            Self::Tcp(listener) => {
                let (stream, from) = listener.accept().await?;
                stream.set_nodelay(true)?;
                // A detector is silent while nothing moves, and so is one whose machine has gone.
                sockopt::set_socket_keepalive(&stream, true)?;
                Ok((Box::new(stream), credentials_over_tcp(from.ip())))
            }
        }
    }
}

async fn accept(service: Arc<Service>, listener: Listener, places: Arc<Semaphore>) {
    loop {
        let accepted = tokio::select! {
            biased;
            () = service.until_stopping() => return,
            accepted = listener.accept() => accepted,
        };
        let (stream, credentials) = match accepted {
            Ok(accepted) => accepted,
            Err(cause) => {
                service.log.warn(&format!("cannot accept a detector: {cause}"));
                // Out of descriptors, most likely, and the detector is still in the queue.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        // ZeroMQ has sent no request before our greeting, and connects again by itself.
        let Ok(place) = places.clone().try_acquire_owned() else {
            service.log.warn(&format!("{CONNECTIONS} detectors are connected, which is the limit"));
            continue;
        };
        match Client::new(service.access.clone(), service.traffic.clone(), credentials) {
            Ok(client) => {
                let held = (place, service.is_stopping.subscribe());
                let serving = detector::serve(service.clone(), client, stream);
                tokio::spawn(async move {
                    serving.await;
                    drop(held);
                });
            }
            Err(error) => service.log.warn(error.message()),
        }
    }
}

async fn sweep(service: Arc<Service>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        service.uploads.unload_unused(&service.models, service.settings().unload_after());
    }
}
