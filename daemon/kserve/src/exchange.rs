//! Where an engine's thread leaves one request's answers for the task that waits for them.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use pillion_memory::Span;
use pillion_protocol::{Error, Result, error};
use pillion_runtime::completions::Completions;
use pillion_runtime::observe::Receipt;
use pillion_runtime::quota::{Account, Resource};
use pillion_runtime::request::{Answer, Control, Home, ResponseSink, Room, Ticket};
use pillion_tensor::{Tensor, memory_error};

use super::visitor::Visitor;

pub enum Event {
    Part(Vec<Tensor>),
    /// Each of the others is the last.
    Answer(Vec<Tensor>),
    End,
    Failed(Error),
}

pub struct Exchange {
    visitor: Arc<Visitor>,
    /// Its caller has no other way to learn when an engine has let go of its memory.
    waits_for_release: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// A stream's window bounds them.
    events: VecDeque<Event>,
    waker: Option<Waker>,
    reins: Option<Weak<dyn Control>>,
    is_in_flight: bool,
}

/// The waiting side. Dropping it cancels the request.
pub struct Flight(Arc<Exchange>);

impl Flight {
    pub fn new(visitor: &Arc<Visitor>, waits_for_release: bool) -> Self {
        Self(Arc::new(Exchange {
            visitor: visitor.clone(),
            waits_for_release,
            state: Mutex::default(),
        }))
    }

    pub fn exchange(&self) -> &Arc<Exchange> {
        &self.0
    }

    pub async fn next(&self) -> Event {
        poll_fn(|context| {
            let mut state = self.0.state.lock();
            let event = state.events.pop_front();
            state.waker = event.is_none().then(|| context.waker().clone());
            event.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// For a request that takes no stream.
    pub async fn answer(&self) -> Result<Vec<Tensor>> {
        match self.next().await {
            Event::Answer(outputs) => Ok(outputs),
            Event::Failed(error) => Err(error),
            Event::Part(_) | Event::End => Err(error!(ModelError, "the model gave a stream")),
        }
    }

    /// One part has been passed on.
    pub fn credit(&self) {
        Completions::scope(|done| self.task().map(|task| task.credit(1, done)));
    }

    fn task(&self) -> Option<Arc<dyn Control>> {
        self.0.state.lock().reins.clone()?.upgrade()
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        if self.0.state.lock().is_in_flight {
            let Visitor { gateway, id, .. } = &*self.0.visitor;
            Completions::scope(|done| {
                let reason = error!(Cancelled, "the caller has left");
                self.task().into_iter().for_each(|task| task.cancel(&reason, done));
                gateway.devices.cancel(*id, |request| request.is_from(&*self.0), done);
            });
        }
    }
}

impl Exchange {
    fn leave(&self, event: Event) {
        let mut state = self.state.lock();
        state.events.push_back(event);
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl ResponseSink for Exchange {
    fn admit(&self, ticket: Ticket) -> Result<()> {
        self.visitor.account.admit(ticket.private_bytes)?;
        self.state.lock().is_in_flight = true;
        self.visitor.gateway.traffic.lock().in_flight += 1;
        Ok(())
    }

    fn account(&self) -> Arc<Account> {
        self.visitor.account.clone()
    }

    fn report_failure(&self, _: Ticket, error: &Error, _: &mut Completions) {
        if !self.waits_for_release {
            self.leave(Event::Failed(error.clone()));
        }
    }

    fn make_room(&self, _: Ticket, room: Room<'_>) -> Result<(Span, Home)> {
        let holding = self.visitor.account.hold(&[(Resource::HeldBytes, room.size)])?;
        Ok((Span::private(room.size).map_err(memory_error)?.guarded_by(holding), Home::Given))
    }

    fn set_control(&self, _: Ticket, task: Weak<dyn Control>, _: &mut Completions) {
        self.state.lock().reins = Some(task);
    }

    fn take_part(&self, _: Ticket, mut part: Answer<'_>, _: &mut Completions) {
        self.leave(Event::Part(part.take_tensors().collect()));
    }

    fn answer(
        &self,
        ticket: Ticket,
        outcome: Result<Answer<'_>>,
        receipt: &Receipt,
        _: &mut Completions,
    ) {
        self.visitor.account.release(ticket.private_bytes);
        self.state.lock().is_in_flight = false;
        let mut traffic = self.visitor.gateway.traffic.lock();
        traffic.in_flight -= 1;
        traffic.tally.add(receipt);
        drop(traffic);
        self.leave(match outcome {
            Ok(answer) if answer.is_end => Event::End,
            Ok(mut answer) => Event::Answer(answer.take_tensors().collect()),
            Err(error) => Event::Failed(error),
        });
    }
}
