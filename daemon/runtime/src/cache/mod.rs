//! Keeps a model's answers by the hash of their inputs, and runs identical requests once.

mod single_flight;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use bytesize::ByteSize;
use lru::LruCache;
use parking_lot::Mutex;
use pillion_protocol::{BatchReason, Result, Stats};
use pillion_tensor::{Tensor, memory_error};

use self::single_flight::SingleFlight;
use crate::endpoint::{Endpoint, Noted};
use crate::execute::Devices;
use crate::quota::Resource;
use crate::request::{Request, Shared, StepTally};

/// What each kept tensor takes beside its bytes, and each entry.
const OVERHEAD: usize = 512;

pub struct Cache {
    capacity: usize,
    devices: Arc<Devices>,
    state: Mutex<State>,
}

struct State {
    /// The newest version of the model that has been seen.
    version: u64,
    /// Each with its outputs in the order asked for, in private memory.
    entries: LruCache<blake3::Hash, Arc<[Tensor]>>,
    bytes: usize,
    lookups: u64,
    misses: u64,
    flights: HashMap<blake3::Hash, Weak<SingleFlight>>,
}

impl Cache {
    pub fn new(size: Option<ByteSize>, devices: &Arc<Devices>) -> Option<Arc<Self>> {
        let capacity = size.map(|size| size.0 as usize).filter(|&size| size > 0)?;
        let state = State {
            version: 0,
            entries: LruCache::unbounded(),
            bytes: 0,
            lookups: 0,
            misses: 0,
            flights: HashMap::new(),
        };
        Some(Arc::new(Self { capacity, devices: devices.clone(), state: Mutex::new(state) }))
    }

    pub fn bytes(&self) -> usize {
        self.state.lock().bytes
    }

    pub fn hits_and_misses(&self) -> (u64, u64) {
        let state = self.state.lock();
        (state.lookups - state.misses, state.misses)
    }

    /// Empties it, if this version is newer than that of its answers.
    pub fn renew(&self, version: u64) {
        let state = &mut *self.state.lock();
        if version > state.version {
            (state.version, state.bytes) = (version, 0);
            state.entries.clear();
        }
    }

    /// In place of [`Endpoint::submit`], for a model that does not stream.
    pub fn submit(self: &Arc<Self>, request: Shared, model: &dyn Endpoint, noted: Noted<'_>) {
        let size: usize = request.inputs.iter().map(|input| input.data.len()).sum();
        // This thread reads other clients' requests, so it must not wait for a GPU.
        if request.gpu().is_some() || size > self.capacity {
            return model.submit(request, noted);
        }
        match self.look_up(&request, size, model) {
            Ok(run) => {
                drop(request);
                run.into_iter().for_each(|run| model.submit(run, noted));
            }
            Err(error) => request.fail(error),
        }
    }

    /// Gives a request to run in its place, unless it has been answered or waits for another.
    fn look_up(
        self: &Arc<Self>,
        request: &Shared,
        size: usize,
        model: &dyn Endpoint,
    ) -> Result<Option<Shared>> {
        let claim = request.account().claim(Resource::HeldBytes, size)?;
        // The client can change its memory, so the hash and the run both read this copy.
        let private = |input: &Tensor| {
            Ok(Tensor { data: input.data.to_private().map_err(memory_error)?, ..input.clone() })
        };
        let inputs: Vec<_> = request.inputs.iter().map(private).collect::<Result<_>>()?;
        request.check_intact()?;
        let version = model.version();
        let key = key(version, request, &inputs)?;

        self.renew(version);
        let mut state = self.state.lock();
        state.lookups += 1;
        if let Some(outputs) = state.entries.get(&key).cloned() {
            drop(state);
            fill(request, &outputs, cached(size), 0.0, Vec::new());
            return Ok(None);
        }
        // Both outlive the lock, since dropping a flight takes it.
        let under_way = state.flights.get(&key).and_then(Weak::upgrade);
        let joined = under_way.as_ref().and_then(|flight| flight.board(request));
        let flight =
            joined.is_none().then(|| SingleFlight::new(self, key, version, request, claim));
        state.misses += u64::from(flight.is_some());
        let first = flight.as_ref().and_then(|flight| flight.board(request));
        // A `latest_only` request may be dropped for the next, and nobody else's should be with it.
        if let Some(flight) = flight.as_ref().filter(|_| request.urgency.stream.is_none()) {
            state.flights.insert(key, Arc::downgrade(flight));
        }
        drop(state);
        joined.or(first).into_iter().for_each(|passenger| request.be_steered_by(passenger));
        flight.map(|flight| flight.take_off(request, inputs)).transpose()
    }

    fn keep(&self, key: blake3::Hash, version: u64, outputs: &Arc<[Tensor]>) {
        let (state, size) = (&mut *self.state.lock(), size_of(outputs));
        if version != state.version || size > self.capacity {
            return;
        }
        state.bytes += size;
        state.bytes -= state.entries.put(key, outputs.clone()).map_or(0, |old| size_of(&old));
        while state.bytes > self.capacity
            && let Some((_, oldest)) = state.entries.pop_lru()
        {
            state.bytes -= size_of(&oldest);
        }
    }

    /// After a flight is dropped.
    fn tidy(&self, key: &blake3::Hash) {
        let flights = &mut self.state.lock().flights;
        if flights.get(key).is_some_and(|flight| flight.strong_count() == 0) {
            flights.remove(key);
        }
    }
}

/// Every list is preceded by its length, so no two requests give the hash the same bytes.
fn key(version: u64, request: &Request, inputs: &[Tensor]) -> Result<blake3::Hash> {
    let (mut hasher, mut buffer) = (blake3::Hasher::new(), [0; 16 << 10]);
    let outputs = request.outputs.iter().map(|asked| asked.index);
    let head = [version as usize, request.outputs.len()].into_iter().chain(outputs);
    head.for_each(|number| _ = hasher.update(&number.to_le_bytes()));
    let parameters = request.parameters.as_deref().unwrap_or_default();
    hasher.update(&parameters.len().to_le_bytes()).update(parameters.as_bytes());
    for Tensor { layout, data } in inputs {
        let head = [layout.dtype as usize, data.len(), layout.shape.len()];
        head.iter()
            .chain(&layout.shape)
            .for_each(|number| _ = hasher.update(&number.to_le_bytes()));
        for start in (0..data.len()).step_by(buffer.len()) {
            let len = buffer.len().min(data.len() - start);
            data.read(start, &mut buffer[..len]).map_err(memory_error)?;
            hasher.update(&buffer[..len]);
        }
    }
    Ok(hasher.finalize())
}

fn size_of(outputs: &[Tensor]) -> usize {
    OVERHEAD + outputs.iter().map(|output| output.data.len() + OVERHEAD).sum::<usize>()
}

/// Of a request with so many bytes of inputs.
fn cached(bytes: usize) -> Stats {
    let mut stats = Stats::default();
    (stats.batch_reason, stats.bytes_copied) = (BatchReason::Cached, bytes as u64);
    stats
}

fn fill(
    request: &Request,
    outputs: &[Tensor],
    mut stats: Stats,
    compute_us: f64,
    steps: Vec<StepTally>,
) {
    match request.deliver_all(outputs) {
        Ok(copied) => {
            stats.bytes_copied += copied as u64;
            request.record_whole(stats, compute_us, steps);
        }
        Err(error) => request.fail(error),
    }
}
