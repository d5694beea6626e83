//! Accepts clients, and ends their connections when the daemon does.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll};
use std::time::Duration;

use pillion_protocol::{Error, error, limits};
use tokio::net::UnixListener;
use tokio::sync::watch;

use super::dispatch::Services;
use super::peer::Peer;
use super::session::Session;

pub struct Server {
    pub services: Arc<Services>,
    is_dying: AtomicBool,
    listener: watch::Sender<Option<Arc<UnixListener>>>,
}

impl Server {
    pub fn new(services: Services) -> Arc<Self> {
        Arc::new(Self {
            services: Arc::new(services),
            is_dying: AtomicBool::new(false),
            listener: watch::Sender::new(None),
        })
    }

    /// In place of any earlier socket.
    pub fn listen(&self, listener: UnixListener) {
        self.listener.send_replace(Some(Arc::new(listener)));
    }

    pub fn stop_listening(&self) {
        self.listener.send_replace(None);
    }

    /// Runs until it is dropped. Clients that it has accepted are still served after that.
    pub async fn accept(&self) {
        let mut current = self.listener.subscribe();
        for id in 1.. {
            let listener = current.borrow_and_update().clone();
            // Those who come back after it has hung up on all are for the next process.
            let accept = |context: &mut Context<'_>| match &listener {
                Some(listener) if !self.is_dying.load(SeqCst) => listener.poll_accept(context),
                _ => Poll::Pending,
            };
            let accepted = tokio::select! {
                accepted = poll_fn(accept) => accepted,
                _ = current.changed() => continue,
            };
            match accepted.and_then(|(stream, _)| Peer::new(id, stream, &self.services.access)) {
                Ok(peer) => self.admit(peer),
                Err(cause) => {
                    tracing::warn!("cannot accept a client: {cause}");
                    // Out of descriptors, most likely, and the client is still in the queue.
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    fn admit(&self, peer: Arc<Peer>) {
        let limit = limits::CONNECTIONS;
        if self.services.clients.count() >= limit {
            return peer
                .hang_up(&error!(Overloaded, "{limit} clients are connected, which is the limit"));
        }
        if let Err(error) = peer.count_connection() {
            return peer.hang_up(&error);
        }
        let session = Session::new(&self.services, peer.clone());
        self.services.clients.add(peer, session.clone());
        session.start();
    }

    /// Applies changed rules or quarantines to those who are connected.
    pub fn review_rights(&self) {
        self.services
            .clients
            .peers()
            .iter()
            .for_each(|peer| peer.review_rights(&self.services.access));
    }

    pub fn hang_up_on_all(&self, reason: &Error) {
        self.is_dying.store(true, SeqCst);
        self.services.clients.peers().iter().for_each(|peer| peer.hang_up(reason));
    }

    /// Returns once no client has been connected for `time`.
    pub async fn until_idle_for(&self, time: Duration) {
        while let Some(left) =
            time.checked_sub(self.services.clients.idle_time()).filter(|it| !it.is_zero())
        {
            tokio::time::sleep(left).await;
        }
    }

    /// Refuses new work, ends streams, and returns once every accepted request's answer is in its socket.
    pub async fn drain(&self) {
        self.services.models.close();
        let stopping = error!(Unavailable, "the daemon is stopping");
        self.services.clients.peers().iter().for_each(|peer| peer.end_streams(&stopping));
        while self.services.clients.peers().iter().any(|peer| !peer.is_settled()) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }
}
