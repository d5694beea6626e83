//! One connection, shared by any number of threads and driven by whichever of them waits.
//!
//! Locks nest in this order: `inbox`, `calls`, `arena`, `outbox`, and last `returns` and the ledger.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, OnceLock};
use std::time::Instant;

use pillion_memory::Arena;
use pillion_memory::sync::Mutex;
use pillion_protocol::{
    Body, Builder, Envelope, Error, Result, Sender, body, error, fail, limits, wire,
};
use rustix::event::PollFlags;
use rustix::net::Shutdown;

use crate::buffer::{Buffer, Home, Returns, out_of_memory};
use crate::call::Calls;
use crate::inbox::{Inbox, broken};
use crate::ledger::Birth;
use crate::loan::Loan;
use crate::poller::Poller;
use crate::region::Memory;
use crate::{AnyTensor, DType};

const RETURNS_PER_MESSAGE: usize = 4096;

pub(crate) struct Link {
    pub socket: OwnedFd,
    pub birth: Birth,
    is_closed: AtomicBool,
    next_id: AtomicU64,
    /// Whoever holds it reads for everyone. It is only ever tried, never waited for.
    pub inbox: Mutex<Inbox>,
    pub calls: Mutex<Calls>,
    /// Signalled when a call settles or the inbox becomes free.
    pub changed: Condvar,
    arena: Mutex<Arena>,
    outbox: Mutex<Outbox>,
    pub returns: Returns,
    pub poller: OnceLock<Arc<Poller>>,
    #[cfg(feature = "raw")]
    pub directory: crate::raw::Directory,
    #[cfg(feature = "tokio")]
    pub runtimes: Mutex<Vec<tokio::runtime::Id>>,
}

#[derive(Default)]
struct Outbox {
    sender: Sender,
    returning: Vec<wire::Extent>,
    watching_for_room: bool,
}

impl Link {
    pub fn new(socket: OwnedFd) -> Arc<Self> {
        let returns = Returns::default();
        Arc::new(Self {
            socket,
            birth: Birth::now(),
            is_closed: AtomicBool::new(false),
            #[cfg(feature = "raw")]
            directory: Default::default(),
            next_id: AtomicU64::new(1),
            inbox: Mutex::new(Inbox::new(returns.clone())),
            calls: Mutex::default(),
            changed: Condvar::new(),
            arena: Mutex::new(Arena::new(limits::REGION_BYTES)),
            outbox: Mutex::default(),
            returns,
            poller: OnceLock::new(),
            #[cfg(feature = "tokio")]
            runtimes: Mutex::default(),
        })
    }

    /// Must come before any lock is taken.
    pub fn check_own(&self) -> Result<()> {
        if self.birth.is_inherited() {
            fail!(
                Unavailable,
                "this connection was made before a fork, and is the parent's; connect again"
            );
        }
        Ok(())
    }

    pub fn check_open(&self) -> Result<()> {
        self.check_own()?;
        if self.is_closed.load(Ordering::Relaxed) { Err(closed()) } else { Ok(()) }
    }

    pub fn close(&self) {
        if self.birth.is_inherited() || self.is_closed.swap(true, Ordering::Relaxed) {
            return;
        }
        let mut calls = self.calls.lock();
        calls.close(closed());
        // This wakes whoever reads or polls.
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
        self.announce(calls);
        *self.arena.lock() = Arena::new(0);
        self.inbox
            .try_lock()
            .into_iter()
            .for_each(|mut inbox| *inbox = Inbox::new(self.returns.clone()));
    }

    /// For requests and regions alike.
    pub fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// Never waits for the daemon: it registers a new region before it reads the next message.
    pub fn allocate(&self, len: usize) -> Result<Arc<Buffer>> {
        self.check_open()?;
        let mut arena = self.arena.lock();
        let (block, growth) = arena.allocate(len, || self.new_id()).map_err(out_of_memory)?;
        if let Some(growth) = growth {
            growth.retired.iter().for_each(|&region| self.release_region(region));
            let memory = Memory::Sealed(growth.file.as_fd());
            let envelope = Envelope { descriptor: memory.descriptor(), ..Envelope::default() };
            self.send(envelope, |builder| memory.encode(builder, growth.region, 0, growth.size))?;
        }
        Ok(Buffer::new(block.span().clone(), Home::Arena(self.returns.clone(), block)))
    }

    /// Copies bytes, which must fit `dtype` and `shape`, into the arena.
    pub fn share(&self, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<AnyTensor> {
        let buffer = self.allocate(bytes.len())?;
        buffer.span.write(0, bytes).map_err(out_of_memory)?;
        Ok(AnyTensor { dtype, shape: shape.into(), buffer })
    }

    pub fn release_region(&self, region: u64) {
        self.notify(|builder| body!(builder, ReleaseRegion, ReleaseRegionArgs { region }));
    }

    pub fn open(&self, id: u64, deadline: Option<Instant>, loan: Loan) -> Result<()> {
        let mut calls = self.calls.lock();
        if calls.needs_tidying() {
            calls = self.read_without_waiting(calls, true);
        }
        let opened = match calls.writes.writer_of(&loan).filter(|_| calls.closed.is_none()) {
            None => calls.open(id, deadline, loan),
            Some(writer) if calls.is_settled(writer) => Err(error!(
                Overloaded,
                "a request that timed out or was cancelled may still write one of its tensors; \
                 try again, or use other memory"
            )),
            Some(_) => Err(error!(
                InvalidRequest,
                "one of its tensors is the output of a request in flight; wait for that first"
            )),
        };
        self.announce(calls);
        opened
    }

    pub fn cancel(&self, id: u64) {
        if self.birth.is_inherited() {
            return;
        }
        let mut calls = self.calls.lock();
        if !calls.is_settled(id) {
            calls.settle(id, Err(error!(Cancelled, "the request was cancelled")));
            self.send_cancel(id);
            self.announce(calls);
        }
    }

    /// Fails a call that the daemon has never heard of.
    pub fn abandon_unsent(&self, id: u64, error: Error) {
        let mut calls = self.calls.lock();
        calls.settle(id, Err(error));
        calls.release(id);
        self.announce(calls);
    }

    /// Sends call `id` from a thread that will not wait for its reply, or else fails it.
    pub fn send_late(&self, id: u64, body: Result<impl FnOnce(&mut Builder) -> Body>) {
        let mut calls = self.calls.lock();
        if calls.is_settled(id) {
            return calls.release(id);
        }
        drop(calls);
        if let Err(error) = body.and_then(|body| self.send(Envelope::new(id), body)) {
            self.calls.lock().settle(id, Err(error));
            // Only a reply wakes a caller that sleeps on the socket, and this one gets a refusal.
            let nothing = |builder: &mut Builder| {
                body!(builder, ReleaseRegion, ReleaseRegionArgs { region: 0 })
            };
            let _ = self.send(Envelope::new(id), nothing);
        }
        // The caller may have gone to sleep before there was a backlog.
        while self.flush() {
            self.poll(PollFlags::OUT, None);
        }
    }

    /// Never blocks: what the socket has no room for waits in a backlog.
    pub fn send(
        &self,
        envelope: Envelope<'_>,
        body: impl FnOnce(&mut Builder) -> Body,
    ) -> Result<()> {
        let outbox = &mut *self.outbox.lock();
        let Outbox { sender, returning, .. } = outbox;
        let socket = self.socket.as_fd();
        returning.append(&mut self.returns.lock());
        let sent = (|| {
            sender.flush(socket)?;
            while returning.len() > RETURNS_PER_MESSAGE {
                let kept = returning.len() - RETURNS_PER_MESSAGE;
                let envelope = Envelope { returned: &returning[kept..], ..Envelope::default() };
                sender.send(socket, envelope, |builder| body!(builder, Return, ReturnArgs {}))?;
                returning.truncate(kept);
            }
            sender.send(socket, Envelope { returned: returning, ..envelope }, body)?;
            returning.clear();
            Ok(())
        })();
        self.after_writing(outbox, sent)
    }

    pub fn poller(&self) -> Result<&Arc<Poller>> {
        self.check_own()?;
        if let Some(poller) = self.poller.get() {
            return Ok(poller);
        }
        let poller = Poller::new(self.socket.as_fd())
            .map_err(|cause| error!(Overloaded, "cannot make a descriptor to poll: {cause}"))?;
        let poller = self.poller.get_or_init(|| Arc::new(poller));
        // The `progress` that this causes tells the poller of earlier deadlines and backlogs.
        poller.ring();
        Ok(poller)
    }

    pub fn send_cancel(&self, request: u64) {
        self.notify(|builder| body!(builder, Cancel, CancelArgs { request }));
    }

    /// Sends a message that has no reply. If that fails, the next read finds out why.
    fn notify(&self, body: impl FnOnce(&mut Builder) -> Body) {
        let _ = self.check_open().and_then(|()| self.send(Envelope::default(), body));
    }

    /// Gives whether a backlog is left.
    pub fn flush(&self) -> bool {
        let outbox = &mut *self.outbox.lock();
        let flushed = outbox.sender.flush(self.socket.as_fd());
        self.after_writing(outbox, flushed).is_ok() && outbox.sender.backlog_bytes() > 0
    }

    fn after_writing(&self, outbox: &mut Outbox, result: io::Result<()>) -> Result<()> {
        let backlog = outbox.sender.backlog_bytes() > 0;
        if let Some(poller) = self.poller.get().filter(|_| backlog != outbox.watching_for_room) {
            poller.watch_for_room(self.socket.as_fd(), backlog);
            outbox.watching_for_room = backlog;
        }
        result.map_err(|cause| {
            if cause.kind() == io::ErrorKind::InvalidInput {
                return error!(InvalidRequest, "{cause}");
            }
            // Whoever reads next then fails the calls in flight.
            let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
            broken(cause)
        })
    }
}

fn closed() -> Error {
    error!(Unavailable, "the connection was closed")
}

impl Drop for Link {
    fn drop(&mut self) {
        if !self.birth.is_inherited() {
            // A child of ours may hold the socket too. A task that watches the poller wakes up.
            let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
            self.poller.get().into_iter().for_each(|poller| poller.ring());
        }
    }
}
