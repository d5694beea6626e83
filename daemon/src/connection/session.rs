//! The reading side of one connection. Whichever thread watches it does the reading.

use std::os::fd::AsFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_protocol::{Error, Fill, Receiver, Result, error};
use tokio::task::JoinHandle;

use super::Server;
use super::dispatch::Dispatcher;
use super::peer::Peer;
use crate::execute::{Desk, Feed, Watchlist};

const TIME_TO_GREET: Duration = Duration::from_secs(10);

pub struct Session {
    pub peer: Arc<Peer>,
    server: Arc<Server>,
    this: Weak<Self>,
    /// `None` once the connection has ended.
    open: Mutex<Option<Open>>,
}

struct Open {
    receiver: Receiver,
    dispatcher: Dispatcher,
    /// Where this connection is watched, if not on the reader thread's own list.
    desk: Option<Arc<Desk>>,
    greeting_timer: Option<JoinHandle<()>>,
}

impl Session {
    pub fn new(server: Arc<Server>, peer: Arc<Peer>) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let open = Open {
                receiver: Receiver::default(),
                dispatcher: Dispatcher::new(server.clone(), peer.clone()),
                desk: None,
                greeting_timer: Some(tokio::spawn(end_if_silent(this.clone()))),
            };
            Self { peer, server, this: this.clone(), open: Mutex::new(Some(open)) }
        })
    }

    pub fn start(&self) {
        let mut open = self.open.lock();
        if let Err(error) = self.watch_from(&self.server.devices.reader) {
            self.end(&mut open, Some(error));
        }
    }

    /// Gives whether the connection is still open.
    fn read_once(&self, open: &mut Open) -> Result<bool> {
        let violation = |cause| error!(InvalidRequest, "{cause}");
        let fill = open.receiver.fill(self.peer.as_fd()).map_err(violation)?;
        while let Some(frame) = open.receiver.next_frame().map_err(violation)? {
            open.dispatcher.handle(frame)?;
        }
        if let Some(timer) = open.greeting_timer.take_if(|_| open.dispatcher.is_greeted()) {
            timer.abort();
        }
        if let Some(desk) = open.dispatcher.take_new_favourite() {
            self.watcher(open).remove(self.peer.as_fd());
            self.watch_from(&open.desk.insert(desk).watchlist)?;
        }
        Ok(fill != Fill::Closed)
    }

    fn watcher<'a>(&'a self, open: &'a Open) -> &'a Watchlist {
        open.desk.as_ref().map_or(&self.server.devices.reader, |desk| &desk.watchlist)
    }

    fn watch_from(&self, list: &Watchlist) -> Result<()> {
        list.add(self.peer.as_fd(), self.this.clone())
            .map_err(|cause| error!(Overloaded, "cannot watch the connection: {cause}"))
    }

    /// The client's queued work and its memory go with it.
    fn end(&self, open: &mut Option<Open>, fault: Option<Error>) {
        let Self { peer, server, .. } = self;
        let Some(open) = open.take() else { return };
        if let Some(error) = fault {
            tracing::warn!(client = peer.id, "closing: {}", error.message());
            peer.hang_up(&error);
        }
        peer.close();
        open.greeting_timer.iter().for_each(JoinHandle::abort);
        self.watcher(&open).remove(peer.as_fd());
        server.devices.cancel(peer.id, None);
        let mut clients = server.clients.lock();
        clients.last_departure = Instant::now();
        if open.dispatcher.is_greeted() {
            clients.names.leave(&peer.status());
        }
        let _this = clients.sessions.remove(&peer.id);
        drop(clients);
    }
}

impl Feed for Session {
    fn read(&self) {
        let mut state = self.open.lock();
        let Some(open) = &mut *state else { return };
        match panic::catch_unwind(AssertUnwindSafe(|| self.read_once(open))) {
            Ok(Ok(true)) => {}
            Ok(outcome) => self.end(&mut state, outcome.err()),
            Err(_) => self
                .end(&mut state, Some(error!(Unavailable, "a bug in pillion; please report it"))),
        }
    }
}

async fn end_if_silent(session: Weak<Session>) {
    tokio::time::sleep(TIME_TO_GREET).await;
    if let Some(session) = session.upgrade() {
        let late = error!(InvalidRequest, "no Hello came within {} s", TIME_TO_GREET.as_secs());
        session.end(&mut session.open.lock(), Some(late));
    }
}
