//! One run, and the identical requests that wait for it. It has no deadline or client of its own, so
//! it goes on for as long as any of them is left.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pillion_protocol::{BatchReason, Error, Result, Stats};
use pillion_scheduler::Urgency;
use pillion_tensor::Tensor;

use super::store::Store;
use crate::alarm::Alarm;
use crate::completions::Completions;
use crate::execute::Devices;
use crate::observe::Receipt;
use crate::quota::{Account, Claim};
use crate::request::{
    Answer, Control, Request, RequestBuilder, RequestKey, ResponseSink, Shared, Ticket,
};

/// What a cache shares with its flights.
pub(super) struct State {
    pub store: Store,
    pub flights: HashMap<blake3::Hash, Weak<SingleFlight>>,
    pub lookups: u64,
    pub misses: u64,
}

pub(super) struct SingleFlight {
    cache: Arc<Mutex<State>>,
    devices: Arc<Devices>,
    key: blake3::Hash,
    version: u64,
    /// That of the first request.
    urgency: Urgency,
    account: Arc<Account>,
    input_bytes: usize,
    _claim: Claim,
    waiting: Mutex<Waiting>,
}

#[derive(Default)]
struct Waiting {
    requests: Vec<(Arc<Waiter>, Shared)>,
    has_had_any: bool,
    /// It takes no more.
    is_over: bool,
    control: Option<Weak<dyn Control>>,
}

struct Waiter {
    flight: Weak<SingleFlight>,
    is_first: bool,
    _alarm: Option<Alarm>,
}

impl SingleFlight {
    pub fn new(
        cache: &Arc<Mutex<State>>,
        devices: &Arc<Devices>,
        (key, version): (blake3::Hash, u64),
        first: &Request,
        claim: Claim,
    ) -> Arc<Self> {
        Arc::new(Self {
            cache: cache.clone(),
            devices: devices.clone(),
            key,
            version,
            urgency: Urgency { deadline: None, ..first.urgency },
            account: first.account(),
            input_bytes: first.inputs.iter().map(|input| input.data.len()).sum(),
            _claim: claim,
            waiting: Mutex::default(),
        })
    }

    /// `None` if it is too late, or if the request would lose its priority.
    pub fn join(self: &Arc<Self>, request: &Shared) -> Option<Weak<dyn Control>> {
        let mut waiting = self.waiting.lock();
        if waiting.is_over || request.urgency.priority > self.urgency.priority {
            return None;
        }
        let waiter = Arc::new_cyclic(|this: &Weak<Waiter>| Waiter {
            flight: Arc::downgrade(self),
            is_first: !std::mem::replace(&mut waiting.has_had_any, true),
            _alarm: request.set_alarm(this.clone()),
        });
        let control: Weak<Waiter> = Arc::downgrade(&waiter);
        waiting.requests.push((waiter, request.clone()));
        Some(control)
    }

    /// Gives the request to run, which asks what `first` does.
    pub fn start(
        self: Arc<Self>,
        first: &Request,
        inputs: Vec<Tensor>,
        done: &mut Completions,
    ) -> Result<Shared> {
        let build = || {
            let signature = &first.signature;
            let mut builder = RequestBuilder::derived(signature);
            for (port, input) in signature.inputs.iter().zip(inputs) {
                builder.tensor(&port.name, input)?;
            }
            for asked in &first.outputs {
                builder.output(&signature.outputs[asked.index].name, None, None)?;
            }
            builder.parameters = first.parameters.clone();
            let ticket = Ticket { is_pinned: true, ..first.ticket.derive(0) };
            builder.finish(&self, ticket, self.urgency, 0, None)
        };
        build().inspect_err(|error| self.fail(error, done))
    }

    fn close(&self) -> Vec<(Arc<Waiter>, Shared)> {
        let mut waiting = self.waiting.lock();
        waiting.is_over = true;
        std::mem::take(&mut waiting.requests)
    }

    fn fail(&self, error: &Error, done: &mut Completions) {
        self.close().into_iter().for_each(|(_, request)| request.reject(error.clone(), done));
    }
}

impl ResponseSink for SingleFlight {
    fn account(&self) -> Arc<Account> {
        self.account.clone()
    }

    fn set_control(&self, _: Ticket, control: Weak<dyn Control>, _: &mut Completions) {
        self.waiting.lock().control = Some(control);
    }

    fn answer(
        &self,
        _: Ticket,
        outcome: Result<Answer<'_>>,
        receipt: &Receipt,
        done: &mut Completions,
    ) {
        let mut answer = match outcome {
            Ok(answer) => answer,
            Err(error) => return self.fail(&error, done),
        };
        let outputs: Arc<[_]> = answer.take_tensors().collect();
        self.cache.lock().store.keep(self.key, self.version, &outputs);
        answer.stats.bytes_copied += self.input_bytes as u64;
        for (waiter, request) in self.close() {
            match waiter.is_first {
                true => request.fill(
                    &*outputs,
                    answer.stats,
                    receipt.own_compute_us,
                    answer.steps.to_vec(),
                ),
                false => fill_from_cache(&request, &outputs, self.input_bytes),
            }
            request.finish(done);
        }
    }
}

impl Drop for SingleFlight {
    fn drop(&mut self) {
        let flights = &mut self.cache.lock().flights;
        if flights.get(&self.key).is_some_and(|flight| flight.strong_count() == 0) {
            flights.remove(&self.key);
        }
    }
}

impl Control for Waiter {
    fn cancel(self: Arc<Self>, reason: &Error, done: &mut Completions) {
        let Some(flight) = self.flight.upgrade() else { return };
        let mut waiting = flight.waiting.lock();
        let at = waiting.requests.iter().position(|(other, _)| Arc::ptr_eq(other, &self));
        let Some((_, request)) = at.map(|at| waiting.requests.remove(at)) else { return };
        let (is_empty, control) = (waiting.requests.is_empty(), waiting.control.clone());
        waiting.is_over = is_empty;
        drop(waiting);
        request.reject(reason.clone(), done);
        if is_empty {
            control.and_then(|it| it.upgrade()).into_iter().for_each(|it| it.cancel(reason, done));
            let connection = flight.urgency.owner.connection();
            flight.devices.cancel(connection, RequestKey::new(&*flight, None), done);
        }
    }
}

pub(super) fn fill_from_cache(request: &Request, outputs: &[Tensor], input_bytes: usize) {
    let mut stats = Stats::default();
    (stats.batch_reason, stats.bytes_copied) = (BatchReason::Cached, input_bytes as u64);
    request.fill(outputs, stats, 0.0, Vec::new());
}
