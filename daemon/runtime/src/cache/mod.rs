//! Keeps a model's answers by the hash of their inputs, and runs identical requests once.

mod single_flight;
mod store;

use std::sync::Arc;

use bytesize::ByteSize;
use parking_lot::Mutex;
use pillion_protocol::Result;
use pillion_tensor::{Tensor, memory_error};

use self::single_flight::{SingleFlight, State, fill_from_cache};
use crate::completions::Completions;
use crate::endpoint::Endpoint;
use crate::execute::Devices;
use crate::quota::Resource;
use crate::request::Shared;

pub struct Cache {
    capacity: usize,
    devices: Arc<Devices>,
    state: Arc<Mutex<State>>,
}

impl Cache {
    pub fn new(size: Option<ByteSize>, devices: &Arc<Devices>) -> Option<Arc<Self>> {
        let capacity = size.map(|size| size.0 as usize).filter(|&size| size > 0)?;
        let (store, (flights, lookups, misses)) = (store::Store::new(capacity), Default::default());
        let state = Arc::new(Mutex::new(State { store, flights, lookups, misses }));
        Some(Arc::new(Self { capacity, devices: devices.clone(), state }))
    }

    pub fn bytes(&self) -> usize {
        self.state.lock().store.bytes
    }

    pub fn hits_and_misses(&self) -> (u64, u64) {
        let state = self.state.lock();
        (state.lookups - state.misses, state.misses)
    }

    /// Empties it, if this version is newer than that of its answers.
    pub fn renew(&self, version: u64) {
        self.state.lock().store.renew(version);
    }

    /// Gives the request that `model` is to run, unless this one has been answered or waits for
    /// another. The model must not stream.
    pub fn filter(
        &self,
        request: Shared,
        model: &dyn Endpoint,
        done: &mut Completions,
    ) -> Option<Shared> {
        let size: usize = request.inputs.iter().map(|input| input.data.len()).sum();
        // This thread reads other clients' requests, so it must not wait for a GPU.
        if request.gpu().is_some() || size > self.capacity {
            return Some(request);
        }
        let run = self.look_up(&request, size, model.version(), done);
        let run = run.map_err(|error| request.fail(error));
        request.finish(done);
        run.ok()?
    }

    fn look_up(
        &self,
        request: &Shared,
        size: usize,
        version: u64,
        done: &mut Completions,
    ) -> Result<Option<Shared>> {
        let claim = request.account().claim(Resource::HeldBytes, size)?;
        // The client can change its memory, so the hash and the run both read this copy.
        let private = |input: &Tensor| {
            Ok(Tensor { data: input.data.to_private().map_err(memory_error)?, ..input.clone() })
        };
        let inputs: Vec<_> = request.inputs.iter().map(private).collect::<Result<_>>()?;
        request.check_intact()?;
        let key = store::key(version, request, &inputs)?;

        let mut state = self.state.lock();
        state.store.renew(version);
        state.lookups += 1;
        if let Some(outputs) = state.store.entries.get(&key).cloned() {
            drop(state);
            fill_from_cache(request, &outputs, size);
            return Ok(None);
        }
        // Both outlive the lock, since dropping a flight takes it.
        let under_way = state.flights.get(&key).and_then(|flight| flight.upgrade());
        let joined = under_way.as_ref().and_then(|flight| flight.join(request));
        let new = || SingleFlight::new(&self.state, &self.devices, (key, version), request, claim);
        let flight = joined.is_none().then(new);
        state.misses += u64::from(flight.is_some());
        let first = flight.as_ref().and_then(|flight| flight.join(request));
        // A `latest_only` request may be dropped for the next, and nobody else's should be with it.
        if let Some(flight) = flight.as_ref().filter(|_| request.urgency.stream.is_none()) {
            state.flights.insert(key, Arc::downgrade(flight));
        }
        drop(state);
        joined.or(first).into_iter().for_each(|waiter| request.set_control(waiter, done));
        flight.map(|flight| flight.start(request, inputs, done)).transpose()
    }
}
