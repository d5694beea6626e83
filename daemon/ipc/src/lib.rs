//! The Unix socket and its rings: accepts clients, checks what they send, and makes requests of it.
//!
//! It finds an `Endpoint` by name and submits to it. It knows no engine and no other protocol.

mod calls;
mod dispatch;
mod importer;
mod infer;
mod offer;
mod peer;
mod regions;
mod session;
mod status;

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_access::Access;
use pillion_models::Models;
use pillion_protocol::{Error, error, limits};
use pillion_runtime::execute::Devices;
use pillion_runtime::observe::{ClientStatus, Names};
use tokio::net::UnixListener;

use self::peer::Peer;
use self::session::Session;
pub use self::status::History;

pub struct Server {
    pub models: Models,
    pub access: Arc<Access>,
    pub devices: Arc<Devices>,
    clients: Mutex<Clients>,
    history: History,
    started: Instant,
    is_dying: AtomicBool,
    /// Whether rings that clients offer are taken up.
    pub takes_rings: AtomicBool,
    /// Gives the gateway's callers as one client, if there is a gateway.
    pub gateway_status: OnceLock<Box<dyn Fn() -> Option<ClientStatus> + Send + Sync>>,
}

struct Clients {
    sessions: BTreeMap<u64, Arc<Session>>,
    names: Names,
    last_departure: Instant,
}

impl Server {
    pub fn new(
        models: Models,
        access: Arc<Access>,
        devices: Arc<Devices>,
        history: History,
    ) -> Arc<Self> {
        let started = Instant::now();
        let clients =
            Clients { sessions: BTreeMap::new(), names: Names::default(), last_departure: started };
        Arc::new(Self {
            models,
            access,
            devices,
            clients: Mutex::new(clients),
            history,
            started,
            is_dying: AtomicBool::new(false),
            takes_rings: AtomicBool::new(true),
            gateway_status: OnceLock::new(),
        })
    }

    /// Runs until it is dropped. Clients that it has accepted are still served after that.
    pub async fn accept(self: &Arc<Self>, listener: &UnixListener) {
        // Those who come back after the last words are for the next process.
        let accept = |context: &mut Context<'_>| {
            if self.is_dying.load(SeqCst) { Poll::Pending } else { listener.poll_accept(context) }
        };
        for id in 1.. {
            match poll_fn(accept).await.and_then(|(stream, _)| Peer::new(id, stream, &self.access))
            {
                Ok(peer) => self.admit(peer),
                Err(cause) => {
                    tracing::warn!("cannot accept a client: {cause}");
                    // Out of descriptors, most likely, and the client is still in the queue.
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    fn admit(self: &Arc<Self>, peer: Arc<Peer>) {
        let limit = limits::CONNECTIONS;
        if self.clients.lock().sessions.len() >= limit {
            return peer
                .hang_up(&error!(Overloaded, "{limit} clients are connected, which is the limit"));
        }
        if let Err(error) = peer.count_connection() {
            return peer.hang_up(&error);
        }
        let session = Session::new(self.clone(), peer);
        self.clients.lock().sessions.insert(session.peer.id, session.clone());
        session.start();
    }

    /// Applies changed rules or quarantines to those who are connected.
    pub fn review_rights(&self) {
        self.peers().iter().for_each(|peer| peer.review_rights(&self.access));
    }

    pub fn hang_up_on_all(&self, reason: &Error) {
        self.is_dying.store(true, SeqCst);
        self.peers().iter().for_each(|peer| peer.hang_up(reason));
    }

    /// Returns once no client has been connected for `time`.
    pub async fn until_idle_for(&self, time: Duration) {
        loop {
            let idle = Some(self.clients.lock()).filter(|clients| clients.sessions.is_empty());
            let idle = idle.map_or(Duration::ZERO, |clients| clients.last_departure.elapsed());
            if idle >= time {
                return;
            }
            tokio::time::sleep(time - idle).await;
        }
    }

    /// Refuses new work, ends streams, and returns once every accepted request's answer is in its socket.
    pub async fn drain(&self) {
        self.models.close();
        let stopping = error!(Unavailable, "the daemon is stopping");
        self.peers().iter().for_each(|peer| peer.end_streams(&stopping));
        while self.peers().iter().any(|peer| !peer.is_settled()) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    fn peers(&self) -> Vec<Arc<Peer>> {
        self.clients.lock().sessions.values().map(|session| session.peer.clone()).collect()
    }
}
