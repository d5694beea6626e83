//! The Unix socket: accepts clients, checks what they send, and turns it into requests.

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
use crate::models::{ModelStatus, Models};

pub struct Server {
    models: Models,
    peers: Mutex<BTreeMap<u64, Arc<Peer>>>,
    started: Instant,
}

/// `pillion status --json`. Fields are only ever added.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    pub uptime_s: u64,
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
    pub fn new(models: Models) -> Arc<Self> {
        Arc::new(Self { models, peers: Mutex::default(), started: Instant::now() })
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
            let mut peers = self.peers.lock();
            if peers.len() >= limits::CONNECTIONS {
                peer.hang_up(&error!(
                    Overloaded,
                    "{} clients are connected, which is the limit",
                    peers.len()
                ));
            } else {
                peers.insert(id, peer.clone());
                tokio::spawn(session::serve(self.clone(), peer));
            }
        }
    }

    /// Refuses new work, and returns once every accepted request's answer is in its socket.
    pub async fn drain(&self) {
        self.models.close();
        while self.peers.lock().values().any(|peer| !peer.is_settled()) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    fn status(&self) -> Status {
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_s: self.started.elapsed().as_secs(),
            models: self.models.status(),
            clients: self.peers.lock().values().map(|peer| peer.status()).collect(),
        }
    }
}
