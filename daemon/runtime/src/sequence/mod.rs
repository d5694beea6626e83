//! Streams with state. A sequence keeps the tensors that a model's outputs feed back to its inputs,
//! and runs its requests in order, one at a time. Each becomes an ordinary request of the model's,
//! so different sequences share batches, and the model may be an engine, a provider or a pipeline.
//!
//! Its lock comes after that of the model's request, and before that of the caller's.

mod map;
mod slab;
mod state;
mod step;

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use pillion_protocol::{Error, ErrorKind, Result, error};
use pillion_tensor::{Layout, Tensor};

pub use self::map::{Pair, StateMap, StateSettings};
use self::state::State;
use self::step::Step;
use crate::alarm::Alarm;
use crate::completions::Completions;
use crate::endpoint::{Directory, Endpoint};
use crate::execute::{Devices, PollGroup};
use crate::observe::{OpenSequence, SequenceMeter};
use crate::quota::{Account, Claim, Resource};
use crate::request::{Control, Data, Shared};

/// What a sequence counts against `held_bytes`, beside its state.
const OWN_BYTES: usize = 1024;

/// The first value of one state, by the name of its input.
pub type Initial<'a> = (&'a str, Layout, Data<'a>);

/// What a sequence runs on, and for whom.
pub struct Setup {
    /// The name that `directory` has its model under.
    pub model: String,
    /// As [`Endpoint::fingerprint`] gives it.
    pub fingerprint: u64,
    pub map: Arc<StateMap>,
    pub directory: Arc<dyn Directory>,
    pub devices: Arc<Devices>,
    pub account: Arc<Account>,
    /// Its model's and its client's.
    pub meters: [Arc<SequenceMeter>; 2],
}

/// Its requests keep it, so those that it has accepted run even if its owner drops it.
pub struct Sequence {
    this: Weak<Self>,
    setup: Setup,
    progress: Mutex<Progress>,
    _claim: Claim,
}

struct Progress {
    /// Or else why it has ended.
    live: Result<Live>,
    /// One of its requests has the turn.
    is_busy: bool,
    /// None has yet been let take the turn.
    is_held: bool,
    /// See [`Sequence::start_detached`].
    is_detached: bool,
    /// The requests in flight of its owner bound them.
    waiting: VecDeque<Arc<Step>>,
}

struct Live {
    state: State,
    /// The request that made the state, until another starts from it.
    undoable: Option<u64>,
    /// The highest id of any request that has changed the state.
    last_kept: Option<u64>,
    last_active: Instant,
    idle_alarm: Option<Alarm>,
    open: OpenSequence,
    /// Of one that no connection keeps.
    itself: Option<Arc<Sequence>>,
}

impl Sequence {
    /// State that has no `initial` value starts as zeros.
    pub fn start<'a>(
        setup: Setup,
        initial: impl IntoIterator<Item = Result<Initial<'a>>>,
    ) -> Result<Arc<Self>> {
        Self::new(setup, initial, false)
    }

    fn new<'a>(
        setup: Setup,
        initial: impl IntoIterator<Item = Result<Initial<'a>>>,
        is_detached: bool,
    ) -> Result<Arc<Self>> {
        let Setup { map, account, meters, .. } = &setup;
        let (claim, mut state) = (account.claim(Resource::HeldBytes, OWN_BYTES)?, State::new(map));
        initial.into_iter().try_for_each(|value| state.set_first(map, value?, account))?;
        let mut open = OpenSequence::new(meters.clone());
        open.set_bytes(state.bytes());
        let (last_active, (undoable, last_kept, idle_alarm)) = (Instant::now(), Default::default());
        let live =
            Ok(Live { state, undoable, last_kept, last_active, idle_alarm, open, itself: None });
        let progress = Mutex::new(Progress {
            live,
            is_busy: is_detached,
            is_held: is_detached,
            is_detached,
            waiting: VecDeque::new(),
        });
        let sequence =
            Arc::new_cyclic(|this| Self { this: this.clone(), setup, progress, _claim: claim });
        if is_detached && let Ok(live) = &mut sequence.progress.lock().live {
            live.itself = Some(sequence.clone());
        }
        sequence.end_if_idle();
        Ok(sequence)
    }

    /// One that requests name by an id, on any connection. It keeps itself until it ends or is let go,
    /// and its requests wait for [`Sequence::resume`]. Its caller cannot undo a request, so it ends
    /// when one is cancelled, times out or is lost.
    pub fn start_detached<'a>(
        setup: Setup,
        initial: impl IntoIterator<Item = Result<Initial<'a>>>,
    ) -> Result<Arc<Self>> {
        Self::new(setup, initial, true)
    }

    /// Does nothing unless its requests wait for this.
    pub fn resume(&self, done: &mut Completions) {
        if std::mem::take(&mut self.progress.lock().is_held) {
            self.pass_turn().into_iter().for_each(|first| done.push(first));
        }
    }

    /// From now on only its requests keep it.
    pub fn let_go(&self) {
        self.progress.lock().live.iter_mut().for_each(|live| live.itself = None);
    }

    pub fn model(&self) -> &str {
        &self.setup.model
    }

    pub fn map(&self) -> &StateMap {
        &self.setup.map
    }

    /// Fails with the reason, once it has ended.
    pub fn check_live(&self) -> Result<()> {
        self.progress.lock().live.as_ref().map(drop).map_err(Clone::clone)
    }

    /// The request must have been checked against the signature of [`Sequence::map`]. `controls` are
    /// further inputs for the model. Gives a poll group as [`Endpoint::submit`] does.
    pub fn submit<'a>(
        self: &Arc<Self>,
        request: Shared,
        controls: Vec<(String, Tensor)>,
        model: &'a dyn Endpoint,
        done: &mut Completions,
    ) -> Option<&'a Arc<PollGroup>> {
        let step = Step::new(self, request, controls, done);
        let mut progress = self.progress.lock();
        if !std::mem::replace(&mut progress.is_busy, true) {
            drop(progress);
            return step.launch(model, done);
        }
        let stream = step.stream();
        let is_stale = |it: &Arc<Step>| stream.is_some() && it.stream() == stream;
        let stale = progress.waiting.iter().find(|it| is_stale(it)).cloned();
        step.watch_deadline();
        progress.waiting.push_back(step);
        drop(progress);
        if let Some(stale) = stale {
            stale.cancel(&error!(Cancelled, "a newer request of its stream took its place"), done);
        }
        None
    }

    /// The caller has given up on request `id`, and may not know that it was answered. If it has
    /// changed the state, that is undone; or the sequence ends, if another has started from there.
    pub fn undo(&self, id: u64) {
        let mut progress = self.progress.lock();
        let is_waiting = progress.waiting.iter().any(|step| step.id() == id);
        let Ok(live) = &mut progress.live else { return };
        if live.undoable.take_if(|last| *last == id).is_some() {
            live.state.swap();
        } else if !is_waiting && live.last_kept.is_some_and(|last| id <= last) {
            progress.live = Err(lost(format_args!(
                "a request was cancelled or timed out after a later one had started from its state"
            )));
        }
    }

    /// Frees its state, and fails each further request. The first reason stands.
    pub fn end(&self, reason: Error) -> Error {
        let live = &mut self.progress.lock().live;
        let reason = live.as_ref().err().cloned().unwrap_or(reason);
        *live = Err(reason.clone());
        reason
    }

    /// For the error with which its model was not found. It ends if the model has gone.
    pub fn explain_absence(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::NotFound {
            self.lose_model("has been unloaded")
        } else {
            error
        }
    }

    fn lose_model(&self, cause: &str) -> Error {
        self.end(lost(format_args!("model {:?} {cause}", self.setup.model)))
    }

    /// Or else looks again when it could be.
    fn end_if_idle(&self) {
        let (limit, now) = (self.setup.map.idle_limit, Instant::now());
        let Progress { live: outcome, is_busy, .. } = &mut *self.progress.lock();
        let Ok(live) = outcome else { return };
        let due = if *is_busy { now } else { live.last_active } + limit;
        if due <= now {
            live.open.note_expiry();
            *outcome = Err(lost(format_args!(
                "it had no request for {limit:?}, which is its model's limit"
            )));
            return;
        }
        let this = self.this.clone();
        let look = move |_: &mut _| this.upgrade().iter().for_each(|it| it.end_if_idle());
        live.idle_alarm = Some(Alarm::at(due, look));
    }

    fn note_failure(&self, error: &Error, done: &mut Completions) {
        let is_the_models =
            matches!(error.kind(), ErrorKind::ModelError | ErrorKind::InvalidRequest);
        if !is_the_models && self.progress.lock().is_detached {
            self.end(lost(format_args!("one of its requests failed ({})", error.message())));
            self.resume(done);
        }
    }

    /// The request that had the turn is over. Gives the next.
    fn pass_turn(&self) -> Option<Arc<Step>> {
        let mut progress = self.progress.lock();
        progress.live.iter_mut().for_each(|live| live.last_active = Instant::now());
        let next = progress.waiting.pop_front();
        progress.is_busy = next.is_some();
        next
    }
}

pub fn lost(cause: std::fmt::Arguments<'_>) -> Error {
    error!(NotFound, "the state of this sequence is lost: {cause}; start a new sequence")
}
