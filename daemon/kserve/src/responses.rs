//! Where an engine's thread leaves one request's answers for the task that waits for them.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pillion_memory::Span;
use pillion_protocol::{Error, Result, error};
use pillion_runtime::completions::Completions;
use pillion_runtime::observe::Receipt;
use pillion_runtime::quota::Account;
use pillion_runtime::request::{Answer, Control, Home, RequestKey, ResponseSink, Room, Ticket};
use pillion_tensor::Tensor;
use tokio::sync::mpsc;

use crate::client::Client;

pub enum Event {
    Part(Vec<Tensor>),
    /// Each of the others is the last.
    Answer(Vec<Tensor>),
    End,
    Failed(Error),
}

pub struct Sink {
    client: Arc<Client>,
    /// Its caller has no other way to learn when an engine has let go of its memory.
    waits_for_release: bool,
    /// A stream's window bounds them.
    events: mpsc::UnboundedSender<Event>,
    control: Mutex<Option<Weak<dyn Control>>>,
    is_in_flight: AtomicBool,
}

/// The waiting side. Dropping it cancels the request.
pub struct Responses {
    sink: Arc<Sink>,
    events: mpsc::UnboundedReceiver<Event>,
}

impl Responses {
    pub fn new(client: &Arc<Client>, waits_for_release: bool) -> Self {
        let ((events, receiver), (control, is_in_flight)) =
            (mpsc::unbounded_channel(), Default::default());
        let sink =
            Sink { client: client.clone(), waits_for_release, events, control, is_in_flight };
        Self { sink: Arc::new(sink), events: receiver }
    }

    pub fn sink(&self) -> &Arc<Sink> {
        &self.sink
    }

    pub async fn next(&mut self) -> Event {
        self.events.recv().await.expect("the sink holds the sender")
    }

    /// For a request that takes no stream.
    pub async fn answer(&mut self) -> Result<Vec<Tensor>> {
        match self.next().await {
            Event::Answer(outputs) => Ok(outputs),
            Event::Failed(error) => Err(error),
            Event::Part(_) | Event::End => Err(error!(ModelError, "the model gave a stream")),
        }
    }

    /// One part has been passed on.
    pub fn credit(&self) {
        Completions::scope(|done| self.control().map(|control| control.credit(1, done)));
    }

    fn control(&self) -> Option<Arc<dyn Control>> {
        self.sink.control.lock().clone()?.upgrade()
    }
}

impl Drop for Responses {
    fn drop(&mut self) {
        if self.sink.is_in_flight.load(SeqCst) {
            let Client { traffic, id, .. } = &*self.sink.client;
            Completions::scope(|done| {
                let reason = error!(Cancelled, "the caller has left");
                self.control().into_iter().for_each(|control| control.cancel(&reason, done));
                traffic.devices.cancel(*id, RequestKey::new(&*self.sink, None), done);
            });
        }
    }
}

impl ResponseSink for Sink {
    fn admit(&self, ticket: Ticket) -> Result<()> {
        self.client.account.admit(ticket.private_bytes)?;
        self.is_in_flight.store(true, SeqCst);
        self.client.traffic.totals.lock().in_flight += 1;
        Ok(())
    }

    fn account(&self) -> Arc<Account> {
        self.client.account.clone()
    }

    fn report_failure(&self, _: Ticket, error: &Error, _: &mut Completions) {
        if !self.waits_for_release {
            _ = self.events.send(Event::Failed(error.clone()));
        }
    }

    fn make_room(&self, _: Ticket, room: Room<'_>) -> Result<(Span, Home)> {
        Ok((self.client.account.allocate(room.size)?, Home::Given))
    }

    fn set_control(&self, _: Ticket, control: Weak<dyn Control>, _: &mut Completions) {
        *self.control.lock() = Some(control);
    }

    fn take_part(&self, _: Ticket, mut part: Answer<'_>, _: &mut Completions) {
        _ = self.events.send(Event::Part(part.take_tensors().collect()));
    }

    fn answer(
        &self,
        ticket: Ticket,
        outcome: Result<Answer<'_>>,
        receipt: &Receipt,
        _: &mut Completions,
    ) {
        self.client.account.release(ticket.private_bytes);
        self.is_in_flight.store(false, SeqCst);
        let mut totals = self.client.traffic.totals.lock();
        totals.in_flight -= 1;
        totals.tally.add(receipt);
        drop(totals);
        _ = self.events.send(match outcome {
            Ok(answer) if answer.is_end => Event::End,
            Ok(mut answer) => Event::Answer(answer.take_tensors().collect()),
            Err(error) => Event::Failed(error),
        });
    }
}
