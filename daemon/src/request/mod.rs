//! A checked request, from any source. It is answered exactly once: when its last owner drops it.

mod draft;
mod renew;
mod shared;
mod values;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_memory::device::Gpu;
use pillion_memory::{Block, Span};
use pillion_protocol::{BatchReason, Error, Fallback, Result, Stats, fail};

pub use self::draft::{Data, Draft};
pub use self::renew::RENEWED_BYTES;
pub use self::shared::{Berth, Shared, Spare};
use crate::observe::{Meter, Receipt};
use crate::schedule::Urgency;
use crate::supervise::Sender;
use crate::tensor::signature::{Port, Signature};
use crate::tensor::{Layout, Tensor, memory_error};

/// Where requests come from, and where their answers go.
pub trait Caller: Send + Sync {
    /// After success, the caller is owed an answer.
    fn admit(&self, ticket: Ticket) -> Result<()>;

    /// The request has failed, but an engine still has its memory. [`Caller::answer`] follows.
    fn forewarn(&self, ticket: Ticket, error: &Error);

    /// Memory that the caller can read, for an output that it named no place for.
    fn lend(&self, len: usize) -> Result<Block>;

    /// Called once for each request, after which the request's memory is never touched.
    fn answer(&self, ticket: Ticket, outcome: Result<Answer<'_>>, receipt: &Receipt);
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Ticket {
    /// Its sender's number for it.
    pub id: u64,
    pub uid: u32,
    pub pid: u32,
    /// Only this very model may answer, and none that replaces it.
    pub is_pinned: bool,
    /// Its caller can repeat it, and needs no list of outputs that all had places and layouts.
    pub is_kept: bool,
    /// The size of the copies that it holds.
    pub private_bytes: usize,
}

pub struct Answer<'a> {
    ports: &'a [Port],
    pub asked: &'a [Asked],
    placed: &'a mut Vec<Option<(Placed, bool)>>,
    pub stats: Stats,
}

/// An output, in the place where the caller will find it.
pub struct Placed {
    pub tensor: Tensor,
    pub home: Home,
}

pub enum Home {
    /// The caller named the place.
    Given,
    Lent(Block),
    /// It goes inside the reply.
    Inline,
}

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
    inline_limit: usize,
    signature: Arc<Signature>,
    caller: Arc<dyn Caller>,
    /// Where it goes once it is answered.
    berth: Option<Arc<Berth>>,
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

    pub fn sender(&self) -> Sender {
        Sender { key: self.urgency.owner.process(), uid: self.ticket.uid, pid: self.ticket.pid }
    }

    pub fn has_failed(&self) -> bool {
        self.state.lock().failure.is_some()
    }

    /// The place of output `at`, if it turns out to have `layout`.
    pub fn offer(&self, at: usize, layout: Layout) -> Option<Tensor> {
        let size = layout.size().ok()?;
        self.place(at, layout, size, false).ok()
    }

    /// The place of output `at`, now that its layout and size are known.
    pub fn destination(&self, at: usize, layout: Layout, size: usize) -> Result<Tensor> {
        self.place(at, layout, size, true)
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
        stats.device = served.gpu.map(|gpu| gpu.description().ordinal as u32).or(stats.device);
    }

    fn place(&self, at: usize, layout: Layout, size: usize, is_real: bool) -> Result<Tensor> {
        let name = &self.signature.outputs[self.outputs[at].index].name;
        let slot = &mut self.state.lock().placed[at];
        match slot {
            Some((placed, was_real)) if placed.tensor.layout == layout => {
                *was_real |= is_real;
                return Ok(placed.tensor.clone());
            }
            Some((placed, true)) => fail!(
                ModelError,
                "output {name:?} is {} for some rows and {layout} for others; set max_batch above \
                 the request's rows",
                placed.tensor.layout
            ),
            _ => {}
        }

        let Asked { place, expected, .. } = &self.outputs[at];
        if let Some(expected) = expected.as_ref().filter(|&expected| *expected != layout) {
            fail!(
                InvalidRequest,
                "output {name:?}: the model gives {layout}, but {expected} was asked for"
            );
        }
        let (data, home) = match place {
            Some(place) if place.len() < size => fail!(
                InvalidRequest,
                "output {name:?}: {layout} takes {size} bytes, but its place has {}",
                place.len()
            ),
            Some(place) => {
                draft::check_alignment(place, layout.dtype)?;
                (place.slice(0, size).map_err(memory_error)?, Home::Given)
            }
            None if size <= self.inline_limit => {
                (Span::private(size).map_err(memory_error)?, Home::Inline)
            }
            None => {
                let block = self.caller.lend(size)?;
                (block.span().clone(), Home::Lent(block))
            }
        };
        let tensor = Tensor { layout, data };
        *slot = Some((Placed { tensor: tensor.clone(), home }, is_real));
        Ok(tensor)
    }

    /// After success, its caller is owed an answer.
    fn begin(&mut self, ticket: Ticket, urgency: Urgency, berth: &Arc<Berth>) -> Result<()> {
        self.caller.admit(ticket)?;
        (self.ticket, self.urgency) = (ticket, urgency);
        (self.berth, self.is_owed) = (Some(berth.clone()), true);
        let state = self.state.get_mut();
        state.placed.resize_with(self.outputs.len(), || None);
        (state.rows_left, state.own_compute_us) = (rows_to_serve(&self.inputs), 0.0);
        state.stats = Stats::default();
        state.stats.bytes_copied = ticket.private_bytes as u64;
        Ok(())
    }

    fn conclude(&mut self) -> Result<()> {
        let State { placed, rows_left, stats, failure, .. } = self.state.get_mut();
        let failure = failure.take();
        let inputs = self.inputs.iter().map(|input| &input.data);
        let places = self.outputs.iter().filter_map(|asked| asked.place.as_ref());
        if !inputs.chain(places).all(Span::is_intact) {
            return Err(draft::shrunk());
        } else if let Some(error) = failure {
            return Err(error);
        } else if *rows_left > 0 || placed.iter().any(Option::is_none) {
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
        let State { placed, stats, own_compute_us, meter, .. } = self.state.get_mut();
        let failure = outcome.as_ref().err().map(Error::kind);
        let receipt = Receipt { stats: *stats, own_compute_us: *own_compute_us, failure };
        meter.iter().for_each(|meter| meter.note_answer(&self.urgency, &receipt));
        let (ports, asked) = (&self.signature.outputs, &self.outputs);
        let answer = outcome.map(|()| Answer { ports, asked, placed, stats: *stats });
        self.caller.answer(self.ticket, answer, &receipt);
        placed.clear();
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.answer();
    }
}

impl Answer<'_> {
    pub fn outputs(&self) -> impl Iterator<Item = (&Port, &Placed)> {
        let placed = self.placed.iter().flatten().map(|(placed, _)| placed);
        self.asked.iter().map(|asked| &self.ports[asked.index]).zip(placed)
    }

    /// Those that the caller lent for outputs.
    pub fn take_blocks(&mut self) -> impl Iterator<Item = Block> {
        let homes = self.placed.drain(..).flatten().map(|(placed, _)| placed.home);
        homes.filter_map(|home| if let Home::Lent(block) = home { Some(block) } else { None })
    }
}

/// A request without rows counts as one.
fn rows_to_serve(inputs: &[Tensor]) -> usize {
    inputs.first().and_then(|input| input.layout.rows()).unwrap_or(1).max(1)
}

fn micros(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e6
}
