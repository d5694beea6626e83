//! Where requests come from, and where their answers go.

use std::sync::{Arc, Weak};

use pillion_memory::device::Gpu;
use pillion_memory::{Block, Span};
use pillion_protocol::{Error, Result, Stats};
use pillion_tensor::signature::Port;
use pillion_tensor::{Layout, Tensor, memory_error};

use crate::completions::Completions;
use crate::observe::Receipt;
use crate::quota::Account;

/// A client, or something in the daemon that works for one.
pub trait ResponseSink: Send + Sync {
    /// After success, the caller is owed an answer.
    fn admit(&self, _ticket: Ticket) -> Result<()> {
        Ok(())
    }

    fn account(&self) -> Arc<Account>;

    /// The request has failed, but an engine still has its memory. Its answer follows.
    fn report_failure(&self, _ticket: Ticket, _error: &Error, _done: &mut Completions) {}

    /// Memory that the caller can read, for an output that it named no place for.
    fn make_room(&self, _ticket: Ticket, room: Room<'_>) -> Result<(Span, Home)> {
        Ok((Span::private(room.size).map_err(memory_error)?, Home::Given))
    }

    /// Until the answer, this is how the caller reaches the request.
    fn set_control(&self, _ticket: Ticket, _control: Weak<dyn Control>, _done: &mut Completions) {}

    /// Only for a ticket with a window.
    fn take_part(&self, _ticket: Ticket, _part: Answer<'_>, _done: &mut Completions) {}

    /// Called once for each request, after which the request's memory is never touched.
    fn answer(
        &self,
        ticket: Ticket,
        outcome: Result<Answer<'_>>,
        receipt: &Receipt,
        done: &mut Completions,
    );

    /// An answered request lets go of it. One that works for another request finishes that here,
    /// if this is its last reference.
    fn release(self: Arc<Self>, _done: &mut Completions) {}
}

/// Work on a request that outlasts one turn in a queue. It is called with no lock of its sink's.
pub trait Control: Send + Sync {
    /// The caller has taken so many parts of its stream.
    fn credit(self: Arc<Self>, _parts: usize, _done: &mut Completions) {}

    fn cancel(self: Arc<Self>, reason: &Error, done: &mut Completions);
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
    /// An output that is too large for its place goes where one with no place would.
    pub may_move: bool,
    /// A crash has interrupted it once.
    pub is_resent: bool,
    /// The size of the copies that it holds.
    pub private_bytes: usize,
    /// How many parts of a stream its caller has room for. 0 if it takes one answer only.
    pub window: usize,
    /// For a step, higher if its pipeline was called later. Else 0.
    pub sequence: u64,
}

/// Names requests in flight without holding them: one of a sink's, or all.
#[derive(Clone, Copy, Default)]
pub struct RequestKey {
    sink: usize,
    id: Option<u64>,
}

/// An output that the caller asked for.
pub struct Asked {
    /// Into the signature's outputs.
    pub index: usize,
    pub place: Option<Span>,
    pub expected: Option<Layout>,
}

pub struct Room<'a> {
    /// Into the outputs that were asked for.
    pub at: usize,
    pub layout: &'a Layout,
    pub size: usize,
    /// Where the output is made.
    pub gpu: Option<Gpu>,
    /// False for a guess at the layout.
    pub is_real: bool,
}

pub struct Answer<'a> {
    pub(super) ports: &'a [Port],
    pub asked: &'a [Asked],
    pub(super) placed: &'a mut Vec<Option<(Placed, bool)>>,
    pub stats: Stats,
    pub steps: &'a [StepTally],
    /// It ends a stream, and has no outputs.
    pub is_end: bool,
}

/// What one step of a pipeline did for a request.
#[derive(Clone)]
pub struct StepTally {
    pub name: Arc<str>,
    pub runs: u32,
    pub stats: Stats,
}

/// An output, in the place where the caller will find it.
pub struct Placed {
    pub tensor: Tensor,
    pub home: Home,
}

pub enum Home {
    /// The caller chose the place.
    Given,
    Lent(Block),
    /// It goes inside the reply.
    Inline,
}

impl RequestKey {
    pub fn new(sink: &dyn ResponseSink, id: Option<u64>) -> Self {
        Self { sink: std::ptr::from_ref(sink).addr(), id }
    }

    pub fn of_its_sink(self) -> Self {
        Self { id: None, ..self }
    }

    pub fn covers(self, other: Self) -> bool {
        self.sink == other.sink && (self.id.is_none() || self.id == other.id)
    }
}

impl Ticket {
    /// That of a request which the daemon makes on behalf of this one.
    pub fn derive(self, id: u64) -> Self {
        let Self { uid, pid, sequence, is_resent, .. } = self;
        Self { id, uid, pid, sequence, is_resent, ..Self::default() }
    }
}

impl Answer<'_> {
    pub fn outputs(&self) -> impl Iterator<Item = (&Port, &Placed)> {
        let placed = self.placed.iter().flatten().map(|(placed, _)| placed);
        self.asked.iter().map(|asked| &self.ports[asked.index]).zip(placed)
    }

    pub fn take_tensors(&mut self) -> impl Iterator<Item = Tensor> {
        self.placed.drain(..).flatten().map(|(placed, _)| placed.tensor)
    }

    /// Those that the caller lent for outputs.
    pub fn take_blocks(&mut self) -> impl Iterator<Item = Block> {
        let homes = self.placed.drain(..).flatten().map(|(placed, _)| placed.home);
        homes.filter_map(|home| if let Home::Lent(block) = home { Some(block) } else { None })
    }
}
