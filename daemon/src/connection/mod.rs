//! The Unix socket: accepts clients, checks what they send, and turns it into requests.

mod dispatch;
mod importer;
mod infer;
mod listener;
mod peer;
mod regions;
mod session;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_protocol::{error, limits};
use serde::{Deserialize, Serialize};

pub use self::listener::Listener;
use self::peer::Peer;
use self::session::Session;
use crate::execute::Watchlist;
use crate::gpus::{self, DeviceStatus};
use crate::models::{ModelStatus, Models};

pub struct Server {
    models: Models,
    sessions: Mutex<BTreeMap<u64, Arc<Session>>>,
    /// Watches each connection until an engine's list takes it.
    reader: Arc<Watchlist>,
    started: Instant,
    last_departure: Mutex<Instant>,
}

/// `pillion status --json`. Fields are only ever added.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    pub uptime_s: u64,
    pub devices: Vec<DeviceStatus>,
    /// Of clients' memory, for GPUs to copy from and to.
    pub pinned_bytes: usize,
    pub models: Vec<ModelStatus>,
    pub clients: Vec<ClientStatus>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ClientStatus {
    pub id: u64,
    pub name: String,
    /// 0 for a process in another PID namespace.
    pub pid: i32,
    pub uid: u32,
    pub in_flight: usize,
    pub regions: usize,
    pub mapped_bytes: usize,
}

impl Server {
    pub fn new(models: Models, reader: Arc<Watchlist>) -> Arc<Self> {
        let started = Instant::now();
        let last_departure = Mutex::new(started);
        Arc::new(Self { models, sessions: Mutex::default(), reader, started, last_departure })
    }

    /// Runs until it is dropped. Clients that it has accepted are still served after that.
    pub async fn accept(self: &Arc<Self>, listener: &Listener) {
        for id in 1.. {
            let peer = match listener.accept().await.and_then(|stream| Peer::new(id, stream)) {
                Ok(peer) => peer,
                Err(cause) => {
                    tracing::warn!("cannot accept a client: {cause}");
                    // Out of descriptors, most likely, and the client is still in the queue.
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            self.admit(peer);
        }
    }

    fn admit(self: &Arc<Self>, peer: Arc<Peer>) {
        let limit = limits::CONNECTIONS;
        if self.sessions.lock().len() >= limit {
            return peer
                .hang_up(&error!(Overloaded, "{limit} clients are connected, which is the limit"));
        }
        let session = Session::new(self.clone(), peer);
        self.sessions.lock().insert(session.peer.id, session.clone());
        session.start();
    }

    /// Returns once no client has been connected for `time`.
    pub async fn until_idle_for(&self, time: Duration) {
        loop {
            let is_idle = self.sessions.lock().is_empty();
            let idle = if is_idle { self.last_departure.lock().elapsed() } else { Duration::ZERO };
            if idle >= time {
                return;
            }
            tokio::time::sleep(time - idle).await;
        }
    }

    /// Refuses new work, and returns once every accepted request's answer is in its socket.
    pub async fn drain(&self) {
        self.models.close();
        while self.sessions.lock().values().any(|session| !session.peer.is_settled()) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    fn status(&self) -> Status {
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_s: self.started.elapsed().as_secs(),
            devices: gpus::status(),
            pinned_bytes: pillion_memory::device::pinned_bytes(),
            models: self.models.status(),
            clients: self.sessions.lock().values().map(|session| session.peer.status()).collect(),
        }
    }
}
