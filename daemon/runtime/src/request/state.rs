//! What is known of a request, what has been done for it, and its answer.

use std::any::Any;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_memory::Span;
use pillion_memory::device::Gpu;
use pillion_protocol::{BatchReason, DType, Error, Fallback, Replay, Result, Stats, error};
use pillion_scheduler::Urgency;
use pillion_tensor::signature::{Port, Signature};
use pillion_tensor::{Copier, Tensor};

use super::checks::{self, Checked};
use super::pool::{Pool, RENEWED_BYTES};
use super::sink::{
    Answer, Asked, Control, Home, Placed, RequestKey, ResponseSink, StepTally, Ticket,
};
use crate::alarm::{self, Alarm};
use crate::completions::{Completion, Completions};
use crate::crash_record::Sender;
use crate::observe::{Meter, Receipt};
use crate::quota::Account;

/// A request with more inputs or outputs is not kept as a spare.
const SPARE_TENSORS: usize = 32;

pub type RequestPool = Pool<Spare>;

/// An answered request, which nothing else refers to.
pub struct Spare(pub(super) Arc<Request>);

pub struct Request {
    pub ticket: Ticket,
    pub urgency: Urgency,
    /// In the signature's order, as they came.
    pub inputs: Vec<Tensor>,
    /// For each input that is a private copy of shared memory, its index and that memory.
    pub(super) sources: Vec<(usize, Span)>,
    pub(super) checked: OnceLock<Checked>,
    pub outputs: Vec<Asked>,
    /// A JSON object, which only providers read.
    pub parameters: Option<Arc<str>>,
    pub(super) inline_limit: usize,
    pub signature: Arc<Signature>,
    pub(super) sink: Arc<dyn ResponseSink>,
    /// Where it goes once it is answered.
    pool: Option<Arc<RequestPool>>,
    is_owed: bool,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// One for each of `outputs`, and whether any real result is in it yet.
    pub placed: Vec<Option<(Placed, bool)>>,
    rows_left: usize,
    stats: Stats,
    /// Its rows' part of `stats.compute_us`.
    own_compute_us: f64,
    meter: Option<Arc<Meter>>,
    failure: Option<Error>,
    steps: Vec<StepTally>,
    /// Of outputs of byte strings, whose size is only known once all their rows are here.
    pub pieces: Vec<Piece>,
    /// It is a stream, and has given all of its parts.
    has_ended: bool,
    /// What its model keeps about it, until it is answered.
    note: Option<Arc<dyn Any + Send + Sync>>,
}

/// Some rows of an output of byte strings.
pub(super) struct Piece {
    pub at: usize,
    pub first_row: usize,
    pub rows: Tensor,
}

/// What one batch did for a request.
pub struct Served {
    /// `None` for all of it.
    pub rows: Option<usize>,
    pub batch_size: usize,
    pub reason: BatchReason,
    pub started: Instant,
    pub compute: Duration,
    pub bytes_copied: usize,
    pub fallback: Option<Fallback>,
    pub gpu: Option<Gpu>,
    pub replay: Option<Replay>,
}

impl Request {
    /// One that [`Request::begin`] has yet to fill in.
    pub(super) fn empty(
        signature: &Arc<Signature>,
        sink: Arc<dyn ResponseSink>,
        urgency: Urgency,
    ) -> Self {
        let (ticket, inputs, sources, checked, outputs, parameters) = Default::default();
        let (signature, (inline_limit, pool, is_owed, state)) =
            (signature.clone(), Default::default());
        Self {
            ticket,
            urgency,
            inputs,
            sources,
            checked,
            outputs,
            parameters,
            inline_limit,
            signature,
            sink,
            pool,
            is_owed,
            state,
        }
    }

    pub fn rows(&self) -> Option<usize> {
        self.signature.rows(self.inputs.iter().map(|input| &input.layout))
    }

    /// A request without rows counts as one.
    fn rows_to_serve(&self) -> usize {
        self.rows().unwrap_or(1).max(1)
    }

    /// The GPU that holds its largest input, or else a place for an output.
    pub fn gpu(&self) -> Option<Gpu> {
        let inputs =
            self.inputs.iter().map(|input| &input.data).filter(|data| data.gpu().is_some());
        let of_place = || self.outputs.iter().find_map(|asked| asked.place.as_ref()?.gpu());
        inputs.max_by_key(|data| data.len()).and_then(Span::gpu).or_else(of_place)
    }

    /// An input as an engine must see it.
    pub fn input(&self, index: usize) -> &Tensor {
        let fetched = self.checked.get().and_then(|checked| checked.fetched.get(index));
        fetched.unwrap_or(&self.inputs[index])
    }

    pub fn too_large(&self) -> Option<&str> {
        self.checked.get()?.too_large.as_deref()
    }

    pub fn is_checked(&self) -> bool {
        self.checked.get().is_some()
    }

    /// Starts the copies that [`Request::check_fetched`] needs, once `copier` has finished them.
    pub fn fetch(&self, copier: &mut Copier) -> Result<Vec<Tensor>> {
        let fetch = |(port, input): (&Port, &Tensor)| {
            if !checks::needs_fetching((port, input)) {
                return Ok(input.clone());
            }
            let copy = Tensor::zeros(input.layout.clone())?;
            let copied = copier.copy(&copy, input)?;
            self.state.lock().stats.bytes_copied += copied as u64;
            Ok(copy)
        };
        self.signature.inputs.iter().zip(&self.inputs).map(fetch).collect()
    }

    pub fn check_fetched(&self, fetched: Vec<Tensor>) -> Result<()> {
        let too_large = checks::check(&self.signature, &fetched)?;
        // Another piece of a split request may have been first.
        let _ = self.checked.set(Checked { fetched, too_large });
        Ok(())
    }

    /// The first failure stands.
    pub fn fail(&self, error: Error) {
        self.fail_first(error);
    }

    /// Gives whether this is its first failure.
    pub(super) fn fail_first(&self, error: Error) -> bool {
        let failure = &mut self.state.lock().failure;
        failure.is_none() && failure.replace(error).is_none()
    }

    pub fn count_in(&self, meter: &Arc<Meter>) {
        meter.note_request(self.urgency.arrived);
        let known = &mut self.state.lock().meter;
        if !known.as_ref().is_some_and(|known| Arc::ptr_eq(known, meter)) {
            *known = Some(meter.clone());
        }
    }

    pub fn key(&self) -> RequestKey {
        RequestKey::new(&*self.sink, Some(self.ticket.id))
    }

    /// For the memory that is held on its behalf.
    pub fn account(&self) -> Arc<Account> {
        self.sink.account()
    }

    /// For a model that keeps it outside any queue, where its sink could not reach it.
    pub fn set_control(&self, control: Weak<dyn Control>, done: &mut Completions) {
        self.sink.set_control(self.ticket, control, done);
    }

    /// Keeps its deadline while it waits outside any queue.
    pub fn set_alarm(&self, control: Weak<dyn Control>) -> Option<Alarm> {
        Some(Alarm::at(self.urgency.deadline?, move |done| {
            let late = error!(DeadlineExceeded, "the timeout passed while it waited");
            control.upgrade().into_iter().for_each(|control| control.cancel(&late, done));
        }))
    }

    pub fn set_note(&self, note: Arc<dyn Any + Send + Sync>) {
        self.state.lock().note = Some(note);
    }

    pub fn note<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.state.lock().note.clone()?.downcast().ok()
    }

    pub fn sender(&self) -> Sender {
        let Ticket { uid, pid, is_resent, .. } = self.ticket;
        Sender { key: self.urgency.owner.process(), uid, pid, is_resent }
    }

    /// Ask after the last access to its memory.
    pub fn check_intact(&self) -> Result<()> {
        let inputs = self.inputs.iter().map(|input| &input.data);
        let places = self.outputs.iter().filter_map(|asked| asked.place.as_ref());
        inputs.chain(places).all(Span::is_intact).then_some(()).ok_or_else(checks::shrunk)
    }

    pub fn failure(&self) -> Option<Error> {
        self.state.lock().failure.clone()
    }

    pub fn has_failed(&self) -> bool {
        self.state.lock().failure.is_some()
    }

    pub fn record(&self, served: Served) {
        let State { stats, rows_left, own_compute_us, .. } = &mut *self.state.lock();
        if *rows_left == self.rows_to_serve() {
            stats.queue_us = micros(served.started.duration_since(self.urgency.arrived));
            stats.batch_reason = served.reason;
        }
        *rows_left -= served.rows.filter(|&rows| rows > 0).unwrap_or(*rows_left);
        stats.batch_size =
            stats.batch_size.max(u32::try_from(served.batch_size).unwrap_or(u32::MAX));
        stats.compute_us += micros(served.compute);
        let share = served.rows.map_or(1.0, |rows| rows as f64 / served.batch_size.max(1) as f64);
        *own_compute_us += share * micros(served.compute);
        stats.bytes_copied += served.bytes_copied as u64;
        stats.fallback = stats.fallback.max(served.fallback);
        stats.replay = stats.replay.max(served.replay);
        stats.device = served.gpu.map(|gpu| gpu.description().ordinal as u32).or(stats.device);
    }

    /// In place of [`Request::record`], for work that was not a batch of its own.
    pub fn record_whole(&self, whole: Stats, compute_us: f64, steps: Vec<StepTally>) {
        let state = &mut *self.state.lock();
        let copied = std::mem::replace(&mut state.stats, whole).bytes_copied;
        state.stats.bytes_copied += copied;
        state.own_compute_us += compute_us;
        (state.rows_left, state.steps) = (0, steps);
    }

    /// Sends what has been placed and recorded as the next part of its stream.
    pub fn send_part(&self, done: &mut Completions) {
        let mut state = self.state.lock();
        let empty = self.outputs.iter().map(|_| None).collect();
        let mut placed = std::mem::replace(&mut state.placed, empty);
        let (stats, steps) = (std::mem::take(&mut state.stats), std::mem::take(&mut state.steps));
        drop(state);
        let (ports, asked, placed) = (&self.signature.outputs, &self.outputs, &mut placed);
        let part = Answer { ports, asked, placed, stats, steps: &steps, is_end: false };
        self.sink.take_part(self.ticket, part, done);
    }

    pub fn end_stream(&self) {
        self.state.lock().has_ended = true;
    }

    /// After success, its caller is owed an answer.
    pub(super) fn begin(
        &mut self,
        ticket: Ticket,
        urgency: Urgency,
        pool: Option<&Arc<RequestPool>>,
    ) -> Result<()> {
        self.sink.admit(ticket)?;
        (self.ticket, self.urgency) = (ticket, urgency);
        (self.pool, self.is_owed) = (pool.cloned(), true);
        let (rows, state) = (self.rows_to_serve(), self.state.get_mut());
        state.placed.resize_with(self.outputs.len(), || None);
        (state.rows_left, state.own_compute_us) = (rows, 0.0);
        state.stats = Stats::default();
        state.stats.bytes_copied = ticket.private_bytes as u64;
        Ok(())
    }

    fn conclude(&mut self) -> Result<()> {
        let failure = self.state.get_mut().failure.take();
        self.check_intact()?;
        let State { placed, rows_left, stats, has_ended, .. } = self.state.get_mut();
        if let Some(error) = failure {
            return Err(error);
        } else if !*has_ended && (*rows_left > 0 || placed.iter().any(Option::is_none)) {
            return Err(lost());
        }
        let inline =
            placed.iter().flatten().filter(|(placed, _)| matches!(placed.home, Home::Inline));
        stats.bytes_copied +=
            inline.map(|(placed, _)| placed.tensor.data.len() as u64).sum::<u64>();
        Ok(())
    }

    fn answer(&mut self, done: &mut Completions) {
        self.is_owed = false;
        let outcome = self.conclude();
        let State { placed, stats, own_compute_us, meter, steps, pieces, has_ended, note, .. } =
            self.state.get_mut();
        let is_end = std::mem::take(has_ended);
        *note = None;
        let failure = outcome.as_ref().err().map(Error::kind);
        let receipt = Receipt { stats: *stats, own_compute_us: *own_compute_us, failure };
        meter.iter().for_each(|meter| meter.note_answer(&self.urgency, &receipt));
        let (ports, asked) = (&self.signature.outputs, &self.outputs);
        let answer =
            outcome.map(|()| Answer { ports, asked, placed, stats: *stats, steps, is_end });
        self.sink.answer(self.ticket, answer, &receipt, done);
        placed.clear();
        steps.clear();
        pieces.clear();
    }

    /// Gives whether it is worth keeping in `pool`.
    fn make_spare(&mut self, pool: &RequestPool) -> bool {
        self.checked.take();
        if pool.is_for_repeats {
            return self.ticket.private_bytes <= RENEWED_BYTES
                && self.inputs.iter().all(|input| input.layout.dtype != DType::Bytes);
        }
        self.inputs.clear();
        self.outputs.clear();
        self.sources.clear();
        self.inputs.capacity().max(self.outputs.capacity()) <= SPARE_TENSORS
    }
}

impl Completion for Request {
    fn deliver(mut self: Arc<Self>, done: &mut Completions) {
        if let Some(request) = Arc::get_mut(&mut self)
            && let Some(pool) = request.pool.take()
        {
            request.answer(done);
            if request.make_spare(&pool) {
                pool.put(Spare(self));
            }
        } else if let Some(mut request) = Arc::into_inner(self) {
            request.answer(done);
            let sink = request.sink.clone();
            drop(request);
            sink.release(done);
        }
    }
}

impl Drop for Request {
    /// Only a bug, such as a panic, drops one that is owed an answer. Its client must not hang.
    fn drop(&mut self) {
        if self.is_owed {
            tracing::error!("a request was lost to a bug in pillion; please report it");
            let (sink, ticket) = (self.sink.clone(), self.ticket);
            alarm::after(Duration::ZERO, move |done| {
                let failure = Some(lost().kind());
                let receipt = Receipt { stats: Stats::default(), own_compute_us: 0.0, failure };
                sink.answer(ticket, Err(lost()), &receipt, done);
                sink.release(done);
            });
        }
    }
}

fn lost() -> Error {
    error!(Unavailable, "the daemon lost the request; its log says why")
}

fn micros(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e6
}
