//! A checked request, from any source. It is answered exactly once: when its last owner drops it.

mod builder;
pub mod later;
mod outputs;
mod renew;
mod shared;
mod sink;
mod values;

use std::any::Any;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_memory::Span;
use pillion_memory::device::Gpu;
use pillion_protocol::{BatchReason, Error, Fallback, Replay, Result, Stats, fail};
use pillion_scheduler::Urgency;
use pillion_tensor::signature::Signature;
use pillion_tensor::{Layout, Tensor};

pub use self::builder::{Data, RequestBuilder};
pub use self::renew::RENEWED_BYTES;
pub use self::shared::{RequestPool, Shared, Spare};
pub use self::sink::{Answer, Home, Placed, ResponseSink, Room, Steered, StepTally, Ticket};
use crate::crash_record::Sender;
use crate::observe::{Meter, Receipt};
use crate::quota::Account;

/// An output that the caller asked for.
pub struct Asked {
    /// Into the signature's outputs.
    pub index: usize,
    pub place: Option<Span>,
    pub expected: Option<Layout>,
}

pub struct Request {
    pub ticket: Ticket,
    pub urgency: Urgency,
    /// In the signature's order, as they came.
    pub inputs: Vec<Tensor>,
    /// For each input that is a private copy of shared memory, its index and that memory.
    sources: Vec<(usize, Span)>,
    checked: OnceLock<values::Checked>,
    pub outputs: Vec<Asked>,
    /// A JSON object, which only providers read.
    pub parameters: Option<Arc<str>>,
    inline_limit: usize,
    pub signature: Arc<Signature>,
    caller: Arc<dyn ResponseSink>,
    /// Where it goes once it is answered.
    berth: Option<Arc<RequestPool>>,
    is_owed: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// One for each of `outputs`, and whether any real result is in it yet.
    placed: Vec<Option<(Placed, bool)>>,
    rows_left: usize,
    stats: Stats,
    /// Its rows' part of `stats.compute_us`.
    own_compute_us: f64,
    meter: Option<Arc<Meter>>,
    failure: Option<Error>,
    steps: Vec<StepTally>,
    /// Of outputs of byte strings, whose size is only known once all their rows are here.
    pieces: Vec<outputs::Piece>,
    /// It is a stream, and has given all of its parts.
    has_ended: bool,
    /// What its model keeps about it, until it is answered.
    note: Option<Arc<dyn Any + Send + Sync>>,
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
    pub fn rows(&self) -> Option<usize> {
        self.inputs.first()?.layout.rows()
    }

    /// The GPU that holds its largest input, or else a place for an output.
    pub fn gpu(&self) -> Option<Gpu> {
        let inputs =
            self.inputs.iter().map(|input| &input.data).filter(|data| data.gpu().is_some());
        let of_place = || self.outputs.iter().find_map(|asked| asked.place.as_ref()?.gpu());
        inputs.max_by_key(|data| data.len()).and_then(Span::gpu).or_else(of_place)
    }

    /// The first failure stands.
    pub fn fail(&self, error: Error) {
        self.state.lock().failure.get_or_insert(error);
    }

    pub fn count_in(&self, meter: &Arc<Meter>) {
        meter.note_request(self.urgency.arrived);
        let known = &mut self.state.lock().meter;
        if !known.as_ref().is_some_and(|known| Arc::ptr_eq(known, meter)) {
            *known = Some(meter.clone());
        }
    }

    pub fn is_from(&self, caller: &dyn ResponseSink) -> bool {
        std::ptr::addr_eq(Arc::as_ptr(&self.caller), caller)
    }

    /// For the memory that is held on its behalf.
    pub fn account(&self) -> Arc<Account> {
        self.caller.account()
    }

    /// For a model that keeps it outside any queue, where its caller could not reach it.
    pub fn be_steered_by(&self, task: Weak<dyn Steered>) {
        self.caller.take_reins(self.ticket, task);
    }

    pub fn set_note(&self, note: Arc<dyn Any + Send + Sync>) {
        self.state.lock().note = Some(note);
    }

    pub fn note<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.state.lock().note.clone()?.downcast().ok()
    }

    pub fn sender(&self) -> Sender {
        Sender { key: self.urgency.owner.process(), uid: self.ticket.uid, pid: self.ticket.pid }
    }

    /// Ask after the last access to its memory.
    pub fn check_intact(&self) -> Result<()> {
        let inputs = self.inputs.iter().map(|input| &input.data);
        let places = self.outputs.iter().filter_map(|asked| asked.place.as_ref());
        inputs.chain(places).all(Span::is_intact).then_some(()).ok_or_else(builder::shrunk)
    }

    pub fn has_failed(&self) -> bool {
        self.state.lock().failure.is_some()
    }

    pub fn record(&self, served: Served) {
        let State { stats, rows_left, own_compute_us, .. } = &mut *self.state.lock();
        if *rows_left == rows_to_serve(&self.inputs) {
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
    pub fn send_part(&self) {
        let mut state = self.state.lock();
        let empty = self.outputs.iter().map(|_| None).collect();
        let mut placed = std::mem::replace(&mut state.placed, empty);
        let (stats, steps) = (std::mem::take(&mut state.stats), std::mem::take(&mut state.steps));
        drop(state);
        let (ports, asked, placed) = (&self.signature.outputs, &self.outputs, &mut placed);
        let part = Answer { ports, asked, placed, stats, steps: &steps, is_end: false };
        self.caller.take_part(self.ticket, part);
    }

    pub fn end_stream(&self) {
        self.state.lock().has_ended = true;
    }

    /// After success, its caller is owed an answer.
    fn begin(
        &mut self,
        ticket: Ticket,
        urgency: Urgency,
        berth: Option<&Arc<RequestPool>>,
    ) -> Result<()> {
        self.caller.admit(ticket)?;
        (self.ticket, self.urgency) = (ticket, urgency);
        (self.berth, self.is_owed) = (berth.cloned(), true);
        let state = self.state.get_mut();
        state.placed.resize_with(self.outputs.len(), || None);
        (state.rows_left, state.own_compute_us) = (rows_to_serve(&self.inputs), 0.0);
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
            fail!(Unavailable, "the daemon lost the request; its log says why");
        }
        let inline =
            placed.iter().flatten().filter(|(placed, _)| matches!(placed.home, Home::Inline));
        stats.bytes_copied +=
            inline.map(|(placed, _)| placed.tensor.data.len() as u64).sum::<u64>();
        Ok(())
    }

    fn answer(&mut self) {
        if !std::mem::take(&mut self.is_owed) {
            return;
        }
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
        self.caller.answer(self.ticket, answer, &receipt);
        placed.clear();
        steps.clear();
        pieces.clear();
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.answer();
    }
}

/// A request without rows counts as one.
fn rows_to_serve(inputs: &[Tensor]) -> usize {
    inputs.first().and_then(|input| input.layout.rows()).unwrap_or(1).max(1)
}

fn micros(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e6
}
