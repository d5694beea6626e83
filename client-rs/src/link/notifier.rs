//! What wakes the thread that reads, and an event loop.

use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use pillion_memory::sync::Mutex;
use pillion_protocol::Result;
use rustix::event::{PollFd, PollFlags};
use smallvec::SmallVec;

use super::Connection;
use super::poller::{Poller, timespec};
use crate::errors::cannot_poll;
use crate::event_fd::EventFd;

pub(crate) struct Notifier {
    /// For news that comes through no socket.
    reader: EventFd,
    pub poller: OnceLock<Arc<Poller>>,
    /// What the poller watches, or will once there is one.
    watched: Mutex<Vec<Arc<Connection>>>,
}

impl Notifier {
    pub fn new() -> Result<Self> {
        let reader = EventFd::new().map_err(cannot_poll)?;
        Ok(Self { reader, poller: OnceLock::new(), watched: Mutex::default() })
    }

    pub fn wake(&self) {
        self.wake_reader();
        self.poller.get().into_iter().for_each(|poller| poller.wake());
    }

    pub fn wake_reader(&self) {
        self.reader.signal();
    }

    /// Returns after a wake-up, an event on a socket, a signal, or the deadline.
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
            self.reader.reset();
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
        poller.wake();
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
