//! The reading side of one connection. Whichever thread watches it does the reading.

use std::os::fd::AsFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_memory::ring::Reader;
use pillion_protocol::{Error, Fill, Receiver, Result, Violation, error};
use pillion_runtime::execute::{Feed, PollGroup, Polled, Poller, RingFeed, RingPoller};
use tokio::task::JoinHandle;

use super::Server;
use super::dispatch::Dispatcher;
use super::peer::Peer;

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
    desk: Option<Arc<PollGroup>>,
    vigil: Standing,
    greeting_timer: Option<JoinHandle<()>>,
}

/// With the vigil of its desk.
#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Unknown,
    Introduced,
    /// Its ring is polled, so the client need not use the socket.
    Watched,
}

impl Session {
    pub fn new(server: Arc<Server>, peer: Arc<Peer>) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let open = Open {
                receiver: Receiver::default(),
                dispatcher: Dispatcher::new(server.clone(), peer.clone()),
                desk: None,
                vigil: Standing::Unknown,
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

    /// Handles all that has come, after `fill`.
    fn attend(
        &self,
        state: &mut Option<Open>,
        fill: impl FnOnce(&mut Receiver) -> Result<Fill, Violation>,
    ) {
        let Some(open) = state else { return };
        let read = || {
            let fill = fill(&mut open.receiver).map_err(violation)?;
            self.handle_frames(open).map(|()| fill)
        };
        match panic::catch_unwind(AssertUnwindSafe(read)) {
            Ok(Ok(Fill::Partial | Fill::Drained)) => {}
            Ok(outcome) => self.end(state, outcome.err()),
            Err(_) => {
                self.end(state, Some(error!(Unavailable, "a bug in pillion; please report it")))
            }
        }
    }

    fn handle_frames(&self, open: &mut Open) -> Result<()> {
        if open.vigil != Standing::Watched {
            open.receiver.ring().into_iter().for_each(Reader::park);
        }
        while let Some(frame) = open.receiver.next_frame().map_err(violation)? {
            open.dispatcher.handle(frame)?;
        }
        if let Some(timer) = open.greeting_timer.take_if(|_| open.dispatcher.is_greeted()) {
            timer.abort();
        }
        let ring = open.dispatcher.take_new_ring();
        let mut is_unheeded = ring.map(|ring| open.receiver.attach(ring)).is_some();
        if let Some(desk) = open.dispatcher.take_new_favourite() {
            self.watcher(open).remove(self.peer.as_fd());
            self.watch_from(&open.desk.insert(desk).poller)?;
            is_unheeded |=
                std::mem::replace(&mut open.vigil, Standing::Unknown) == Standing::Watched;
        }
        if is_unheeded { self.handle_frames(open) } else { Ok(()) }
    }

    fn introduce(&self, open: &mut Open) {
        let is_new = open.vigil == Standing::Unknown && open.receiver.ring().is_some();
        if is_new && open.desk.as_ref().is_some_and(|desk| desk.vigil.introduce(self.this.clone()))
        {
            open.vigil = Standing::Introduced;
        }
    }

    fn watcher<'a>(&'a self, open: &'a Open) -> &'a Poller {
        open.desk.as_ref().map_or(&self.server.devices.reader, |desk| &desk.poller)
    }

    fn watch_from(&self, list: &Poller) -> Result<()> {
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
        peer.cancel(None, &server.devices);
        let mut clients = server.clients.lock();
        clients.last_departure = Instant::now();
        if open.dispatcher.is_greeted() {
            clients.names.leave(&peer.status());
        }
        let _this = clients.sessions.remove(&peer.id);
        drop(clients);
    }
}

impl Open {
    fn belongs_to(&self, vigil: &RingPoller) -> bool {
        self.desk.as_ref().is_some_and(|desk| std::ptr::eq(&desk.vigil, vigil))
    }
}

impl Feed for Session {
    fn read(&self) {
        let state = &mut *self.open.lock();
        self.attend(state, |receiver| receiver.fill(self.peer.as_fd()));
        state.iter_mut().for_each(|open| self.introduce(open));
    }
}

impl RingFeed for Session {
    fn poll(&self, vigil: &RingPoller) -> Polled {
        let state = &mut *self.open.lock();
        let Some(open) = state.as_mut().filter(|open| open.belongs_to(vigil)) else {
            return Polled::Gone;
        };
        if std::mem::replace(&mut open.vigil, Standing::Watched) != Standing::Watched {
            open.receiver.ring().into_iter().for_each(Reader::watch);
        }
        if !open.receiver.ring_has_news() {
            return Polled::Nothing;
        }
        self.attend(state, |receiver| receiver.fill_for_ring(self.peer.as_fd()));
        Polled::News
    }

    fn release(&self, vigil: &RingPoller, is_expected_back: bool) {
        let state = &mut *self.open.lock();
        let Some(open) = state.as_mut().filter(|open| open.belongs_to(vigil)) else { return };
        open.vigil = Standing::Unknown;
        self.attend(state, |_| Ok(Fill::Drained));
        state.iter_mut().filter(|_| is_expected_back).for_each(|open| self.introduce(open));
    }
}

fn violation(cause: Violation) -> Error {
    error!(InvalidRequest, "{cause}")
}

async fn end_if_silent(session: Weak<Session>) {
    tokio::time::sleep(TIME_TO_GREET).await;
    if let Some(session) = session.upgrade() {
        let late = error!(InvalidRequest, "no Hello came within {} s", TIME_TO_GREET.as_secs());
        session.end(&mut session.open.lock(), Some(late));
    }
}
