//! One instance's graphs, and the order of all its runs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use pillion_gpu::{Mark, Stream};
use pillion_protocol::{DType, Replay, Result};
use pillion_tensor::{Few, Layout, Tensor, memory_error};

use super::proof::Prover;
use super::scratch::ScratchHistory;
use super::{Borrowed, Candidate, CaptureFailure, Captured, Key, Replaying, Shapes, captured};
use crate::{Context, Model};

const MOST_GRAPHS: usize = 256;
/// With more keys, those that have no graph are forgotten.
const MOST_KEYS: usize = 4096;
/// Plain runs before a capture. Engines still allocate in the second, which a capture forbids.
const RUNS_TO_CAPTURE: u32 = 2;
/// Another thread can spoil a capture, so it is tried again.
const ATTEMPTS: u32 = 3;
/// After this many failures and no success, no further shapes are tried.
const MOST_FAILURES: u32 = 8;
/// A graph that has served this recently keeps its place, so that two never take turns in one.
const IN_USE: Duration = Duration::from_secs(10);
/// The instance serves for this many times as long as a capture took, before the next.
const BACKOFF: u32 = 3;
/// Inputs of this size are worth copying in while the batch before them computes.
const WORTH_OVERLAPPING: usize = 256 << 10;

/// An instance has one scratch memory, so whoever starts a run or a capture must have this alone.
pub struct Graphs {
    entries: HashMap<Key, Entry>,
    model: Arc<dyn Model>,
    most_bytes: usize,
    /// Present once nothing is replayed.
    disabled: Option<Replay>,
    /// Why it is disabled, or else why the last capture failed.
    reason: Option<String>,
    /// `None` after a success.
    failures: Option<u32>,
    next_capture: Instant,
    /// Present for an engine that moves its scratch memory.
    history: Option<ScratchHistory>,
    /// The end of the last batch.
    last: Option<Mark>,
}

struct Entry {
    state: State,
    attempts: u32,
    last_used: Instant,
}

enum State {
    /// So many plain runs have had this key.
    Seen(u32),
    Captured {
        captured: Arc<Captured>,
        bytes: usize,
        is_proven: bool,
    },
    NoRoom(Instant),
    /// It is not tried again.
    Refused(Replay),
}

// It only passes between two functions, and a box would cost each plain run an allocation.
#[allow(clippy::large_enum_variant)]
pub enum Choice {
    Replay(Arc<Captured>),
    /// The graph has yet to match a plain run on real inputs.
    Check(Arc<Captured>),
    Plain(Replay, Option<Candidate>),
}

#[derive(Clone, Default)]
pub struct Summary {
    pub graphs: usize,
    pub bytes: usize,
    /// Why some runs, or all, have no graph.
    pub reason: Option<String>,
}

impl Graphs {
    /// `most_bytes` is `None` if nothing is to be replayed.
    pub fn new(model: Arc<dyn Model>, most_bytes: Option<usize>) -> Self {
        let (disabled, reason) = match (most_bytes, model.obstacle_to_capture()) {
            (None, _) => (Some(Replay::Off), Some("the setting `replay` is false".into())),
            (_, obstacle) => (obstacle.as_ref().map(|_| Replay::Unsupported), obstacle),
        };
        Self {
            entries: HashMap::default(),
            most_bytes: most_bytes.unwrap_or(0),
            disabled,
            reason,
            failures: Some(0),
            next_capture: Instant::now(),
            history: model.moves_scratch_memory().then(ScratchHistory::default),
            last: None,
            model,
        }
    }

    /// `borrow` is given the outputs' layouts.
    pub fn choose(
        &mut self,
        shapes: Shapes,
        now: Instant,
        borrow: impl FnOnce(&[Layout]) -> Borrowed,
    ) -> Choice {
        let is_for_host = |layout: &Layout| layout.dtype == DType::Bytes || layout.elements() == 0;
        let obstacle = shapes.inputs.iter().any(is_for_host).then_some(Replay::Unsupported);
        if let Some(why) = self.disabled.or(obstacle) {
            return Choice::Plain(why, None);
        }
        let key = Key { shapes, addresses: Few::new(), is_spare: false };
        let own = self.look_up(key, Borrowed::new(), now);
        let (Choice::Replay(captured) | Choice::Check(captured)) = &own else { return own };

        let borrowed = borrow(&captured.layouts);
        if borrowed.iter().any(Option::is_some) {
            let address = |tensor: &Option<Tensor>| Some(tensor.as_ref()?.data.as_ptr().addr());
            let key =
                Key { addresses: borrowed.iter().map(address).collect(), ..captured.key.clone() };
            return self.look_up(key, borrowed, now);
        }
        let input_bytes =
            || captured.key.shapes.inputs.iter().flat_map(Layout::size).sum::<usize>();
        if !(is_running(captured) && input_bytes() >= WORTH_OVERLAPPING) {
            return own;
        }
        match self.look_up(Key { is_spare: true, ..captured.key.clone() }, Borrowed::new(), now) {
            Choice::Plain(_, candidate) if candidate.is_none() || now < self.next_capture => own,
            spare => spare,
        }
    }

    /// The stream that a replay of `captured` gains nothing by leaving.
    pub fn busy_stream(&self, captured: &Arc<Captured>) -> Option<&Arc<Stream>> {
        self.unfinished().filter(|_| is_running(captured))
    }

    /// Has `run` take a batch through the graph on `stream`. With `engine`, whose stream that must
    /// be, it is compared with a plain run.
    pub fn replay<T>(
        &mut self,
        captured: &Arc<Captured>,
        stream: &Arc<Stream>,
        engine: Option<&mut dyn Context>,
        run: impl FnOnce(&mut dyn Context) -> Result<T>,
    ) -> Result<T> {
        let behind = self.unfinished().filter(|other| !Arc::ptr_eq(other, stream)).cloned();
        if engine.is_some() {
            self.history.iter_mut().for_each(|it| it.note_run(&captured.key.shapes.inputs));
        }
        let engine = engine.map(|engine| -> &mut dyn Context { engine });
        let mut context = Replaying { captured, stream, behind, engine, comparison: None };
        if is_running(captured) {
            context.follow()?;
        }
        let outcome = run(&mut context);
        // Even if it failed early, the next batch follows only this one.
        let outcome = context.follow().and(outcome);
        match context.comparison.map(|comparison| comparison.check(self.model.signature())) {
            Some(Ok(())) => {
                if let Some(State::Captured { is_proven, .. }) = self.state(&captured.key) {
                    *is_proven = true;
                }
            }
            Some(Err(failure)) => self.note_failure(&captured.key, failure),
            None => {}
        }
        outcome
    }

    /// Has `run` take a batch with these inputs through the engine, whose stream is `stream`.
    pub fn run_plainly<T>(
        &mut self,
        inputs: &[Layout],
        stream: &Arc<Stream>,
        run: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.follow(stream)?;
        if self.history.as_ref().is_some_and(|history| history.would_move(inputs)) {
            let graphs = self.entries.values_mut().filter(|entry| entry.bytes().is_some());
            graphs.for_each(|entry| entry.state = State::Seen(RUNS_TO_CAPTURE - 1));
        }
        run().inspect(|_| self.history.iter_mut().for_each(|history| history.note_run(inputs)))
    }

    /// Must follow each batch whose work may still be running.
    pub fn note_end(&mut self, mark: &Mark) {
        self.last = Some(mark.clone());
    }

    /// Follows a plain run, with its outputs in the order of its shapes. Gives the candidate back
    /// if it is time to [`Graphs::capture`] it.
    pub fn count<'a>(
        &mut self,
        mut candidate: Candidate,
        outputs: impl Iterator<Item = &'a Tensor>,
        now: Instant,
    ) -> Option<Candidate> {
        if self.entries.len() >= MOST_KEYS {
            self.entries.retain(|_, entry| entry.bytes().is_some());
        }
        let new = Entry { state: State::Seen(0), attempts: 0, last_used: now };
        let State::Seen(runs) = &mut self.entries.entry(candidate.key.clone()).or_insert(new).state
        else {
            return None;
        };
        *runs = runs.saturating_add(1);
        candidate.results = outputs.map(|it| it.data.gpu().map(|_| it.layout.clone())).collect();
        (*runs >= RUNS_TO_CAPTURE && now >= self.next_capture).then_some(candidate)
    }

    /// It waits for the GPU, so no request should.
    pub fn capture(&mut self, context: &mut dyn Context, candidate: &Candidate) {
        let (key, started) = (&candidate.key, Instant::now());
        let is_current = |history: &ScratchHistory| !history.would_move(&key.shapes.inputs);
        let is_due =
            matches!(self.state(key), Some(State::Seen(_))) && self.history.iter().all(is_current);
        let Some(stream) = context.stream().filter(|_| is_due).cloned() else { return };
        let outcome = self.attempt(context, &stream, candidate).and_then(|captured| {
            let bytes = captured.graph.bytes();
            self.make_room(bytes)?;
            Ok(State::Captured { captured: Arc::new(captured), bytes, is_proven: false })
        });
        let _ = stream.wait();
        match outcome {
            Ok(state) => {
                self.failures = None;
                self.entries.insert(key.clone(), Entry { state, attempts: 0, last_used: started });
            }
            Err(failure) => self.note_failure(key, failure),
        }
        self.next_capture = Instant::now() + BACKOFF * started.elapsed();
    }

    pub fn summary(&self) -> Summary {
        let sizes = || self.entries.values().filter_map(Entry::bytes);
        Summary { graphs: sizes().count(), bytes: sizes().sum(), reason: self.reason.clone() }
    }

    fn attempt(
        &mut self,
        context: &mut dyn Context,
        stream: &Arc<Stream>,
        Candidate { key, borrowed, results }: &Candidate,
    ) -> Result<Captured, CaptureFailure> {
        let on_host =
            || CaptureFailure::Impossible("the host has to finish one of its outputs".into());
        let results = results.as_ref().ok_or_else(on_host)?;
        let layouts = key.shapes.inputs.iter().chain(results);
        let own = layouts
            .clone()
            .enumerate()
            .filter(|&(at, _)| borrowed.get(at).is_none_or(Option::is_none));
        self.make_room(own.flat_map(|(_, layout)| layout.size()).sum())?;
        self.follow(stream)?;
        if !borrowed.is_empty() {
            let buffers = captured::allocate(stream.gpu(), layouts, borrowed)?;
            return Captured::new(&*self.model, (context, stream), key, buffers, borrowed);
        }
        let other = self.history.as_ref().and_then(|it| it.untried_beside(&key.shapes.inputs));
        let captured = Prover::new(context, stream).capture(&*self.model, key, results, other)?;
        if other.is_some() {
            self.history.iter_mut().for_each(|history| history.is_stable = true);
        }
        Ok(captured)
    }

    fn look_up(&mut self, key: Key, borrowed: Borrowed, now: Instant) -> Choice {
        if let Some(Entry { state, last_used, .. }) = self.entries.get_mut(&key) {
            *last_used = now;
            match state {
                State::Captured { captured, is_proven, .. } if captured.is_valid() => {
                    let choice = if *is_proven { Choice::Replay } else { Choice::Check };
                    return choice(captured.clone());
                }
                State::NoRoom(since) if now < *since + IN_USE => {
                    return Choice::Plain(Replay::Limit, None);
                }
                State::Refused(why) => return Choice::Plain(*why, None),
                State::Seen(_) => {}
                State::Captured { .. } | State::NoRoom(_) => *state = State::Seen(0),
            }
        }
        Choice::Plain(Replay::Pending, Some(Candidate { key, borrowed, results: None }))
    }

    /// For one more graph, by dropping those that have been idle longest.
    fn make_room(&mut self, needed: usize) -> Result<(), CaptureFailure> {
        let is_invalid = |entry: &Entry| matches!(&entry.state, State::Captured { captured, .. } if !captured.is_valid());
        self.entries.retain(|_, entry| !is_invalid(entry));
        loop {
            let Summary { graphs, bytes, .. } = self.summary();
            if graphs < MOST_GRAPHS && bytes + needed <= self.most_bytes {
                return Ok(());
            }
            let is_idle =
                |entry: &&mut Entry| entry.bytes().is_some() && entry.last_used.elapsed() > IN_USE;
            let idle =
                self.entries.values_mut().filter(is_idle).min_by_key(|entry| entry.last_used);
            idle.filter(|_| needed <= self.most_bytes).ok_or(CaptureFailure::NoRoom)?.state =
                State::Seen(0);
        }
    }

    fn note_failure(&mut self, key: &Key, failure: CaptureFailure) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        let (reason, attempts) = match failure {
            CaptureFailure::Busy => return,
            CaptureFailure::NoRoom => {
                entry.state = State::NoRoom(Instant::now());
                let reason = format!(
                    "a further graph would pass `graph_memory`, the GPU's memory or the limit of {MOST_GRAPHS}"
                );
                return self.reason = Some(reason);
            }
            // Its client may have written the tensors in between, which must cost no other client.
            CaptureFailure::Mismatch(reason) if !key.addresses.is_empty() => {
                entry.state = State::Refused(Replay::Mismatch);
                return self.reason = Some(format!("on one client's own tensors, {reason}"));
            }
            // What went wrong for these shapes may go unseen for others.
            CaptureFailure::Mismatch(reason) => return self.disable(Replay::Mismatch, reason),
            CaptureFailure::Failed(reason) => (reason, 1),
            CaptureFailure::Impossible(reason) => (reason, ATTEMPTS),
        };
        entry.attempts += attempts;
        if entry.attempts >= ATTEMPTS {
            entry.state = State::Refused(Replay::Unsupported);
        }
        self.failures = self.failures.map(|failures| failures + 1);
        match self.failures {
            Some(MOST_FAILURES..) => self.disable(Replay::Unsupported, reason),
            _ => self.reason = Some(reason),
        }
    }

    fn disable(&mut self, why: Replay, reason: String) {
        (self.disabled, self.reason) = (Some(why), Some(reason));
        self.entries.clear();
    }

    fn state(&mut self, key: &Key) -> Option<&mut State> {
        Some(&mut self.entries.get_mut(key)?.state)
    }

    /// The stream of the last batch, unless that is done.
    fn unfinished(&self) -> Option<&Arc<Stream>> {
        self.last.as_ref().filter(|mark| !mark.is_reached()).map(Mark::stream)
    }

    fn follow(&self, stream: &Arc<Stream>) -> Result<()> {
        let other = self.unfinished().filter(|other| !Arc::ptr_eq(other, stream));
        other.map_or(Ok(()), |other| stream.follow(other).map_err(memory_error))
    }
}

impl Entry {
    /// `None` if it has no graph.
    fn bytes(&self) -> Option<usize> {
        match self.state {
            State::Captured { bytes, .. } => Some(bytes),
            _ => None,
        }
    }
}

/// Whether a batch holds it, beside the table and the caller.
fn is_running(captured: &Arc<Captured>) -> bool {
    Arc::strong_count(captured) > 2
}
