//! The writing side of one connection. Any thread may use it, and none ever blocks on the client.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};
use pillion_access::{Access, Credentials, Rights};
use pillion_memory::{Arena, Block, Span, ring};
use pillion_protocol::{
    Body, Builder, Envelope, Error, FIRST_GRANTED_REGION, FixedFrame, ModelInfo, Result, Sender,
    body, error, fail, limits, wire,
};
use pillion_runtime::completions::{Completion, Completions};
use pillion_runtime::execute::Devices;
use pillion_runtime::observe::{ClientStatus, Receipt, SequenceMeter, Tally};
use pillion_runtime::quota::{Account, Claim, Resource};
use pillion_runtime::request::{Answer, Control, Home, RequestKey, ResponseSink, Room, Ticket};
use pillion_tensor::{check_memory, memory_error};
use rustix::net::Shutdown;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;
use tokio::runtime::Handle;

use super::reply;

/// Unread replies count against the quota in steps of this, and any less is free.
const BACKLOG_STEP: usize = 1 << 20;

pub struct Peer {
    pub id: u64,
    pub uid: u32,
    pub pid: u32,
    socket: OwnedFd,
    this: Weak<Self>,
    pub runtime: Handle,
    /// What no request needs.
    pub description: Mutex<(ClientStatus, Credentials)>,
    /// So that many requests for the status do not go before another client's one.
    pub status_turn: tokio::sync::Mutex<()>,
    pub sequences: Arc<SequenceMeter>,
    rights: RwLock<Arc<Rights>>,
    state: Mutex<State>,
}

struct State {
    sender: Sender,
    is_flushing: bool,
    backlog_claims: Vec<Claim>,
    is_closed: bool,
    /// Its user's alone, until it has greeted.
    account: Arc<Account>,
    connection: Option<Claim>,
    tally: Tally,
    /// Where outputs go that the client named no place for.
    arena: Arena,
    next_region: u64,
    /// Blocks that the client has and has not returned, by region and offset.
    lent: BTreeMap<(u64, u64), Block>,
    /// The requests in flight that no queue can reach, by id.
    controls: BTreeMap<u64, Controlled>,
    in_flight: usize,
    private_bytes: usize,
}

struct Controlled {
    task: Weak<dyn Control>,
    /// Parts that have been sent and not credited. `None` unless the client takes a stream.
    unread: Option<usize>,
}

impl Peer {
    pub fn new(id: u64, stream: UnixStream, access: &Access) -> io::Result<Arc<Self>> {
        let socket: OwnedFd = stream.into_std()?.into();
        let credentials = Credentials::of_peer(socket.as_fd())?;
        let (Credentials { uid, pid, .. }, rights) =
            (credentials.clone(), access.rights(&credentials, ""));
        let state = State {
            sender: Sender::default(),
            is_flushing: false,
            backlog_claims: Vec::new(),
            is_closed: false,
            account: access.user_account(&credentials, &rights),
            connection: None,
            tally: Tally::default(),
            arena: Arena::new(limits::GRANTED_BYTES),
            next_region: FIRST_GRANTED_REGION,
            lent: BTreeMap::new(),
            controls: BTreeMap::new(),
            in_flight: 0,
            private_bytes: 0,
        };
        Ok(Arc::new_cyclic(|this| Self {
            id,
            uid,
            pid,
            socket,
            this: this.clone(),
            runtime: Handle::current(),
            description: Mutex::new((
                ClientStatus { id, pid, uid, ..ClientStatus::default() },
                credentials,
            )),
            status_turn: tokio::sync::Mutex::default(),
            sequences: Arc::default(),
            rights: RwLock::new(Arc::new(rights)),
            state: Mutex::new(state),
        }))
    }

    pub fn count_connection(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        state.connection = None;
        state.connection = Some(state.account.claim(Resource::Connections, 1)?);
        Ok(())
    }

    /// Takes what its `Hello` says of it.
    pub fn introduce(
        &self,
        name: &str,
        container: u64,
        process: u32,
        access: &Access,
    ) -> Result<()> {
        let mut description = self.description.lock();
        description.0.name = name.to_owned();
        description.1.complete(container, process, self.id);
        drop(description);
        self.review_rights(access);
        self.state.lock().account = access.account(&self.credentials(), &self.rights());
        self.count_connection()
    }

    pub fn review_rights(&self, access: &Access) {
        let (status, credentials) = &mut *self.description.lock();
        let mut rights = access.rights(credentials, &status.name);
        rights.owner.path[3] = self.id;
        status.weight = rights.owner.weight as u32;
        // This sets the limits of the account that it has.
        access.account(credentials, &rights);
        *self.rights.write() = Arc::new(rights);
    }

    pub fn rights(&self) -> Arc<Rights> {
        self.rights.read().clone()
    }

    pub fn credentials(&self) -> Credentials {
        self.description.lock().1.clone()
    }

    pub fn account(&self) -> Arc<Account> {
        self.state.lock().account.clone()
    }

    /// No more than it has been sent counts, so a stream never gets ahead of its window.
    pub fn credit(&self, id: u64, parts: usize) -> Option<()> {
        let mut state = self.state.lock();
        let Controlled { task, unread: Some(unread) } = state.controls.get_mut(&id)? else {
            return None;
        };
        let (task, parts) = (task.clone(), parts.min(*unread));
        *unread -= parts;
        drop(state);
        task.upgrade().map(|task| Completions::scope(|done| task.credit(parts, done)))
    }

    /// Fails a request, or all of them. One that an engine has goes on while its batch is of use to others.
    pub fn cancel(&self, id: Option<u64>, devices: &Devices) {
        let matches = |other| id.is_none_or(|id| id == other);
        Completions::scope(|done| {
            let reason = error!(Cancelled, "the request was cancelled");
            self.cancel_controlled(|id, _| matches(id), &reason, done);
            devices.cancel(self.id, RequestKey::new(self, id), done);
        });
    }

    pub fn end_streams(&self, reason: &Error) {
        Completions::scope(|done| {
            self.cancel_controlled(|_, it| it.unread.is_some(), reason, done)
        });
    }

    fn cancel_controlled(
        &self,
        matches: impl Fn(u64, &Controlled) -> bool,
        reason: &Error,
        done: &mut Completions,
    ) {
        let state = self.state.lock();
        let matching = state.controls.iter().filter(|&(&id, it)| matches(id, it));
        let tasks: Vec<_> = matching.map(|(_, it)| it.task.clone()).collect();
        drop(state);
        tasks.iter().filter_map(Weak::upgrade).for_each(|task| task.cancel(reason, done));
    }

    pub fn status(&self) -> ClientStatus {
        let description = self.description.lock().0.clone();
        let state = self.state.lock();
        let sequences = self.sequences.counts();
        ClientStatus { in_flight: state.in_flight, tally: state.tally, sequences, ..description }
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    /// Whether the client is owed nothing.
    pub fn is_settled(&self) -> bool {
        let state = self.state.lock();
        state.is_closed || (state.in_flight == 0 && state.sender.backlog_bytes() == 0)
    }

    /// How many bytes a further request may copy.
    pub fn room_for_copies(&self) -> usize {
        limits::PRIVATE_BYTES.saturating_sub(self.state.lock().private_bytes)
    }

    pub fn attach(&self, ring: ring::Writer) {
        self.state.lock().sender.attach(ring);
    }

    /// For a request that never came to a queue.
    pub fn count_refusal(&self) {
        let tally = &mut self.state.lock().tally;
        (tally.answered, tally.failed) = (tally.answered + 1, tally.failed + 1);
    }

    pub fn granted_region(&self, region: u64) -> Option<Span> {
        self.state.lock().arena.region(region).cloned()
    }

    /// An extent that was never lent, or has been returned already, changes nothing.
    pub fn take_back<'a>(&self, extents: impl Iterator<Item = &'a wire::Extent>) {
        let mut state = self.state.lock();
        extents.for_each(|extent| drop(state.lent.remove(&(extent.region(), extent.offset()))));
    }

    /// The last reply to request `id`. One to request 0 is dropped.
    pub fn reply(&self, id: u64, outcome: Result<impl FnOnce(&mut Builder) -> Body>) {
        if id != 0 {
            self.conclude(&mut self.state.lock(), id, outcome);
        }
    }

    /// [`Peer::reply`], with a descriptor.
    pub fn reply_with(
        &self,
        id: u64,
        descriptor: Option<BorrowedFd<'_>>,
        body: impl FnOnce(&mut Builder) -> Body,
    ) {
        let sent =
            self.send(&mut self.state.lock(), Envelope { descriptor, ..Envelope::new(id) }, body);
        sent.unwrap_or_else(|error| self.reply_done(id, Err(error)));
    }

    pub fn reply_done(&self, id: u64, outcome: Result<()>) {
        self.reply(id, outcome.map(|()| |builder: &mut Builder| body!(builder, Done, DoneArgs {})));
    }

    pub fn report_progress(&self, id: u64, text: &str) {
        let envelope = Envelope { more: true, ..Envelope::new(id) };
        let _ = self.send(&mut self.state.lock(), envelope, |builder| {
            body!(builder, Progress, ProgressArgs { text: Some(builder.create_string(text)) })
        });
    }

    pub fn report_swap(&self, handle: u64, model: &ModelInfo) {
        let seen: Vec<_> = model.seen().collect();
        let _ = self.send(&mut self.state.lock(), Envelope::default(), |builder| {
            body!(
                builder,
                Swapped,
                SwappedArgs { handle, seen: Some(builder.create_vector(&seen)) }
            )
        });
    }

    /// Says why, if the socket has room, and closes.
    pub fn hang_up(&self, reason: &Error) {
        let state = &mut self.state.lock();
        let _ =
            self.send(state, Envelope::default(), |builder| wire::Failure::encode(builder, reason));
        self.shut(state);
    }

    pub fn close(&self) {
        self.shut(&mut self.state.lock());
    }

    fn send_answer(
        &self,
        state: &mut State,
        ticket: Ticket,
        mut outcome: Result<Answer<'_>>,
        receipt: &Receipt,
    ) {
        if outcome.as_ref().is_ok_and(|answer| !reply::lists_outputs(ticket, answer)) {
            let reply = FixedFrame::bare_reply(ticket.id, &receipt.stats);
            let sent = state.sender.send_fixed(self.socket.as_fd(), &reply);
            let _ = self.after_sending(state, sent);
            return;
        }
        let body = outcome
            .as_ref()
            .map(|answer| |builder: &mut Builder| reply::encode_reply(builder, answer));
        if self.conclude(state, ticket.id, body.map_err(Clone::clone)) {
            outcome.iter_mut().for_each(|answer| state.note_lent(answer));
        }
    }

    /// Gives whether the body went out.
    fn conclude(
        &self,
        state: &mut State,
        id: u64,
        outcome: Result<impl FnOnce(&mut Builder) -> Body>,
    ) -> bool {
        let Err(error) = outcome.and_then(|body| self.send(state, Envelope::new(id), body)) else {
            return true;
        };
        let _ =
            self.send(state, Envelope::new(id), |builder| wire::Failure::encode(builder, &error));
        false
    }

    fn send(
        &self,
        state: &mut State,
        envelope: Envelope<'_>,
        body: impl FnOnce(&mut Builder) -> Body,
    ) -> Result<()> {
        if state.is_closed {
            fail!(Cancelled, "the client has left");
        }
        let sent = state.sender.send(self.socket.as_fd(), envelope, body);
        self.after_sending(state, sent)
    }

    fn after_sending(&self, state: &mut State, sent: io::Result<()>) -> Result<()> {
        if let Err(cause) = sent {
            if cause.kind() != io::ErrorKind::InvalidInput {
                self.shut(state);
            }
            fail!(Overloaded, "cannot send the reply: {cause}");
        }
        let backlog = state.sender.backlog_bytes();
        if backlog > limits::UNREAD_REPLY_BYTES || state.pay_for_backlog().is_err() {
            tracing::warn!(
                client = self.id,
                "closing: it has left {backlog} bytes of replies unread"
            );
            self.shut(state);
        } else if backlog > 0 && !std::mem::replace(&mut state.is_flushing, true) {
            self.this.upgrade().map(|this| self.runtime.spawn(this.flush()));
        }
        Ok(())
    }

    async fn flush(self: Arc<Self>) {
        if self.flush_backlog().await.is_err() {
            self.close();
        }
    }

    async fn flush_backlog(&self) -> io::Result<()> {
        let twin = self.socket.try_clone()?;
        // SAFETY: the descriptor is owned, and moves in.
        let watcher = unsafe { AsyncFd::register_with_interest(twin, Interest::WRITABLE) }?;
        loop {
            watcher.writable().await?.clear_ready();
            let mut state = self.state.lock();
            state.sender.flush(self.socket.as_fd())?;
            // It has only shrunk.
            let _ = state.pay_for_backlog();
            if state.sender.backlog_bytes() == 0 {
                state.is_flushing = false;
                return Ok(());
            }
        }
    }

    /// The session sees the end of the stream, and cleans up. The client sees it only once no engine
    /// has its memory, since it then uses that again.
    fn shut(&self, state: &mut State) {
        state.is_closed = true;
        state.connection = None;
        state.sender = Sender::default();
        state.backlog_claims.clear();
        state.lent.clear();
        state.arena = Arena::new(0);
        let sides = if state.in_flight == 0 { Shutdown::Both } else { Shutdown::Read };
        let _ = rustix::net::shutdown(&self.socket, sides);
    }
}

impl State {
    fn note_lent(&mut self, answer: &mut Answer<'_>) {
        let blocks = answer.take_blocks();
        self.lent.extend(blocks.map(|block| ((block.region(), block.offset() as u64), block)));
    }

    /// Those of another request with the same id stay.
    fn forget_control(&mut self, id: u64) {
        if self.controls.get(&id).is_some_and(|it| it.task.strong_count() == 0) {
            self.controls.remove(&id);
        } else if self.controls.len() > 2 * self.in_flight + 16 {
            self.controls.retain(|_, it| it.task.strong_count() > 0);
        }
    }

    fn pay_for_backlog(&mut self) -> Result<()> {
        let steps = self.sender.backlog_bytes() / BACKLOG_STEP;
        self.backlog_claims.truncate(steps);
        while self.backlog_claims.len() < steps {
            self.backlog_claims.push(self.account.claim(Resource::HeldBytes, BACKLOG_STEP)?);
        }
        Ok(())
    }
}

impl ResponseSink for Peer {
    fn admit(&self, ticket: Ticket) -> Result<()> {
        let state = &mut *self.state.lock();
        if state.is_closed {
            fail!(Cancelled, "the client has left");
        }
        if state.in_flight >= limits::REQUESTS_IN_FLIGHT {
            let count = state.in_flight;
            fail!(Overloaded, "{count} requests are in flight, which is the limit; wait for one");
        }
        state.account.admit(ticket.private_bytes)?;
        state.in_flight += 1;
        state.private_bytes += ticket.private_bytes;
        Ok(())
    }

    fn account(&self) -> Arc<Account> {
        Peer::account(self)
    }

    fn report_failure(&self, ticket: Ticket, error: &Error, _: &mut Completions) {
        let envelope = Envelope { more: true, ..Envelope::new(ticket.id) };
        let _ = self.send(&mut self.state.lock(), envelope, |builder| {
            wire::Failure::encode(builder, error)
        });
    }

    fn make_room(&self, _: Ticket, room: Room<'_>) -> Result<(Span, Home)> {
        let (state, mut refusal) = (&mut *self.state.lock(), None);
        let admit = |span: Span| {
            let hold = |_| state.account.hold(&[(Resource::HeldBytes, span.len())]);
            // Its pages are counted against the daemon, which touches them first.
            let holding = check_memory(room.size).and_then(hold);
            let holding = holding.map_err(|error| refusal = Some(error)).ok()?;
            state.next_region += 1;
            Some((state.next_region, span.guarded_by(holding)))
        };
        let (block, growth) = state.arena.allocate_with(room.size, admit).map_err(|cause| {
            error!(
                Overloaded,
                "no room for an output: {}; drop earlier results",
                refusal.unwrap_or_else(|| memory_error(cause)).message()
            )
        })?;
        if let Some(growth) = growth {
            for region in growth.retired {
                self.send(state, Envelope::default(), |builder| {
                    body!(builder, ReleaseRegion, ReleaseRegionArgs { region })
                })?;
            }
            let (region, size) = (growth.region, growth.size as u64);
            let envelope =
                Envelope { descriptor: Some(growth.file.as_fd()), ..Envelope::default() };
            self.send(state, envelope, |builder| {
                body!(builder, GrantRegion, GrantRegionArgs { region, size })
            })?;
        }
        Ok((block.span().clone(), Home::Lent(block)))
    }

    fn set_control(&self, ticket: Ticket, task: Weak<dyn Control>, done: &mut Completions) {
        let controls = Controlled { task, unread: (ticket.window > 0).then_some(0) };
        // Against the protocol, a client may use an id twice. Neither may then be out of reach.
        let mut state = self.state.lock();
        state.forget_control(ticket.id);
        let displaced = state.controls.insert(ticket.id, controls);
        drop(state);
        if let Some(task) = displaced.and_then(|it| it.task.upgrade()) {
            task.cancel(&error!(InvalidRequest, "a later request has the same id"), done);
        }
    }

    fn take_part(&self, ticket: Ticket, mut part: Answer<'_>, _: &mut Completions) {
        let state = &mut *self.state.lock();
        let envelope = Envelope { more: true, ..Envelope::new(ticket.id) };
        if self.send(state, envelope, |builder| reply::encode_reply(builder, &part)).is_ok() {
            state.note_lent(&mut part);
            let controls = state.controls.get_mut(&ticket.id);
            controls.and_then(|it| it.unread.as_mut()).into_iter().for_each(|it| *it += 1);
        }
    }

    fn answer(
        &self,
        ticket: Ticket,
        outcome: Result<Answer<'_>>,
        receipt: &Receipt,
        done: &mut Completions,
    ) {
        let state = &mut *self.state.lock();
        state.in_flight -= 1;
        state.private_bytes -= ticket.private_bytes;
        state.account.release(ticket.private_bytes);
        state.tally.add(receipt);
        if !state.controls.is_empty() {
            state.forget_control(ticket.id);
        }
        if state.is_closed {
            return self.shut(state);
        }
        // A client that is woken for each answer of a batch takes this thread's core each time.
        let was_announced = !state.sender.has_unannounced();
        state.sender.cork(state.in_flight > 0 && !done.is_empty());
        self.send_answer(state, ticket, outcome, receipt);
        state.sender.cork(false);
        if was_announced && state.sender.has_unannounced() {
            self.this.upgrade().into_iter().for_each(|this| done.push(this));
        }
    }
}

/// The answers that were ready together have all been sent.
impl Completion for Peer {
    fn deliver(self: Arc<Self>, _: &mut Completions) {
        let state = &mut *self.state.lock();
        let sent = state.sender.announce(self.socket.as_fd());
        let _ = self.after_sending(state, sent);
    }
}

impl AsFd for Peer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
