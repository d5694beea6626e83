//! A client's way to the daemon, over one connection after another. It is shared by any number of
//! threads, and driven by whichever of them waits.
//!
//! Locks nest in this order: `inbox`, `calls`, `arena`, `outbox`, and last `returns`, the notifier and
//! the table of live buffers. Dropping a loan or a [`Claim`] can take `outbox`.

mod calls;
mod dialer;
mod forecast;
mod granted;
mod inbox;
mod inventory;
mod notifier;
mod outbox;
mod outgoing;
mod poller;
mod recovery;
mod reply;
mod waiting;
mod writer;

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Weak};
use std::time::Instant;

use pillion_memory::Arena;
use pillion_memory::sync::Mutex;
use pillion_protocol::{Error, Result, error, fail, limits};

use self::calls::Stage;
pub(crate) use self::calls::{Calls, Event};
pub(crate) use self::dialer::Dialer;
pub(crate) use self::granted::Granted;
use self::inbox::Inbox;
pub(crate) use self::inventory::ServedModel;
use self::notifier::Notifier;
use self::outbox::Outbox;
pub(crate) use self::outgoing::{Control, Outgoing};
pub(crate) use self::poller::Poller;
pub(crate) use self::reply::Reply;
#[cfg(feature = "raw")]
pub(crate) use self::waiting::IS_INTERRUPTED;
use crate::buffer::{Buffer, Home, Returns};
use crate::errors::out_of_memory;
use crate::gpu::{Pool, Spares};
use crate::live_buffers::ForkEpoch;
use crate::loan::Loan;
use crate::memory::{Memory, SharedMemory};
use crate::{AnyTensor, DType};

/// The id of every `Hello`, and of nothing else.
const HELLO: u64 = 1;

pub(crate) struct Link {
    this: Weak<Self>,
    pub epoch: ForkEpoch,
    is_closed: AtomicBool,
    next_id: AtomicU64,
    /// Whoever holds it reads for everyone, and alone ends and makes connections. It is only ever
    /// tried, never waited for.
    inbox: Mutex<Inbox>,
    pub calls: Mutex<Calls>,
    /// Signalled when a call settles or the inbox becomes free.
    changed: Condvar,
    arena: Mutex<Arena>,
    pub outbox: Mutex<Outbox>,
    pub returns: Returns,
    notifier: Arc<Notifier>,
    pub pool: Pool,
    pub spares: Spares,
    #[cfg(feature = "raw")]
    pub directory: crate::raw::Directory,
    #[cfg(feature = "tokio")]
    pub runtimes: Mutex<Vec<tokio::runtime::Id>>,
}

pub(crate) struct Connection {
    socket: OwnedFd,
    /// Tells it from the link's earlier and later ones.
    number: u64,
}

/// How long a call may take.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timing {
    pub deadline: Option<Instant>,
    /// Whether opening it waits for memory that a failed request may still write.
    pub may_block: bool,
}

/// Keeps a region or a model in the inventory, from which each new connection is told of it.
pub(crate) struct Claim {
    pub link: Weak<Link>,
    pub id: u64,
}

impl Link {
    /// It connects when it has a call to send.
    pub fn new(dialer: Dialer) -> Result<Arc<Self>> {
        let (returns, notifier) = (Returns::default(), Arc::new(Notifier::new()?));
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            epoch: ForkEpoch::now(),
            is_closed: AtomicBool::new(false),
            #[cfg(feature = "raw")]
            directory: Default::default(),
            next_id: AtomicU64::new(HELLO + 1),
            inbox: Mutex::new(Inbox::new(dialer, returns.clone())),
            calls: Mutex::default(),
            changed: Condvar::new(),
            arena: Mutex::new(Arena::new(limits::REGION_BYTES)),
            outbox: Mutex::new(Outbox::new(notifier.clone())),
            returns,
            notifier,
            pool: Pool::default(),
            spares: Spares::default(),
            #[cfg(feature = "tokio")]
            runtimes: Mutex::default(),
        }))
    }

    /// `None` once it is gone, and in a child of `fork`.
    pub fn if_own(link: &Weak<Self>) -> Option<Arc<Self>> {
        link.upgrade().filter(|link| !link.epoch.is_inherited())
    }

    pub fn poller(&self) -> Result<&Arc<Poller>> {
        self.check_own()?;
        self.notifier.make_poller()
    }

    /// Must come before any lock is taken.
    pub fn check_own(&self) -> Result<()> {
        if self.epoch.is_inherited() {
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
        if self.epoch.is_inherited() || self.is_closed.swap(true, Ordering::Relaxed) {
            return;
        }
        let mut calls = self.calls.lock();
        calls.close(closed());
        let unsent = self.outbox.lock().close();
        unsent.into_iter().for_each(|id| calls.release(id));
        self.notifier.wake();
        self.announce(calls);
        *self.arena.lock() = Arena::new(0);
        self.inbox.try_lock().into_iter().for_each(|mut inbox| inbox.forget_connection());
        self.pool.clear();
        self.spares.clear();
        #[cfg(feature = "raw")]
        self.directory.opened.clear();
    }

    /// For requests, regions and models alike.
    pub fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// `id` must be in the inventory, and counted for this claim.
    pub fn claim(&self, id: u64) -> Claim {
        Claim { link: self.this.clone(), id }
    }

    /// Never waits for the daemon: it registers a new region before it reads the next message.
    pub fn allocate(&self, len: usize) -> Result<Arc<Buffer>> {
        self.check_open()?;
        let mut arena = self.arena.lock();
        let (block, growth) = arena.allocate(len, || self.new_id()).map_err(out_of_memory)?;
        if let Some(growth) = growth {
            let mut outbox = self.outbox.lock();
            growth.retired.iter().for_each(|&region| outbox.remove(region));
            let memory = Memory::Sealed(Arc::new(growth.file));
            outbox.register_unanswered(growth.region, SharedMemory::new(memory, 0, growth.size));
        }
        Ok(Buffer::new(block.span().clone(), Home::Arena(self.returns.clone(), block)))
    }

    /// Copies bytes, which must fit `dtype` and `shape`, into the arena.
    pub fn share(&self, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<AnyTensor> {
        let buffer = self.allocate(bytes.len())?;
        buffer.span.write(0, bytes).map_err(out_of_memory)?;
        Ok(AnyTensor { dtype, shape: shape.into(), buffer })
    }

    /// Opens call `id`, and sends it at once if `outgoing` is given. Gives whether a reader must
    /// attend to it, as it is held or has failed.
    pub fn open(
        &self,
        id: u64,
        loan: Arc<Loan>,
        Timing { deadline, may_block }: Timing,
        outgoing: Option<Outgoing<'_>>,
    ) -> Result<bool> {
        let mut calls = self.calls.lock();
        if may_block && calls.lingers_on(&loan) {
            drop(calls);
            calls = self.await_memory(&loan, deadline)?;
        }
        if calls.needs_tidying() {
            calls = self.read_without_waiting(calls, true);
        }
        let opened = calls.admit(&loan).map(|()| {
            // The message leaves first, so that the rest overlaps with the daemon's work.
            let is_sent = outgoing.map(|outgoing| self.outbox.lock().post(id, outgoing));
            if is_sent.is_none() {
                self.outbox.lock().reserve(id, loan.sequence_id());
            }
            let stage = if is_sent.is_some() { Stage::Posted } else { Stage::Opened };
            calls.open(id, deadline, loan, stage);
            is_sent == Some(false)
        });
        if opened == Ok(true) {
            self.settle_unsent(&mut calls);
        }
        self.announce(calls);
        opened
    }

    /// Sends call `id`, or else holds or fails it.
    pub fn post(&self, id: u64, outgoing: Outgoing<'_>) {
        let mut calls = self.calls.lock();
        let is_sent = match calls.post(id) {
            true => self.outbox.lock().post(id, outgoing),
            false => {
                // Someone may be waiting for its memory.
                self.notifier.wake();
                false
            }
        };
        let was_reserved = self.outbox.lock().unreserve(id);
        if was_reserved || !is_sent {
            self.settle_unsent(&mut calls);
            self.announce(calls);
        }
    }

    /// Unless 0, `sequence` is the call's, and an answer that is here is taken back too.
    pub fn cancel(&self, id: u64, sequence: u64) {
        if self.epoch.is_inherited() {
            return;
        }
        let mut calls = self.calls.lock();
        if calls.cancel(id) {
            self.withdraw(&mut calls, id);
            self.announce(calls);
        } else if sequence != 0 && calls.take_back_answer(id) {
            self.outbox.lock().cancel(id, sequence);
        }
    }

    /// Fails a call that was never posted.
    pub fn abandon_unsent(&self, id: u64, error: Error) {
        let mut calls = self.calls.lock();
        calls.settle(id, Err(error));
        calls.release(id);
        self.outbox.lock().unreserve(id);
        self.settle_unsent(&mut calls);
        self.notifier.wake();
        self.announce(calls);
    }

    /// Takes a call that has just failed out of whichever queue has it.
    fn withdraw(&self, calls: &mut Calls, id: u64) {
        let sequence = calls.loan(id).map_or(0, Loan::sequence_id);
        let was_held = self.outbox.lock().withdraw(id, sequence);
        if was_held {
            calls.release(id);
            self.notifier.wake();
        }
        self.settle_unsent(calls);
    }

    /// Hands over the outcomes that the outbox came to without the daemon.
    fn settle_unsent(&self, calls: &mut Calls) {
        let outcomes = std::mem::take(&mut self.outbox.lock().outcomes);
        if !outcomes.is_empty() {
            self.notifier.wake();
        }
        for (id, outcome) in outcomes {
            calls.settle(id, outcome.map(|()| Reply::Done));
            calls.release(id);
        }
    }
}

fn closed() -> Error {
    error!(Unavailable, "the connection was closed")
}

impl Drop for Link {
    fn drop(&mut self) {
        if !self.epoch.is_inherited() {
            // A child of ours may hold the socket too. A task that watches the poller wakes up.
            self.outbox.lock().close();
            self.notifier.wake();
        }
    }
}

impl Claim {
    pub fn link(&self) -> Option<Arc<Link>> {
        Link::if_own(&self.link)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(link) = self.link() {
            link.outbox.lock().remove(self.id);
        }
    }
}
