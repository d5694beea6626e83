//! How a connection is read: by whichever thread waits, for all the others.

use std::sync::{OnceLock, PoisonError};
use std::time::{Duration, Instant};

use pillion_memory::sync::Guard;
use pillion_protocol::{Fill, Result, fail};
use rustix::event::PollFlags;

use super::inbox::{Inbox, Transport};
use super::{Calls, Link};
use crate::Response;
use crate::loan::Loan;

/// How often a wait asks [`IS_INTERRUPTED`].
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

/// Set by a language whose signal handlers must run during a wait. It is called with no lock held.
pub(crate) static IS_INTERRUPTED: OnceLock<fn() -> bool> = OnceLock::new();

fn check_interrupt() -> Result<()> {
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
        let mut next_check = IS_INTERRUPTED.get().map(|_| Instant::now() + INTERRUPT_INTERVAL);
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
            if has_passed(next_check) {
                drop(calls);
                // A handler may have forked.
                check_interrupt().and(self.check_own())?;
                next_check = Some(Instant::now() + INTERRUPT_INTERVAL);
                continue;
            }
            let until = [calls.next_deadline(), limit, next_check].into_iter().flatten().min();
            self.announce(self.sleep(calls, until));
        }
        Ok(None)
    }

    /// Blocks while a request that its caller has given up on may write the memory of `loan`.
    #[cold]
    pub(super) fn await_memory(
        &self,
        loan: &Loan,
        deadline: Option<Instant>,
    ) -> Result<Guard<'_, Calls>> {
        if self.wait(deadline, |calls| (!calls.lingers_on(loan)).then_some(()))?.is_none() {
            fail!(
                DeadlineExceeded,
                "an earlier request that failed kept one of its tensors until the timeout"
            );
        }
        Ok(self.calls.lock())
    }

    /// The short way to the answer to prepared call `id`, which works if that is the ring's next
    /// frame and lists no outputs. It never sleeps, and leaves all else to [`Link::wait`].
    pub fn take_from_ring(&self, id: u64) -> Option<Response> {
        // An event loop sleeps on the socket, so its ring is always parked.
        if self.epoch.is_inherited() || self.notifier.poller.get().is_some() {
            return None;
        }
        let calls = self.calls.lock();
        let mut inbox = (!calls.is_settled(id)).then(|| self.inbox.try_lock())??;
        drop(calls);
        let stats = inbox.take_bare_reply(id);
        let mut calls = self.calls.lock();
        let response = stats.and_then(|stats| calls.finish(id, stats));
        self.stop_reading(inbox, &mut calls, false);
        self.announce(calls);
        response
    }

    /// Does all that can be done without blocking.
    pub fn progress(&self) -> Result<()> {
        self.check_own()?;
        if let Some(poller) = self.notifier.poller.get() {
            poller.reset();
        }
        let calls = self.read_without_waiting(self.calls.lock(), false);
        let closed = calls.closed.clone();
        self.announce(calls);
        // The descriptor stays readable for every event loop.
        closed.inspect(|_| self.notifier.wake()).map_or(Ok(()), Err)
    }

    /// Takes the next step towards sending the calls that are held.
    pub fn attend(&self) {
        self.announce(self.read_without_waiting(self.calls.lock(), true));
    }

    fn sleep<'a>(
        &'a self,
        mut calls: Guard<'a, Calls>,
        until: Option<Instant>,
    ) -> Guard<'a, Calls> {
        let Some(mut inbox) = self.inbox.try_lock() else {
            calls.sleepers += 1;
            let left = until.map_or(Duration::MAX, |until| until.duration_since(Instant::now()));
            calls =
                self.changed.wait_timeout(calls, left).unwrap_or_else(PoisonError::into_inner).0;
            calls.sleepers -= 1;
            return calls;
        };
        let had_several = calls.has_several();
        drop(calls);
        let health = match self.flush(&mut inbox) {
            Ok(_) if inbox.await_ring() => inbox.read(self, Transport::Ring).map(drop),
            Ok(backlog) => {
                let events = if backlog { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
                let current = inbox.connection.iter().map(|connection| (&**connection, events));
                let ending = inbox.ending.iter().map(|connection| (&**connection, PollFlags::IN));
                let until = [until, inbox.dialer.alarm, inbox.spins_at].into_iter().flatten().min();
                // A blocking read would also be woken when the daemon takes the request.
                self.notifier.sleep(current.chain(ending), until);
                inbox.read(self, Transport::Socket).map(drop)
            }
            Err(failure) => self.drain(&mut inbox).and(Err(failure)),
        };
        let calls = self.calls.lock();
        let for_others = had_several || calls.has_several();
        self.after_reading(inbox, calls, health, for_others)
    }

    pub(super) fn read_without_waiting<'a>(
        &'a self,
        mut calls: Guard<'a, Calls>,
        for_others: bool,
    ) -> Guard<'a, Calls> {
        let Some(mut inbox) = self.inbox.try_lock() else {
            calls.poller_was_turned_away = true;
            return calls;
        };
        drop(calls);
        let flushed = self.flush(&mut inbox);
        // A daemon that hangs up sends its last replies and its reason first.
        let health = self.drain(&mut inbox).and(flushed.map(drop));
        self.after_reading(inbox, self.calls.lock(), health, for_others)
    }

    /// Gives whether a backlog is left.
    fn flush(&self, inbox: &mut Inbox) -> Result<bool> {
        let Some(writer) = &mut self.outbox.lock().writer else { return Ok(false) };
        writer.take_ring().into_iter().for_each(|ring| inbox.attach(ring));
        writer.flush()
    }

    fn drain(&self, inbox: &mut Inbox) -> Result<()> {
        while inbox.read(self, Transport::Socket)? == Fill::Partial {}
        Ok(())
    }

    /// `for_others`: an event loop may have been waiting for what this thread read.
    fn after_reading<'a>(
        &self,
        mut inbox: Guard<'_, Inbox>,
        mut calls: Guard<'a, Calls>,
        health: Result<()>,
        for_others: bool,
    ) -> Guard<'a, Calls> {
        self.recover(&mut inbox, &mut calls, health);
        self.stop_reading(inbox, &mut calls, for_others);
        calls
    }

    fn stop_reading(&self, inbox: Guard<'_, Inbox>, calls: &mut Calls, for_others: bool) {
        drop(inbox);
        calls.has_news = true;
        let turned_away = std::mem::take(&mut calls.poller_was_turned_away);
        if let Some(poller) = self.notifier.poller.get().filter(|_| turned_away || for_others) {
            poller.wake();
        }
    }

    /// Expires calls, and wakes whoever has something to do after a change.
    pub(super) fn announce(&self, mut calls: Guard<'_, Calls>) {
        let mut expired = false;
        while let Some(id) = calls.expire_one() {
            self.withdraw(&mut calls, id);
            expired = true;
        }
        if let Some(poller) = self.notifier.poller.get() {
            let next = calls.next_deadline().into_iter().chain(calls.alarm).min();
            if calls.timer != next {
                calls.timer = next;
                poller.set_deadline(next);
            }
            if expired {
                poller.wake();
            }
        }
        if std::mem::take(&mut calls.has_news) && calls.sleepers > 0 {
            self.changed.notify_all();
        }
        if calls.to_wake.is_empty() {
            return;
        }
        let wakers = std::mem::take(&mut calls.to_wake);
        drop(calls);
        wakers.into_iter().for_each(|waker| waker.wake());
    }
}
