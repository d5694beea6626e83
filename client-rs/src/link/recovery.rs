//! Ends a connection that has failed, and makes the next one when a call needs it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use pillion_protocol::{Error, Result, error};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown};

use super::inbox::Inbox;
use super::writer::Writer;
use super::{Calls, Connection, HELLO, Link};

impl Link {
    /// Follows each read. An error in `health` ends the connection.
    pub(super) fn recover(&self, inbox: &mut Inbox, calls: &mut Calls, mut health: Result<()>) {
        // After `close`, the end of the stream is our own doing and says nothing of the daemon.
        if calls.closed.is_some() {
            return;
        }
        if inbox.connection.is_some() && !inbox.is_greeted {
            health = health.and_then(|()| inbox.dialer.check_greeting_time());
        }
        if let Err(cause) = health {
            self.end_connection(inbox, calls, cause);
        }
        if !inbox.ending.is_empty() {
            self.release_ended(inbox, calls);
        }
        if inbox.connection.is_none() {
            self.reconnect(inbox);
            self.settle_unsent(calls);
        }
        calls.alarm = inbox.dialer.alarm;
    }

    fn end_connection(&self, inbox: &mut Inbox, calls: &mut Calls, cause: Error) {
        let Some(connection) = inbox.connection.take() else { return };
        // A daemon that is still there sees us leave, and closes its side once it has let go.
        let _ = net::shutdown(&connection.socket, Shutdown::Write);
        if let Some(poller) = self.notifier.poller.get() {
            poller.watch_for_room(connection.socket.as_fd(), false);
        }
        let error = error!(Unavailable, "{}; the next call reconnects", cause.message());
        let mut outbox = self.outbox.lock();
        let sent: Vec<_> = calls.posted().filter(|&id| outbox.has_sent(id)).collect();
        outbox.note_loss(&error);
        if inbox.is_greeted {
            inbox.dialer.note_loss();
        } else if let Err(refusal) = inbox.dialer.note_refusal(cause) {
            outbox.give_up(inbox.dialled_for, &refusal);
            inbox.dialer.stop();
        }
        drop(outbox);
        inbox.forget_connection();
        sent.into_iter().for_each(|id| calls.interrupt(id, connection.number, &error));
        inbox.ending.push(connection);
        self.notifier.wake();
    }

    /// Only the end of its stream shows that a daemon no longer touches what it was lent.
    fn release_ended(&self, inbox: &mut Inbox, calls: &mut Calls) {
        inbox.ending.retain(|connection| {
            let lent: Vec<_> = calls.lent_to(connection.number).collect();
            if !lent.is_empty() && !has_ended(&connection.socket) {
                return true;
            }
            lent.into_iter().for_each(|id| calls.release(id));
            self.notifier.unwatch(connection);
            self.notifier.wake();
            false
        });
    }

    fn reconnect(&self, inbox: &mut Inbox) {
        let mut outbox = self.outbox.lock();
        let Some(last_call) = outbox.last_held() else { return inbox.dialer.stop() };
        inbox.dialled_for = last_call;
        match self.dial(inbox) {
            Ok(writer) => outbox.writer = writer,
            Err(error) => {
                outbox.give_up(last_call, &error);
                inbox.dialer.stop();
            }
        }
    }

    /// `None` if it is too early to tell.
    fn dial(&self, inbox: &mut Inbox) -> Result<Option<Writer>> {
        let Some(socket) = inbox.dialer.dial()? else { return Ok(None) };
        let connection = Arc::new(Connection { socket, number: self.new_id() });
        self.notifier.watch(&connection)?;
        let mut writer =
            Writer::new(connection.clone(), self.returns.clone(), self.notifier.clone());
        // A daemon that has hung up already says why, which the next read finds.
        let said = writer.send(HELLO, None, |builder, _| inbox.dialer.hello(builder));
        writer.failure = said.err();
        inbox.connection = Some(connection);
        Ok(Some(writer))
    }
}

/// Throws away whatever comes before the end.
fn has_ended(socket: &OwnedFd) -> bool {
    loop {
        match net::recv(socket, &mut [0_u8; 4096], RecvFlags::DONTWAIT) {
            Ok((0, _)) | Err(Errno::CONNRESET) => return true,
            Ok(_) | Err(Errno::INTR) => {}
            Err(_) => return false,
        }
    }
}
