//! What wakes the thread that reads, and an event loop.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use pillion_memory::sync::Mutex;
use pillion_protocol::Result;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use smallvec::SmallVec;

use super::Connection;
use super::poller::{Poller, timespec};
use crate::errors::cannot_poll;

pub(crate) struct Bells {
    /// For news that comes through no socket.
    reader: OwnedFd,
    pub poller: OnceLock<Arc<Poller>>,
    /// What the poller watches, or will once there is one.
    watched: Mutex<Vec<Arc<Connection>>>,
}

impl Bells {
    pub fn new() -> Result<Self> {
        let reader = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let reader = reader.map_err(|cause| cannot_poll(cause.into()))?;
        Ok(Self { reader, poller: OnceLock::new(), watched: Mutex::default() })
    }

    pub fn ring(&self) {
        self.ring_reader();
        self.poller.get().into_iter().for_each(|poller| poller.ring());
    }

    pub fn ring_reader(&self) {
        let _ = rustix::io::write(&self.reader, &1_u64.to_ne_bytes());
    }

    /// Returns after a ring, an event on a socket, a signal, or the deadline.
    pub fn sleep<'a>(
        &'a self,
        sockets: impl Iterator<Item = (&'a Connection, PollFlags)>,
        deadline: Option<Instant>,
    ) {
        let mut sources = SmallVec::<[_; 2]>::new();
        sources.push(PollFd::new(&self.reader, PollFlags::IN));
        sources.extend(sockets.map(|(connection, events)| PollFd::new(&connection.socket, events)));
        let left = deadline.map(|deadline| timespec(deadline.duration_since(Instant::now())));
        let _ = rustix::event::poll(&mut sources, left.as_ref());
        if !sources[0].revents().is_empty() {
            let _ = rustix::io::read(&self.reader, &mut [0; 8]);
        }
    }

    pub fn make_poller(&self) -> Result<&Arc<Poller>> {
        if let Some(poller) = self.poller.get() {
            return Ok(poller);
        }
        let (poller, watched) = (Poller::new().map_err(cannot_poll)?, self.watched.lock());
        for connection in watched.iter() {
            poller.watch(connection.socket.as_fd()).map_err(cannot_poll)?;
        }
        let poller = self.poller.get_or_init(|| Arc::new(poller));
        // The `progress` that this causes tells the poller of earlier deadlines and backlogs.
        poller.ring();
        Ok(poller)
    }

    pub fn watch(&self, connection: &Arc<Connection>) -> Result<()> {
        let mut watched = self.watched.lock();
        if let Some(poller) = self.poller.get() {
            poller.watch(connection.socket.as_fd()).map_err(cannot_poll)?;
        }
        watched.push(connection.clone());
        Ok(())
    }

    pub fn unwatch(&self, connection: &Connection) {
        let mut watched = self.watched.lock();
        watched.retain(|known| known.number != connection.number);
        // Closing it would not do that while a child of `fork` has a copy.
        self.poller.get().into_iter().for_each(|poller| poller.unwatch(connection.socket.as_fd()));
    }
}
