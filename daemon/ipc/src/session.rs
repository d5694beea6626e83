//! The reading side of one connection. Whichever thread watches it does the reading.

use std::os::fd::AsFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use pillion_memory::ring::Reader;
use pillion_protocol::{Error, Fill, Receiver, Result, Violation, error};
use pillion_runtime::execute::{EventSource, PollGroup, Polled, Poller, RingPoller, RingSource};
use tokio::task::JoinHandle;

use super::dispatch::{Dispatcher, Services};
use super::peer::Peer;

const TIME_TO_GREET: Duration = Duration::from_secs(10);

pub struct Session {
    peer: Arc<Peer>,
    services: Arc<Services>,
    this: Weak<Self>,
    /// `None` once the connection has ended.
    open: Mutex<Option<Open>>,
}

struct Open {
    receiver: Receiver,
    dispatcher: Dispatcher,
    /// Where this connection is watched, if not on the reader thread's own poller.
    poll_group: Option<Arc<PollGroup>>,
    ring: RingState,
    greeting_timer: Option<JoinHandle<()>>,
}

/// What the ring poller of its poll group does with its ring.
#[derive(Clone, Copy, PartialEq)]
enum RingState {
    Parked,
    Registered,
    /// Its ring is polled, so the client need not use the socket.
    Polled,
}

impl Session {
    pub fn new(services: &Arc<Services>, peer: Arc<Peer>) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let open = Open {
                receiver: Receiver::default(),
                dispatcher: Dispatcher::new(services.clone(), peer.clone()),
                poll_group: None,
                ring: RingState::Parked,
                greeting_timer: Some(tokio::spawn(end_if_silent(this.clone()))),
            };
            Self {
                peer,
                services: services.clone(),
                this: this.clone(),
                open: Mutex::new(Some(open)),
            }
        })
    }

    pub fn start(&self) {
        let mut open = self.open.lock();
        if let Err(error) = self.watch_from(&self.services.devices.reader) {
            self.end(&mut open, Some(error));
        }
    }

    /// Handles all that has come, after `fill`.
    fn handle(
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
        if open.ring != RingState::Polled {
            open.receiver.ring().into_iter().for_each(Reader::park);
        }
        while let Some(frame) = open.receiver.next_frame().map_err(violation)? {
            open.dispatcher.handle(frame)?;
        }
        if let Some(timer) = open.greeting_timer.take_if(|_| open.dispatcher.is_greeted()) {
            timer.abort();
        }
        let ring = open.dispatcher.take_new_ring();
        let mut has_unread = ring.map(|ring| open.receiver.attach(ring)).is_some();
        if let Some(poll_group) = open.dispatcher.calls.take_new_poll_group() {
            self.watcher(open).remove(self.peer.as_fd());
            self.watch_from(&open.poll_group.insert(poll_group).poller)?;
            has_unread |= std::mem::replace(&mut open.ring, RingState::Parked) == RingState::Polled;
        }
        if has_unread { self.handle_frames(open) } else { Ok(()) }
    }

    fn register(&self, open: &mut Open) {
        let is_new = open.ring == RingState::Parked && open.receiver.ring().is_some();
        if is_new
            && open
                .poll_group
                .as_ref()
                .is_some_and(|poll_group| poll_group.rings.register(self.this.clone()))
        {
            open.ring = RingState::Registered;
        }
    }

    fn watcher<'a>(&'a self, open: &'a Open) -> &'a Poller {
        open.poll_group
            .as_ref()
            .map_or(&self.services.devices.reader, |poll_group| &poll_group.poller)
    }

    fn watch_from(&self, poller: &Poller) -> Result<()> {
        poller
            .add(self.peer.as_fd(), self.this.clone())
            .map_err(|cause| error!(Overloaded, "cannot watch the connection: {cause}"))
    }

    /// The client's queued work and its memory go with it.
    fn end(&self, open: &mut Option<Open>, fault: Option<Error>) {
        let Self { peer, services, .. } = self;
        let Some(open) = open.take() else { return };
        if let Some(error) = fault {
            tracing::warn!(client = peer.id, "closing: {}", error.message());
            peer.hang_up(&error);
        }
        peer.close();
        open.greeting_timer.iter().for_each(JoinHandle::abort);
        self.watcher(&open).remove(peer.as_fd());
        peer.cancel(None, &services.devices);
        services.models.release(peer.id, None);
        services.clients.remove(peer, open.dispatcher.is_greeted());
    }
}

impl Open {
    fn belongs_to(&self, rings: &RingPoller) -> bool {
        self.poll_group.as_ref().is_some_and(|poll_group| std::ptr::eq(&poll_group.rings, rings))
    }
}

impl EventSource for Session {
    fn read(&self) {
        let state = &mut *self.open.lock();
        self.handle(state, |receiver| receiver.fill(self.peer.as_fd()));
        state.iter_mut().for_each(|open| self.register(open));
    }
}

impl RingSource for Session {
    fn poll(&self, rings: &RingPoller) -> Polled {
        let state = &mut *self.open.lock();
        let Some(open) = state.as_mut().filter(|open| open.belongs_to(rings)) else {
            return Polled::Gone;
        };
        if std::mem::replace(&mut open.ring, RingState::Polled) != RingState::Polled {
            open.receiver.ring().into_iter().for_each(Reader::watch);
        }
        if !open.receiver.ring_has_news() {
            return Polled::Nothing;
        }
        self.handle(state, |receiver| receiver.fill_for_ring(self.peer.as_fd()));
        Polled::News
    }

    fn release(&self, rings: &RingPoller, is_expected_back: bool) {
        let state = &mut *self.open.lock();
        let Some(open) = state.as_mut().filter(|open| open.belongs_to(rings)) else { return };
        open.ring = RingState::Parked;
        self.handle(state, |_| Ok(Fill::Drained));
        state.iter_mut().filter(|_| is_expected_back).for_each(|open| self.register(open));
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
