//! One connection, shared by any number of threads and driven by whichever of them waits.
//!
//! Locks nest in this order: `inbox`, `calls`, `arena`, `outbox`, `returns`.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};
use pillion_memory::Arena;
use pillion_protocol::{
    Body, Builder, Envelope, Error, Fill, Result, Sender, body, error, limits, wire,
};
use rustix::event::{PollFd, PollFlags};
use rustix::net::Shutdown;

use crate::buffer::{Buffer, Home, Returns, out_of_memory};
use crate::call::{Calls, Event, Loan};
use crate::inbox::{Inbox, broken};
use crate::poller::{Poller, timespec};
use crate::region::Memory;
use crate::{AnyTensor, DType};

const RETURNS_PER_MESSAGE: usize = 4096;

pub(crate) struct Link {
    socket: OwnedFd,
    next_id: AtomicU64,
    /// Whoever holds it reads for everyone. It is only ever tried, never waited for.
    inbox: Mutex<Inbox>,
    pub calls: Mutex<Calls>,
    /// Signalled when a call settles or the inbox becomes free.
    changed: Condvar,
    arena: Mutex<Arena>,
    outbox: Mutex<Outbox>,
    pub returns: Returns,
    poller: OnceLock<Arc<Poller>>,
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

    /// For requests and regions alike.
    pub fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// Never waits for the daemon: it registers a new region before it reads the next message.
    pub fn allocate(&self, len: usize) -> Result<Buffer> {
        let mut arena = self.arena.lock();
        let (block, growth) = arena.allocate(len, || self.new_id()).map_err(out_of_memory)?;
        if let Some(growth) = growth {
            growth.retired.iter().for_each(|&region| self.release_region(region));
            let memory = Memory::Sealed(growth.file.as_fd());
            let envelope = Envelope { descriptor: memory.descriptor(), ..Envelope::default() };
            self.send(envelope, |builder| memory.encode(builder, growth.region, 0, growth.size))?;
        }
        Ok(Buffer { span: block.span().clone(), home: Home::Arena(self.returns.clone(), block) })
    }

    /// Copies bytes, which must fit `dtype` and `shape`, into the arena.
    pub fn share(&self, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<AnyTensor> {
        let buffer = self.allocate(bytes.len())?;
        buffer.span.write(0, bytes).map_err(out_of_memory)?;
        Ok(AnyTensor { dtype, shape: shape.into(), buffer: Arc::new(buffer) })
    }

    pub fn release_region(&self, region: u64) {
        self.notify(|builder| body!(builder, ReleaseRegion, ReleaseRegionArgs { region }));
    }

    pub fn open(&self, id: u64, deadline: Option<Instant>, loan: Loan) -> Result<()> {
        let mut calls = self.calls.lock();
        if calls.needs_tidying() {
            self.read_without_waiting(&mut calls, true);
        }
        let opened = calls.open(id, deadline, loan);
        self.announce(&mut calls);
        opened
    }

    pub fn cancel(&self, id: u64) {
        let mut calls = self.calls.lock();
        if !calls.is_settled(id) {
            calls.settle(id, Err(error!(Cancelled, "the request was cancelled")));
            self.send_cancel(id);
            self.announce(&mut calls);
        }
    }

    /// Fails a call that the daemon has never heard of.
    pub fn abandon_unsent(&self, id: u64, error: Error) {
        let mut calls = self.calls.lock();
        calls.settle(id, Err(error));
        calls.release(id);
        self.announce(&mut calls);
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

    /// Blocks until call `id` has news.
    pub fn wait(&self, id: u64) -> Event {
        let mut calls = self.calls.lock();
        loop {
            if let Some(event) = calls.take_event(id, None) {
                return event;
            }
            let deadline = calls.next_deadline();
            let backlog = self.flush();
            if let Some(mut inbox) = self.inbox.try_lock() {
                let result = MutexGuard::unlocked(&mut calls, move || {
                    // A blocking read would also be woken when the daemon takes the request.
                    let room = if backlog { PollFlags::OUT } else { PollFlags::empty() };
                    self.poll(PollFlags::IN | room, deadline);
                    inbox.read(self.socket.as_fd(), &self.calls).map(drop)
                });
                let for_others = calls.has_others_than(id);
                self.after_reading(&mut calls, result, for_others);
            } else if backlog {
                // The reader may be asleep since before there was a backlog.
                MutexGuard::unlocked(&mut calls, || self.poll(PollFlags::OUT, deadline));
            } else if let Some(deadline) = deadline {
                self.changed.wait_until(&mut calls, deadline);
            } else {
                self.changed.wait(&mut calls);
            }
            self.announce(&mut calls);
        }
    }

    /// Does all that can be done without blocking.
    pub fn progress(&self) -> Result<()> {
        if let Some(poller) = self.poller.get() {
            poller.silence();
        }
        self.flush();
        let mut calls = self.calls.lock();
        self.read_without_waiting(&mut calls, false);
        self.announce(&mut calls);
        calls.closed.clone().map_or(Ok(()), Err)
    }

    pub fn poller(&self) -> Result<&Arc<Poller>> {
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

    fn read_without_waiting(&self, calls: &mut MutexGuard<'_, Calls>, for_others: bool) {
        let Some(mut inbox) = self.inbox.try_lock() else {
            calls.poller_was_turned_away = true;
            return;
        };
        let result = MutexGuard::unlocked(calls, move || {
            while inbox.read(self.socket.as_fd(), &self.calls)? == Fill::Partial {}
            Ok(())
        });
        self.after_reading(calls, result, for_others);
    }

    /// `for_others`: an event loop may have been waiting for what this thread read.
    fn after_reading(&self, calls: &mut Calls, result: Result<()>, for_others: bool) {
        if let Err(error) = result {
            calls.close(error);
            let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
        }
        calls.has_news = true;
        let turned_away = std::mem::take(&mut calls.poller_was_turned_away);
        if let Some(poller) = self.poller.get().filter(|_| turned_away || for_others) {
            poller.ring();
        }
    }

    /// Expires calls, and wakes whoever has something to do after a change.
    fn announce(&self, calls: &mut MutexGuard<'_, Calls>) {
        let mut expired = false;
        while let Some(id) = calls.expire_one() {
            self.send_cancel(id);
            expired = true;
        }
        if let Some(poller) = self.poller.get() {
            if calls.timer != calls.next_deadline() {
                calls.timer = calls.next_deadline();
                poller.set_deadline(calls.timer);
            }
            if expired {
                poller.ring();
            }
        }
        if std::mem::take(&mut calls.has_news) {
            self.changed.notify_all();
        }
        if !calls.to_wake.is_empty() {
            let wakers = std::mem::take(&mut calls.to_wake);
            MutexGuard::unlocked(calls, || wakers.into_iter().for_each(|waker| waker.wake()));
        }
    }

    fn send_cancel(&self, request: u64) {
        self.notify(|builder| body!(builder, Cancel, CancelArgs { request }));
    }

    /// Sends a message that has no reply. If that fails, the next read finds out why.
    fn notify(&self, body: impl FnOnce(&mut Builder) -> Body) {
        let _ = self.send(Envelope::default(), body);
    }

    /// Gives whether a backlog is left.
    fn flush(&self) -> bool {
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

    fn poll(&self, events: PollFlags, deadline: Option<Instant>) {
        let left = deadline.map(|deadline| timespec(deadline.duration_since(Instant::now())));
        // After a signal, the caller's loop comes back here.
        let _ = rustix::event::poll(&mut [PollFd::new(&self.socket, events)], left.as_ref());
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // Lets a task that watches the poller see that the connection is gone.
        if let Some(poller) = self.poller.get() {
            poller.ring();
        }
    }
}
