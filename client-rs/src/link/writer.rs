//! Writes to one connection, and never blocks: what the socket has no room for waits in a backlog.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use litemap::LiteMap;
use pillion_memory::{Region, ring};
use pillion_protocol::wire::Extent;
use pillion_protocol::{Body, Builder, Envelope, Error, FixedFrame, Result, Sender, body, error};

use super::Connection;
use super::notifier::Notifier;
use crate::buffer::Returns;
use crate::errors::broken;
use crate::message::{Address, Message, timeout_us};

const RETURNS_PER_MESSAGE: usize = 4096;
/// A connection that makes fewer calls is not worth a pair of rings.
const CALLS_BEFORE_RINGS: u8 = 8;

pub(crate) struct Writer {
    pub connection: Arc<Connection>,
    sender: Sender,
    returns: Returns,
    returning: Vec<Extent>,
    pub grants: Grants,
    /// The prepared calls that this connection's daemon keeps.
    pub kept: LiteMap<u64, ()>,
    calls: u8,
    /// Waits here for the thread that reads.
    ring: Option<ring::Reader>,
    notifier: Arc<Notifier>,
    has_backlog: bool,
    is_watching_for_room: bool,
    /// Why nothing more can be written.
    pub failure: Option<Error>,
}

/// The daemon's id for each region that this connection was granted, by the client's own. Another
/// connection gives out the same ids, so nothing else in the client uses them.
#[derive(Default)]
pub(crate) struct Grants(pub LiteMap<u64, u64>);

impl Grants {
    /// `None` unless it lies in one of them.
    pub fn translate(&self, extent: Extent) -> Option<Extent> {
        let region = *self.0.get(&extent.region())?;
        Some(Extent::new(region, extent.offset(), extent.size()))
    }
}

impl Writer {
    pub fn new(connection: Arc<Connection>, returns: Returns, notifier: Arc<Notifier>) -> Self {
        Self {
            connection,
            sender: Sender::default(),
            returns,
            returning: Vec::new(),
            grants: Grants::default(),
            kept: LiteMap::new(),
            calls: 0,
            ring: None,
            notifier,
            has_backlog: false,
            is_watching_for_room: false,
            failure: None,
        }
    }

    /// After an error, the daemon has none of the message.
    pub fn send(
        &mut self,
        id: u64,
        descriptor: Option<BorrowedFd<'_>>,
        body: impl FnOnce(&mut Builder, &Grants) -> Body,
    ) -> Result<()> {
        self.check()?;
        let sent = self.make_way().and_then(|()| {
            let Self { connection, sender, returning, grants, .. } = self;
            let envelope = Envelope { returned: returning, descriptor, ..Envelope::new(id) };
            sender.send(connection.socket.as_fd(), envelope, |builder| body(builder, grants))?;
            returning.clear();
            Ok(())
        });
        self.after_writing(sent)
    }

    /// Gathers what the next message returns, and sends what must go before it.
    #[inline(never)] // One copy for all kinds of message.
    fn make_way(&mut self) -> io::Result<()> {
        let Self { connection, sender, returns, returning, grants, .. } = self;
        let socket = connection.socket.as_fd();
        if !grants.0.is_empty() {
            returning
                .extend(returns.lock().drain(..).filter_map(|extent| grants.translate(extent)));
        }
        sender.flush(socket)?;
        while returning.len() > RETURNS_PER_MESSAGE {
            let kept = returning.len() - RETURNS_PER_MESSAGE;
            let envelope = Envelope { returned: &returning[kept..], ..Envelope::default() };
            sender.send(socket, envelope, |builder| body!(builder, Return, ReturnArgs {}))?;
            returning.truncate(kept);
        }
        Ok(())
    }

    pub fn infer<'a>(
        &mut self,
        id: u64,
        message: &Message<'_>,
        deadline: Option<Instant>,
        model: impl FnOnce() -> Address<'a>,
    ) -> Result<()> {
        self.calls = self.calls.saturating_add(1);
        if self.calls == CALLS_BEFORE_RINGS {
            self.offer_rings();
        }
        let call = message.keep_as;
        if self.kept.contains_key(&call) {
            return self.repeat(id, call, timeout_us(deadline));
        }
        self.send(id, None, |builder, grants| {
            let translate = |extent| grants.translate(extent).unwrap_or(extent);
            message.encode(builder, model(), deadline, translate)
        })?;
        if call != 0 {
            self.kept.insert(call, ());
        }
        Ok(())
    }

    fn repeat(&mut self, id: u64, call: u64, timeout_us: u64) -> Result<()> {
        if self.has_backlog || (!self.grants.0.is_empty() && !self.returns.lock().is_empty()) {
            return self.send(id, None, |builder, _| {
                body!(builder, Repeat, RepeatArgs { call, timeout_us })
            });
        }
        self.check()?;
        let frame = FixedFrame::repeat(id, call, timeout_us);
        let sent = self.sender.send_fixed(self.connection.socket.as_fd(), &frame);
        self.after_writing(sent)
    }

    /// Without them, the socket does as before.
    #[cold]
    fn offer_rings(&mut self) -> Option<()> {
        let (file, region) = Region::create(ring::RINGS_BYTES).ok()?;
        let (writer, reader) = ring::of_client(&region).ok()?;
        self.send(0, Some(file.as_fd()), |builder, _| {
            body!(builder, OfferRings, OfferRingsArgs {})
        })
        .ok()?;
        self.sender.attach(writer);
        self.ring = Some(reader);
        Some(())
    }

    /// Once the daemon has taken up the rings.
    pub fn take_ring(&mut self) -> Option<ring::Reader> {
        self.ring.take_if(|_| self.sender.has_ring())
    }

    /// Sends a message that has no reply. If that fails, the next reader finds out.
    pub fn notify(&mut self, body: impl FnOnce(&mut Builder) -> Body) {
        let _ = self.send(0, None, |builder, _| body(builder));
    }

    /// Gives whether a backlog is left.
    pub fn flush(&mut self) -> Result<bool> {
        self.check()?;
        let flushed = self.sender.flush(self.connection.socket.as_fd());
        self.after_writing(flushed).map(|()| self.has_backlog)
    }

    pub fn has_backlog(&self) -> bool {
        self.has_backlog
    }

    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn after_writing(&mut self, result: io::Result<()>) -> Result<()> {
        let has_backlog = self.sender.backlog_bytes() > 0;
        if has_backlog && !self.has_backlog {
            self.notifier.wake_reader();
        }
        self.has_backlog = has_backlog;
        if has_backlog != self.is_watching_for_room
            && let Some(poller) = self.notifier.poller.get()
        {
            poller.watch_for_room(self.connection.socket.as_fd(), has_backlog);
            self.is_watching_for_room = has_backlog;
        }
        result.map_err(|cause| {
            if cause.kind() == io::ErrorKind::InvalidInput {
                return error!(InvalidRequest, "{cause}");
            }
            self.notifier.wake();
            self.failure.insert(broken(cause)).clone()
        })
    }
}
