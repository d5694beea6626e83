//! Turns the daemon's messages into replies for the calls that wait.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use pillion_memory::ring;
use pillion_memory::spin::{Cores, Spinner};
use pillion_protocol::{Fill, Frame, Receiver, Result, Stats, device, fail, wire};

use super::forecast::{Forecast, MARGIN};
use super::{Connection, Dialer, Granted, HELLO, Link, Reply};
use crate::buffer::Returns;
use crate::errors::broken;
use crate::response::Response;

/// Where there is news.
pub(super) enum Transport {
    Socket,
    Ring,
}

pub(super) struct Inbox {
    pub connection: Option<Arc<Connection>>,
    pub is_greeted: bool,
    /// Earlier connections whose daemon may still touch memory. Each has a call's slot.
    pub ending: Vec<Arc<Connection>>,
    pub dialer: Dialer,
    /// The last call that was held when the connection was opened.
    pub dialled_for: u64,
    /// When to wake up for an answer that is due.
    pub spins_at: Option<Instant>,
    forecast: Forecast,
    receiver: Receiver,
    /// Made with the first ring.
    spinner: Option<Spinner>,
    /// The wait that is under way has had its spin.
    has_spun: bool,
    granted: Granted,
}

impl Inbox {
    pub fn new(dialer: Dialer, returns: Returns) -> Self {
        Self {
            connection: None,
            is_greeted: false,
            ending: Vec::new(),
            dialer,
            dialled_for: 0,
            spins_at: None,
            forecast: Forecast::default(),
            receiver: Receiver::default(),
            spinner: None,
            has_spun: false,
            granted: Granted { regions: BTreeMap::new(), returns },
        }
    }

    pub fn forget_connection(&mut self) {
        (self.connection, self.is_greeted, self.receiver) = (None, false, Receiver::default());
        (self.spins_at, self.forecast) = (None, Forecast::default());
        self.granted.regions.clear();
    }

    #[cold]
    pub fn attach(&mut self, ring: ring::Reader) {
        self.receiver.attach(ring);
        self.spinner.get_or_insert_with(|| Spinner::new(Cores::available()));
    }

    /// Gives whether the ring has news, at once or after a short spin. If not, news will come
    /// through the socket.
    pub fn await_ring(&mut self) -> bool {
        let Self { receiver, spinner: Some(spinner), forecast, spins_at, has_spun, .. } = self
        else {
            return false;
        };
        let Some(ring) = receiver.ring() else { return false };
        let has_news = || ring.peek().is_some();
        let has_spun = std::mem::take(has_spun);
        if has_news() {
            return true;
        } else if forecast.is_known() {
            let now = Instant::now();
            if forecast.begin(now) {
                *spins_at = forecast.time_to_spin().filter(|_| spinner.is_worthwhile());
            }
            if spins_at.take_if(|time| *time <= now).is_some() {
                ring.watch();
                if spinner.spin_for(2 * MARGIN, |_| has_news()) {
                    return true;
                }
            }
        } else if !has_spun && spinner.is_worthwhile() {
            ring.watch();
            if spinner.spin(|_| has_news()) {
                return true;
            }
        }
        ring.park();
        has_news()
    }

    /// Waits as [`Inbox::await_ring`] does, for a reply to `id` that lists no outputs.
    pub fn take_bare_reply(&mut self, id: u64) -> Option<Stats> {
        self.has_spun = !self.await_ring();
        let stats = self.receiver.take_bare_reply(id)?;
        (self.spins_at, self.has_spun) = (None, false);
        self.forecast.note_answer(stats.replay.is_some(), Instant::now);
        Some(stats)
    }

    /// Reads once, and hands over every whole message. An error ends the connection.
    pub fn read(&mut self, link: &Link, transport: Transport) -> Result<Fill> {
        let Some(connection) = &self.connection else { return Ok(Fill::Drained) };
        let fill = match transport {
            Transport::Socket => self.receiver.fill(connection.socket.as_fd()),
            Transport::Ring => self.receiver.fill_for_ring(connection.socket.as_fd()),
        };
        let fill = fill.map_err(broken)?;
        // An event loop is asleep on the socket, whatever other threads do.
        if link.notifier.poller.get().is_some() {
            self.receiver.ring().into_iter().for_each(ring::Reader::park);
        }
        while let Some(frame) = self.receiver.next_frame().map_err(broken)? {
            let message = frame.message;
            match (message.id(), message.body_as_failure()) {
                // A failure that answers no call says why the daemon is hanging up.
                (0 | HELLO, Some(failure)) => return Err(failure.decode()),
                (0, _) => match message.body_as_swapped() {
                    Some(swap) => {
                        let seen = swap.seen().iter().flatten().collect();
                        link.outbox.lock().note_swap(swap.handle(), seen);
                    }
                    None => self.granted.update(frame, link, connection.number)?,
                },
                (HELLO, _) if message.more() => {}
                (HELLO, _) => {
                    self.is_greeted = true;
                    self.dialer.stop();
                    let mut calls = link.calls.lock();
                    link.outbox.lock().note_welcome();
                    link.settle_unsent(&mut calls);
                }
                _ => {
                    self.spins_at = None;
                    dispatch(frame, (&self.granted, &mut self.forecast), link, connection.number)?;
                }
            }
        }
        if fill == Fill::Closed {
            fail!(Unavailable, "the daemon closed the connection");
        }
        Ok(fill)
    }
}

fn dispatch(
    frame: Frame<'_>,
    (granted, forecast): (&Granted, &mut Forecast),
    link: &Link,
    connection: u64,
) -> Result<()> {
    let Frame { message, descriptor, .. } = frame;
    let id = message.id();
    let mut calls = link.calls.lock();
    let outcome = if let Some(reply) = message.body_as_infer_reply() {
        let lent = calls.loan(id).ok_or_else(|| broken("a reply answers no request"))?;
        let response = Response::decode(reply, lent, granted);
        forecast.note_answer(
            response.as_ref().is_ok_and(|it| it.stats().replay.is_some()),
            Instant::now,
        );
        match response {
            Ok(part) if message.more() => {
                calls.add_part(id, part);
                return Ok(());
            }
            outcome => outcome.map(Reply::Infer),
        }
    } else if let Some(failure) = message.body_as_failure() {
        if let Some(kept) = calls.loan(id).and_then(|loan| loan.kept.as_ref()) {
            // The failure may have been a refusal to keep it.
            link.outbox
                .lock()
                .writer
                .iter_mut()
                .for_each(|writer| _ = writer.kept.remove(&kept.id));
        }
        forecast.note_answer(false, Instant::now);
        Err(failure.decode())
    } else if let Some(info) = message.body_as_model_info() {
        Ok(Reply::Model(Box::new(info.decode()), connection))
    } else if let Some(status) = message.body_as_status() {
        Ok(Reply::Status(status.json().unwrap_or_default().to_owned()))
    } else if let Some(reply) = message.body_as_allocated_region() {
        let share = device::decode_share(
            reply.memory_as_ipc_memory(),
            reply.memory_as_virtual_memory(),
            descriptor,
        );
        share.map(|(_, share)| Reply::Allocated(share, connection))
    } else if let Some(socket) = descriptor.filter(|_| message.body_as_channel().is_some()) {
        Ok(Reply::Channel(socket))
    } else if message.more() {
        if let Some(text) = message.body_as_progress().as_ref().and_then(wire::Progress::text) {
            calls.report_progress(id, text);
        }
        return Ok(());
    } else {
        Ok(Reply::Done)
    };
    if calls.loan(id).is_some() {
        calls.settle(id, outcome);
        if !message.more() {
            calls.release(id);
        }
    } else if !message.more() {
        let name = message.body_as_model_info().map(|info| info.name());
        let answer = outcome.map(|_| name);
        link.outbox.lock().note_answer(id, answer);
        link.settle_unsent(&mut calls);
    }
    Ok(())
}
