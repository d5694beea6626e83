//! Streams from a provider's generators. Each part is one task in the provider's queue, which a
//! stream joins only while its reader has room.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use pillion_protocol::{BatchReason, DType, Error, Result, Stats, body, error};
use pillion_tensor::{Copier, Tensor};

use super::channel::{Channel, Reply, TaskInfo};
use crate::alarm::Alarm;
use crate::completions::Completions;
use crate::execute::{Part, ProviderQueue, Worker};
use crate::request::{Control, Shared};

/// It lives until its request is answered, and its generator with it.
struct Stream {
    id: u64,
    /// Present if only this one's providers may have it.
    process: Option<u32>,
    state: Mutex<State>,
    _alarm: Option<Alarm>,
}

struct State {
    provider: Weak<StreamQueue>,
    credit: usize,
    /// Its request, while it has no credit.
    parked: Option<Shared>,
    queued: Instant,
    has_generator: bool,
    failure: Option<Error>,
}

/// One provider's streams. Each must stay with the provider that has its generator.
pub(super) struct StreamQueue {
    pub queue: ProviderQueue,
    channel: Arc<Channel>,
    streams: Mutex<BTreeMap<u64, Weak<Stream>>>,
}

/// The work of one provider's thread.
struct StreamWorker<F> {
    provider: Arc<StreamQueue>,
    on_loss: F,
}

/// Makes `request` a stream, which has no provider yet.
pub(super) fn open(request: &Shared, process: Option<u32>, done: &mut Completions) {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    let state = State {
        provider: Weak::new(),
        credit: request.ticket.window,
        parked: None,
        queued: request.urgency.arrived,
        has_generator: false,
        failure: None,
    };
    let stream = Arc::new_cyclic(|this: &Weak<Stream>| Stream {
        id: NEXT_ID.fetch_add(1, Relaxed),
        process,
        state: Mutex::new(state),
        _alarm: request.set_alarm(this.clone()),
    });
    request.set_control(Arc::<Stream>::downgrade(&stream), done);
    request.set_note(stream);
}

pub(super) fn process_of(request: &Shared) -> Option<u32> {
    request.note::<Stream>()?.process
}

impl Stream {
    /// Queues its request for the next task, or else parks or fails it.
    fn resume(&self, request: Shared, done: &mut Completions) {
        let mut state = self.state.lock();
        if state.failure.is_none() && state.credit == 0 {
            state.parked = Some(request);
            return;
        }
        if state.has_generator {
            state.queued = Instant::now();
        }
        let (failure, provider) = (state.failure.clone(), state.provider.upgrade());
        drop(state);
        match (failure, provider) {
            (Some(error), _) => request.reject(error, done),
            (None, Some(provider)) => provider.queue.submit_again(request, done),
            (None, None) => request.reject(interrupted(), done),
        }
    }

    fn unpark(&self, done: &mut Completions, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let parked = state.parked.take();
        drop(state);
        parked.into_iter().for_each(|request| self.resume(request, done));
    }
}

impl Control for Stream {
    fn credit(self: Arc<Self>, parts: usize, done: &mut Completions) {
        self.unpark(done, |state| state.credit += parts);
    }

    fn cancel(self: Arc<Self>, reason: &Error, done: &mut Completions) {
        self.unpark(done, |state| _ = state.failure.get_or_insert_with(|| reason.clone()));
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        let Some(provider) = state.provider.upgrade() else { return };
        provider.streams.lock().remove(&self.id);
        if state.has_generator {
            provider.channel.notify(|builder| {
                body!(builder, Cancel, CancelArgs { request: self.id, sequence: 0 })
            });
        }
    }
}

impl StreamQueue {
    pub fn new(queue: ProviderQueue, channel: &Arc<Channel>) -> Arc<Self> {
        Arc::new(Self { queue, channel: channel.clone(), streams: Mutex::default() })
    }

    /// `on_loss` is called if the provider goes, with a stream that another can still start.
    pub fn start(
        self: &Arc<Self>,
        on_loss: impl Fn(Option<Shared>, &mut Completions) + Send + 'static,
    ) -> Result<()> {
        self.queue.add_worker(StreamWorker { provider: self.clone(), on_loss })
    }

    pub fn add(self: &Arc<Self>, request: Shared, done: &mut Completions) {
        let Some(stream) = request.note::<Stream>() else { return request.finish(done) };
        stream.state.lock().provider = Arc::downgrade(self);
        self.streams.lock().insert(stream.id, Arc::downgrade(&stream));
        stream.resume(request, done);
    }

    pub fn len(&self) -> usize {
        self.streams.lock().len()
    }

    pub fn fail_all(&self, error: &Error, done: &mut Completions) {
        self.streams().for_each(|stream| stream.cancel(error, done));
    }

    pub fn fail_started(&self, done: &mut Completions) {
        let started = self.streams().filter(|stream| stream.state.lock().has_generator);
        started.for_each(|stream| stream.cancel(&interrupted(), done));
    }

    fn streams(&self) -> impl Iterator<Item = Arc<Stream>> + use<> {
        let all: Vec<_> = self.streams.lock().values().cloned().collect();
        all.into_iter().filter_map(|stream| stream.upgrade())
    }
}

impl<F: Fn(Option<Shared>, &mut Completions)> StreamWorker<F> {
    /// Gives whether the request is done with.
    fn run_task(&self, stream: &Stream, request: &Shared, done: &mut Completions) -> Result<bool> {
        let state = stream.state.lock();
        state.failure.clone().map_or(Ok(()), Err)?;
        let (resumes, queued) = (state.has_generator, state.queued);
        drop(state);
        let (inputs, copied) = if resumes { Default::default() } else { self.gather(request)? };
        let started = Instant::now();
        let own = std::slice::from_ref(&request.parameters);
        let parameters = if resumes || request.parameters.is_none() { &[] } else { own };
        let info = TaskInfo { stream: stream.id, resumes, rows: &[], parameters };
        let reply = self.provider.channel.run(&inputs, info);
        let mut stats = Stats::default();
        (stats.batch_size, stats.batch_reason) = (1, BatchReason::Unbatched);
        stats.queue_us = (started - queued).as_secs_f64() * 1e6;
        stats.compute_us = started.elapsed().as_secs_f64() * 1e6;
        stats.device = self.provider.channel.gpu.map(|gpu| gpu.description().ordinal as u32);
        stream.state.lock().has_generator = matches!(reply, Reply::Outputs(_));
        let outputs = match reply {
            Reply::Outputs(outputs) => outputs,
            Reply::End => {
                request.end_stream();
                return Ok(true);
            }
            Reply::Failed(error) => return Err(error),
            Reply::Lost(error) => {
                (self.on_loss)(None, done);
                return Err(error);
            }
            Reply::NotStarted => {
                (self.on_loss)((!resumes).then(|| request.clone()), done);
                return if resumes { Err(interrupted()) } else { Ok(true) };
            }
        };
        let asked = request.outputs.iter().map(|asked| &outputs[asked.index]);
        stats.bytes_copied = (copied + request.deliver_all(asked)?) as u64;
        request.record_whole(stats, stats.compute_us, Vec::new());
        stream.state.lock().credit -= 1;
        if !request.has_failed() {
            request.send_part(done);
        }
        Ok(request.has_failed())
    }

    /// With the bytes copied.
    fn gather(&self, request: &Shared) -> Result<(Vec<Tensor>, usize)> {
        let mut copied = 0;
        let inputs = Copier::with(|copier| {
            let bring = |input: &Tensor| {
                let on_device =
                    self.provider.channel.gpu.is_some() && input.layout.dtype != DType::Bytes;
                let data = self.provider.channel.make_room(on_device, input.data.len())?;
                let copy = Tensor { layout: input.layout.clone(), data };
                copied += copier.copy(&copy, input)?;
                Ok(copy)
            };
            request.inputs.iter().map(bring).collect()
        })?;
        request.check_intact().map(|()| (inputs, copied))
    }
}

impl<F: Fn(Option<Shared>, &mut Completions)> Worker for StreamWorker<F> {
    fn run(&mut self, parts: &mut Vec<Part>, _: BatchReason, _: &dyn Fn(), done: &mut Completions) {
        for Part { request, .. } in parts.drain(..) {
            let stream = request.note::<Stream>().expect("each has been through `open`");
            let outcome = self.run_task(&stream, &request, done);
            self.provider.channel.release_inputs();
            match outcome {
                Ok(false) => stream.resume(request, done),
                Ok(true) => request.finish(done),
                Err(error) => request.reject(error, done),
            }
        }
    }
}

fn interrupted() -> Error {
    error!(Unavailable, "its provider ended in the middle of the stream")
}
