//! How a connection is read: by whichever thread waits, for all the others.

use std::os::fd::AsFd;
use std::sync::{OnceLock, PoisonError};
use std::time::{Duration, Instant};

use pillion_memory::sync::Guard;
use pillion_protocol::{Fill, Result, fail};
use rustix::event::{PollFd, PollFlags};
use rustix::net::Shutdown;

use crate::call::Calls;
use crate::link::Link;
use crate::loan::Loan;
use crate::poller::timespec;

/// How often a wait asks [`IS_INTERRUPTED`].
const GLANCE: Duration = Duration::from_millis(50);

/// Set by a language whose signal handlers must run during a wait. It is called with no lock held.
pub(crate) static IS_INTERRUPTED: OnceLock<fn() -> bool> = OnceLock::new();

pub(crate) fn check_interrupt() -> Result<()> {
    if IS_INTERRUPTED.get().is_some_and(|is_interrupted| is_interrupted()) {
        fail!(Cancelled, "the wait was interrupted");
    }
    Ok(())
}

impl Link {
    /// Blocks until `look` finds something. Gives `None` once `limit` has passed.
    pub fn wait<T>(
        &self,
        limit: Option<Instant>,
        mut look: impl FnMut(&mut Calls) -> Option<T>,
    ) -> Result<Option<T>> {
        self.check_own()?;
        let mut glance = IS_INTERRUPTED.get().map(|_| Instant::now() + GLANCE);
        for round in 0_u64.. {
            let mut calls = self.calls.lock();
            if let Some(found) = look(&mut calls) {
                return Ok(Some(found));
            }
            let has_passed = |time: Option<Instant>| {
                round > 0 && time.is_some_and(|time| time <= Instant::now())
            };
            if has_passed(limit) {
                break;
            }
            if has_passed(glance) {
                drop(calls);
                // A handler may have forked.
                check_interrupt().and(self.check_own())?;
                glance = Some(Instant::now() + GLANCE);
                continue;
            }
            let until = [calls.next_deadline(), limit, glance].into_iter().flatten().min();
            self.announce(self.sleep(calls, until));
        }
        Ok(None)
    }

    /// Blocks while a request that its caller has given up on may write the memory of `loan`.
    pub fn await_memory(&self, loan: &Loan, deadline: Option<Instant>) -> Result<()> {
        let is_free = |calls: &mut Calls| {
            let is_lingering =
                calls.writes.writer_of(loan).is_some_and(|writer| calls.is_settled(writer));
            (!is_lingering || calls.closed.is_some()).then_some(())
        };
        if self.wait(deadline, is_free)?.is_none() {
            fail!(
                DeadlineExceeded,
                "an earlier request that timed out kept one of its tensors until the timeout"
            );
        }
        Ok(())
    }

    /// Does all that can be done without blocking.
    pub fn progress(&self) -> Result<()> {
        self.check_own()?;
        if let Some(poller) = self.poller.get() {
            poller.silence();
        }
        self.flush();
        let calls = self.read_without_waiting(self.calls.lock(), false);
        let closed = calls.closed.clone();
        self.announce(calls);
        closed.map_or(Ok(()), Err)
    }

    fn sleep<'a>(
        &'a self,
        mut calls: Guard<'a, Calls>,
        until: Option<Instant>,
    ) -> Guard<'a, Calls> {
        let backlog = self.flush();
        if let Some(mut inbox) = self.inbox.try_lock() {
            let had_several = calls.has_several();
            drop(calls);
            // A blocking read would also be woken when the daemon takes the request.
            self.poll(if backlog { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN }, until);
            let result = inbox.read(self.socket.as_fd(), &self.calls).map(drop);
            drop(inbox);
            calls = self.calls.lock();
            let for_others = had_several || calls.has_several();
            self.after_reading(&mut calls, result, for_others);
        } else if backlog {
            // The reader may be asleep since before there was a backlog.
            drop(calls);
            self.poll(PollFlags::OUT, until);
            calls = self.calls.lock();
        } else {
            calls.sleepers += 1;
            let left = until.map_or(Duration::MAX, |until| until.duration_since(Instant::now()));
            calls =
                self.changed.wait_timeout(calls, left).unwrap_or_else(PoisonError::into_inner).0;
            calls.sleepers -= 1;
        }
        calls
    }

    pub fn read_without_waiting<'a>(
        &'a self,
        mut calls: Guard<'a, Calls>,
        for_others: bool,
    ) -> Guard<'a, Calls> {
        let Some(mut inbox) = self.inbox.try_lock() else {
            calls.poller_was_turned_away = true;
            return calls;
        };
        drop(calls);
        let mut result = Ok(Fill::Partial);
        while result == Ok(Fill::Partial) {
            result = inbox.read(self.socket.as_fd(), &self.calls);
        }
        drop(inbox);
        let mut calls = self.calls.lock();
        self.after_reading(&mut calls, result.map(drop), for_others);
        calls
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
    pub fn announce(&self, mut calls: Guard<'_, Calls>) {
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
        if std::mem::take(&mut calls.has_news) && calls.sleepers > 0 {
            self.changed.notify_all();
        }
        let wakers = std::mem::take(&mut calls.to_wake);
        drop(calls);
        wakers.into_iter().for_each(|waker| waker.wake());
    }

    pub fn poll(&self, events: PollFlags, deadline: Option<Instant>) {
        let left = deadline.map(|deadline| timespec(deadline.duration_since(Instant::now())));
        // After a signal, the caller's loop comes back here.
        let _ = rustix::event::poll(&mut [PollFd::new(&self.socket, events)], left.as_ref());
    }
}
