//! One run, and the identical requests that wait for it. It has no deadline or caller of its own, so
//! it goes on for as long as any of them is left.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pillion_memory::Span;
use pillion_protocol::{Error, Result};
use pillion_scheduler::Urgency;
use pillion_tensor::{Tensor, memory_error};

use super::{Cache, cached, fill};
use crate::execute::Alarm;
use crate::observe::Receipt;
use crate::quota::{Account, Claim};
use crate::request::{
    Answer, Data, Home, Request, RequestBuilder, ResponseSink, Room, Shared, Steered, Ticket, later,
};

pub(super) struct SingleFlight {
    cache: Arc<Cache>,
    key: blake3::Hash,
    version: u64,
    /// That of the first request.
    urgency: Urgency,
    account: Arc<Account>,
    input_bytes: usize,
    _claim: Claim,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    passengers: Vec<(Arc<Passenger>, Shared)>,
    has_had_passengers: bool,
    /// It takes no further passengers.
    is_over: bool,
    task: Option<Weak<dyn Steered>>,
}

struct Passenger {
    flight: Weak<SingleFlight>,
    is_first: bool,
    _alarm: Option<Alarm>,
}

impl SingleFlight {
    pub fn new(
        cache: &Arc<Cache>,
        key: blake3::Hash,
        version: u64,
        first: &Request,
        claim: Claim,
    ) -> Arc<Self> {
        Arc::new(Self {
            cache: cache.clone(),
            key,
            version,
            urgency: Urgency { deadline: None, ..first.urgency },
            account: first.account(),
            input_bytes: first.inputs.iter().map(|input| input.data.len()).sum(),
            _claim: claim,
            state: Mutex::default(),
        })
    }

    /// `None` if it is too late, or if the request would lose its priority.
    pub fn board(self: &Arc<Self>, request: &Shared) -> Option<Weak<dyn Steered>> {
        let mut state = self.state.lock();
        if state.is_over || request.urgency.priority > self.urgency.priority {
            return None;
        }
        let passenger = Arc::new_cyclic(|this: &Weak<Passenger>| Passenger {
            flight: Arc::downgrade(self),
            is_first: !std::mem::replace(&mut state.has_had_passengers, true),
            _alarm: self.cache.devices.set_alarm(request, this.clone()),
        });
        let reins: Weak<Passenger> = Arc::downgrade(&passenger);
        state.passengers.push((passenger, request.clone()));
        Some(reins)
    }

    /// Gives the request to run, which asks what `first` does.
    pub fn take_off(self: Arc<Self>, first: &Request, inputs: Vec<Tensor>) -> Result<Shared> {
        let draft = || {
            let (signature, mut draft) =
                (&first.signature, RequestBuilder::derived(&first.signature));
            for (port, Tensor { layout, data }) in signature.inputs.iter().zip(inputs) {
                draft.input(&port.name, layout, Data::Shared(data))?;
            }
            for asked in &first.outputs {
                draft.output(&signature.outputs[asked.index].name, None, None)?;
            }
            draft.parameters = first.parameters.clone();
            let ticket = Ticket { is_pinned: true, ..first.ticket.derive(0) };
            draft.finish(&self, ticket, self.urgency, 0, None)
        };
        draft().inspect_err(|error| self.fail(error))
    }

    fn land(&self) -> Vec<(Arc<Passenger>, Shared)> {
        let mut state = self.state.lock();
        state.is_over = true;
        std::mem::take(&mut state.passengers)
    }

    fn fail(&self, error: &Error) {
        self.land().into_iter().for_each(|(_, request)| request.fail(error.clone()));
    }
}

impl ResponseSink for SingleFlight {
    fn account(&self) -> Arc<Account> {
        self.account.clone()
    }

    fn make_room(&self, _: Ticket, room: Room<'_>) -> Result<(Span, Home)> {
        Ok((Span::private(room.size).map_err(memory_error)?, Home::Given))
    }

    fn take_reins(&self, _: Ticket, task: Weak<dyn Steered>) {
        self.state.lock().task = Some(task);
    }

    fn answer(&self, _: Ticket, outcome: Result<Answer<'_>>, receipt: &Receipt) {
        let mut answer = match outcome {
            Ok(answer) => answer,
            Err(error) => return self.fail(&error),
        };
        let outputs: Arc<[_]> = answer.take_tensors().collect();
        self.cache.keep(self.key, self.version, &outputs);
        for (passenger, request) in self.land() {
            if passenger.is_first {
                let mut stats = answer.stats;
                stats.bytes_copied += self.input_bytes as u64;
                fill(&request, &outputs, stats, receipt.own_compute_us, answer.steps.to_vec());
            } else {
                fill(&request, &outputs, cached(self.input_bytes), 0.0, Vec::new());
            }
        }
    }
}

impl Drop for SingleFlight {
    fn drop(&mut self) {
        self.cache.tidy(&self.key);
    }
}

impl Steered for Passenger {
    fn cancel(self: Arc<Self>, reason: Error) {
        let Some(flight) = self.flight.upgrade() else { return };
        let _hold = later::hold();
        let mut state = flight.state.lock();
        let at = state.passengers.iter().position(|(other, _)| Arc::ptr_eq(other, &self));
        let Some((_, request)) = at.map(|at| state.passengers.remove(at)) else { return };
        let (is_empty, task) = (state.passengers.is_empty(), state.task.clone());
        state.is_over = is_empty;
        drop(state);
        request.fail(reason.clone());
        if is_empty {
            task.and_then(|task| task.upgrade())
                .into_iter()
                .for_each(|it| it.cancel(reason.clone()));
            let connection = flight.urgency.owner.connection();
            flight.cache.devices.cancel(connection, |request| request.is_from(&*flight));
        }
    }
}
