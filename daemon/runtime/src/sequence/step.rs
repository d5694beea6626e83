//! One request of a sequence. It is the sink of the model's own request, which has the state too.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use pillion_memory::Span;
use pillion_protocol::{Error, Result};
use pillion_scheduler::Urgency;
use pillion_tensor::{Few, Tensor};

use super::Sequence;
use crate::alarm::Alarm;
use crate::completions::{Completion, Completions};
use crate::endpoint::Endpoint;
use crate::execute::PollGroup;
use crate::observe::Receipt;
use crate::quota::Account;
use crate::request::{
    Answer, Control, Home, RequestBuilder, RequestKey, ResponseSink, Room, Shared, Ticket,
};

/// Each strong reference to it must end in [`ResponseSink::release`].
pub(super) struct Step {
    this: Weak<Self>,
    sequence: Arc<Sequence>,
    request: Shared,
    controls: Vec<(String, Tensor)>,
    /// The outputs that the model is asked for: the caller's, and then the rest of the state.
    wanted: Few<usize>,
    /// Present while it waits for its turn, if it has a deadline.
    alarm: Mutex<Option<Alarm>>,
    /// What a provider or a pipeline has given to cancel the model's request with.
    control: Mutex<Option<Weak<dyn Control>>>,
    has_turn: AtomicBool,
    /// It has changed the state, and so can no longer fail. It is set under the sequence's lock.
    is_kept: AtomicBool,
}

impl Step {
    pub fn new(
        sequence: &Arc<Sequence>,
        request: Shared,
        controls: Vec<(String, Tensor)>,
        done: &mut Completions,
    ) -> Arc<Self> {
        let asked = || request.outputs.iter().map(|asked| asked.index);
        let state = sequence.map().pairs.iter().map(|pair| pair.output);
        let wanted = asked().chain(state.filter(|&it| asked().all(|own| own != it))).collect();
        let (sequence, (alarm, control, has_turn, is_kept)) =
            (sequence.clone(), Default::default());
        let step = Arc::new_cyclic(|this| {
            let this = this.clone();
            Self { this, sequence, request, controls, wanted, alarm, control, has_turn, is_kept }
        });
        step.request.set_control(step.this.clone(), done);
        step
    }

    pub fn id(&self) -> u64 {
        self.request.ticket.id
    }

    pub fn stream(&self) -> Option<u64> {
        self.request.urgency.stream
    }

    pub fn watch_deadline(&self) {
        *self.alarm.lock() = self.request.set_alarm(self.this.clone());
    }

    /// It has the turn, and had no wait for it.
    pub fn launch<'a>(
        self: Arc<Self>,
        model: &'a dyn Endpoint,
        done: &mut Completions,
    ) -> Option<&'a Arc<PollGroup>> {
        self.has_turn.store(true, Relaxed);
        let group = self.pass_on(model, self.request.urgency.arrived, done);
        self.release(done);
        group
    }

    fn pass_on<'a>(
        self: &Arc<Self>,
        model: &'a dyn Endpoint,
        arrived: Instant,
        done: &mut Completions,
    ) -> Option<&'a Arc<PollGroup>> {
        let own = self.models_request(model, arrived).map_err(|error| self.request.fail(error));
        model.submit(own.ok()?, done)
    }

    fn models_request(self: &Arc<Self>, model: &dyn Endpoint, arrived: Instant) -> Result<Shared> {
        let (Self { sequence, request, .. }, setup) = (&**self, &self.sequence.setup);
        let (map, mut builder) = (sequence.map(), RequestBuilder::derived(model.signature()));
        if model.fingerprint() != setup.fingerprint {
            return Err(sequence.lose_model("has been replaced"));
        }
        builder.parameters = model.parameters(request.parameters.clone());
        for (port, input) in map.signature.inputs.iter().zip(&request.inputs) {
            builder.tensor(&port.name, input.clone())?;
        }
        self.controls.iter().try_for_each(|(name, it)| builder.tensor(name, it.clone()))?;
        for &index in &self.wanted {
            builder.output(&map.signature.outputs[index].name, None, None)?;
        }
        let mut progress = sequence.progress.lock();
        let live = progress.live.as_mut().map_err(|reason| reason.clone())?;
        live.undoable = None;
        for (at, pair) in map.pairs.iter().enumerate() {
            let state = live.state.read(map, at, &request.inputs, &setup.account)?;
            builder.tensor(&pair.input.name, state)?;
        }
        drop(progress);
        let ticket =
            Ticket { is_pinned: true, window: request.ticket.window, ..request.ticket.derive(0) };
        builder.finish(self, ticket, Urgency { arrived, stream: None, ..request.urgency }, 0, None)
    }

    /// Gives the caller its outputs, and then takes the new state.
    fn keep(&self, mut answer: Answer<'_>, receipt: &Receipt) -> Result<()> {
        let Self { sequence, request, .. } = self;
        let outputs: Few<_> = answer.take_tensors().take(request.outputs.len()).collect();
        match answer.is_end {
            true => request.end_stream(),
            false => {
                request.fill(&outputs, answer.stats, receipt.own_compute_us, answer.steps.to_vec())
            }
        }
        request.check_intact()?;
        let mut progress = sequence.progress.lock();
        let live = progress.live.as_mut().map_err(|reason| reason.clone())?;
        live.state.check_written(sequence.map())?;
        if !request.has_failed() {
            live.state.swap();
            live.open.set_bytes(live.state.bytes());
            live.undoable = Some(self.id());
            live.last_kept = live.last_kept.max(live.undoable);
            self.is_kept.store(true, Relaxed);
        }
        Ok(())
    }
}

/// Its wait is over.
impl Completion for Step {
    fn deliver(self: Arc<Self>, done: &mut Completions) {
        let Self { sequence, request, .. } = &*self;
        self.has_turn.store(true, Relaxed);
        *self.alarm.lock() = None;
        let mut launch = |model: &dyn Endpoint| {
            self.pass_on(model, Instant::now(), done);
            Ok(())
        };
        if !request.has_failed()
            && let Err(error) = sequence.setup.directory.with_step(sequence.model(), &mut launch)
        {
            request.fail(sequence.explain_absence(error));
        }
        self.release(done);
    }
}

impl ResponseSink for Step {
    fn account(&self) -> Arc<Account> {
        self.sequence.setup.account.clone()
    }

    fn report_failure(&self, _: Ticket, error: &Error, done: &mut Completions) {
        self.request.clone().reject_at_once(error.clone(), done);
    }

    /// State never lies where the caller can change it. One that asks for it gets a copy.
    fn make_room(&self, _: Ticket, room: Room<'_>) -> Result<(Span, Home)> {
        let (map, account) = (self.sequence.map(), &self.sequence.setup.account);
        let Some(at) = map.fed_by(self.wanted[room.at]) else {
            return Ok((self.request.place(room)?.data, Home::Given));
        };
        let mut progress = self.sequence.progress.lock();
        let live = progress.live.as_mut().map_err(|reason| reason.clone())?;
        Ok((live.state.room(map, at, room, account)?, Home::Given))
    }

    fn set_control(&self, _: Ticket, control: Weak<dyn Control>, _: &mut Completions) {
        *self.control.lock() = Some(control);
    }

    /// Only a model with no state streams.
    fn take_part(&self, _: Ticket, mut part: Answer<'_>, done: &mut Completions) {
        let outputs: Few<_> = part.take_tensors().collect();
        self.request.fill(&outputs, part.stats, part.stats.compute_us, part.steps.to_vec());
        if !self.request.has_failed() {
            self.request.send_part(done);
        }
    }

    fn answer(
        &self,
        _: Ticket,
        outcome: Result<Answer<'_>>,
        receipt: &Receipt,
        _: &mut Completions,
    ) {
        let kept = outcome.and_then(|answer| self.keep(answer, receipt));
        kept.unwrap_or_else(|error| self.request.fail(error));
    }

    fn release(self: Arc<Self>, done: &mut Completions) {
        let Some(Self { sequence, request, has_turn, .. }) = Arc::into_inner(self) else { return };
        request.failure().inspect(|error| sequence.note_failure(error, done));
        let next = has_turn.into_inner().then(|| sequence.pass_turn()).flatten();
        request.finish(done);
        next.into_iter().for_each(|next| done.push(next));
    }
}

impl Control for Step {
    fn credit(self: Arc<Self>, parts: usize, done: &mut Completions) {
        let control = self.control.lock().as_ref().and_then(Weak::upgrade);
        control.into_iter().for_each(|control| control.credit(parts, done));
        self.release(done);
    }

    fn cancel(self: Arc<Self>, reason: &Error, done: &mut Completions) {
        let mut progress = self.sequence.progress.lock();
        if !self.is_kept.load(Relaxed) {
            self.request.fail(reason.clone());
        }
        let place = progress.waiting.iter().position(|other| Arc::ptr_eq(other, &self));
        let waiting = place.and_then(|at| progress.waiting.remove(at));
        drop(progress);
        if let Some(waiting) = waiting {
            waiting.release(done);
        } else {
            let control = self.control.lock().as_ref().and_then(Weak::upgrade);
            control.into_iter().for_each(|control| control.cancel(reason, done));
            let connection = self.request.urgency.owner.connection();
            self.sequence.setup.devices.cancel(connection, RequestKey::new(&*self, None), done);
        }
        self.release(done);
    }
}
