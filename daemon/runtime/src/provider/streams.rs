//! Streams from a provider's generators. Each part is one turn in the provider's queue, which a
//! stream joins only while its reader has room.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use pillion_protocol::{BatchReason, DType, Error, Result, Stats, body, error};
use pillion_tensor::{Copier, Tensor};

use super::channel::{Reply, Turn};
use super::pool::{Member, ProviderPool};
use crate::execute::{Alarm, Part, Worker};
use crate::request::{Shared, Steered};

/// It lives until its request is answered, and its generator with it.
struct Stream {
    id: u64,
    state: Mutex<State>,
    _alarm: Option<Alarm>,
}

struct State {
    member: Weak<Member>,
    credit: usize,
    /// Its request, while it has no credit.
    parked: Option<Shared>,
    queued: Instant,
    has_generator: bool,
    failure: Option<Error>,
}

/// One provider's streams.
#[derive(Default)]
pub(super) struct Roster(Mutex<BTreeMap<u64, Weak<Stream>>>);

/// The work of one provider's thread.
pub(super) struct Turns {
    crew: Arc<ProviderPool>,
    member: Arc<Member>,
    served: Vec<Shared>,
}

pub(super) fn open(crew: &ProviderPool, request: Shared) {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    let state = State {
        member: Weak::new(),
        credit: request.ticket.window,
        parked: None,
        queued: request.urgency.arrived,
        has_generator: false,
        failure: None,
    };
    let stream = Arc::new_cyclic(|this: &Weak<Stream>| Stream {
        id: NEXT_ID.fetch_add(1, Relaxed),
        state: Mutex::new(state),
        _alarm: crew.devices.set_alarm(&request, this.clone()),
    });
    request.be_steered_by(Arc::<Stream>::downgrade(&stream));
    request.set_note(stream);
    crew.assign(request);
}

pub(super) fn move_to(member: &Arc<Member>, request: Shared) {
    let Some(stream) = request.note::<Stream>() else { return };
    stream.state.lock().member = Arc::downgrade(member);
    member.roster.0.lock().insert(stream.id, Arc::downgrade(&stream));
    stream.go_on(request);
}

impl Stream {
    /// Queues its request for the next turn, or else parks or fails it.
    fn go_on(&self, request: Shared) {
        let mut state = self.state.lock();
        if state.failure.is_none() && state.credit == 0 {
            state.parked = Some(request);
            return;
        }
        if state.has_generator {
            state.queued = Instant::now();
        }
        let (failure, member) = (state.failure.clone(), state.member.upgrade());
        drop(state);
        match (failure, member.as_ref().and_then(|member| member.booth.as_ref())) {
            (Some(error), _) => request.fail(error),
            (None, Some(booth)) => booth.submit_again(request),
            (None, None) => request.fail(interrupted()),
        }
    }

    fn unpark(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let parked = state.parked.take();
        drop(state);
        parked.into_iter().for_each(|request| self.go_on(request));
    }
}

impl Steered for Stream {
    fn credit(self: Arc<Self>, parts: usize) {
        self.unpark(|state| state.credit += parts);
    }

    fn cancel(self: Arc<Self>, reason: Error) {
        self.unpark(|state| _ = state.failure.get_or_insert(reason));
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        let Some(member) = state.member.upgrade() else { return };
        member.roster.0.lock().remove(&self.id);
        if state.has_generator {
            member.channel.tell(|builder| body!(builder, Cancel, CancelArgs { request: self.id }));
        }
    }
}

impl Roster {
    pub fn len(&self) -> usize {
        self.0.lock().len()
    }

    pub fn fail_all(&self, error: &Error) {
        self.streams().for_each(|stream| stream.cancel(error.clone()));
    }

    pub fn fail_started(&self, error: &Error) {
        let started = self.streams().filter(|stream| stream.state.lock().has_generator);
        started.for_each(|stream| stream.cancel(error.clone()));
    }

    fn streams(&self) -> impl Iterator<Item = Arc<Stream>> + use<> {
        let all: Vec<_> = self.0.lock().values().cloned().collect();
        all.into_iter().filter_map(|stream| stream.upgrade())
    }
}

impl Turns {
    pub fn new(crew: Arc<ProviderPool>, member: Arc<Member>) -> Self {
        Self { crew, member, served: Vec::new() }
    }

    /// Gives whether the request is done with.
    fn take_turn(&self, stream: &Stream, request: &Shared) -> Result<bool> {
        let state = stream.state.lock();
        state.failure.clone().map_or(Ok(()), Err)?;
        let (resumes, queued) = (state.has_generator, state.queued);
        drop(state);
        let (inputs, copied) = if resumes { Default::default() } else { self.gather(request)? };
        let started = Instant::now();
        let own = std::slice::from_ref(&request.parameters);
        let parameters = if resumes || request.parameters.is_none() { &[] } else { own };
        let turn = Turn { stream: stream.id, resumes, rows: &[], parameters };
        let reply = self.member.channel.run(&inputs, turn);
        let mut stats = Stats::default();
        (stats.batch_size, stats.batch_reason) = (1, BatchReason::Unbatched);
        stats.queue_us = (started - queued).as_secs_f64() * 1e6;
        stats.compute_us = started.elapsed().as_secs_f64() * 1e6;
        stats.device = self.crew.gpu.map(|gpu| gpu.description().ordinal as u32);
        stream.state.lock().has_generator = matches!(reply, Reply::Outputs(_));
        let outputs = match reply {
            Reply::Outputs(outputs) => outputs,
            Reply::End => {
                request.end_stream();
                return Ok(true);
            }
            Reply::Failed(error) => return Err(error),
            Reply::Lost(error) => {
                self.crew.remove(&self.member);
                return Err(error);
            }
            Reply::NotStarted => {
                self.crew.remove(&self.member);
                if resumes {
                    return Err(interrupted());
                }
                self.crew.assign(request.clone());
                return Ok(true);
            }
        };
        let asked = request.outputs.iter().map(|asked| &outputs[asked.index]);
        stats.bytes_copied = (copied + request.deliver_all(asked)?) as u64;
        request.record_whole(stats, stats.compute_us, Vec::new());
        stream.state.lock().credit -= 1;
        if !request.has_failed() {
            request.send_part();
        }
        Ok(request.has_failed())
    }

    /// With the bytes copied.
    fn gather(&self, request: &Shared) -> Result<(Vec<Tensor>, usize)> {
        let mut copied = 0;
        let inputs = Copier::with(|copier| {
            let bring = |input: &Tensor| {
                let on_device = self.crew.gpu.is_some() && input.layout.dtype != DType::Bytes;
                let data = self.member.channel.make_room(on_device, input.data.len())?;
                let copy = Tensor { layout: input.layout.clone(), data };
                copied += copier.copy(&copy, input)?;
                Ok(copy)
            };
            request.inputs.iter().map(bring).collect()
        })?;
        request.check_intact().map(|()| (inputs, copied))
    }
}

impl Worker for Turns {
    fn run(&mut self, parts: &mut Vec<Part>, _: BatchReason, _: &dyn Fn()) {
        for Part { request, .. } in parts.drain(..) {
            let Some(stream) = request.note::<Stream>() else { continue };
            let outcome = self.take_turn(&stream, &request);
            self.member.channel.rest();
            match outcome {
                Ok(false) => stream.go_on(request),
                outcome => {
                    outcome.err().into_iter().for_each(|error| request.fail(error));
                    self.served.push(request);
                }
            }
        }
    }

    fn served(&mut self) -> &mut Vec<Shared> {
        &mut self.served
    }
}

pub(super) fn interrupted() -> Error {
    error!(Unavailable, "its provider ended in the middle of the stream")
}
