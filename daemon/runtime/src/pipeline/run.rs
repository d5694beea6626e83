//! Carries out what one request's flow says. It is the sink of each step's request, and the last of
//! those to let go of it finishes its own.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use pillion_memory::Span;
use pillion_protocol::{Error, Result, Stats, error};
use pillion_scheduler::Urgency;
use pillion_tensor::{Copier, Few, Layout, Tensor};

use super::flow::{Action, FAN_OUT, Flow, Place};
use super::graph::{Graph, STEPS, StepId, ValueId, in_step};
use super::refit::Refit;
use super::tally::Tally;
use super::tensors::{self, Scratch};
use crate::cache::Cache;
use crate::completions::{Completion, Completions};
use crate::endpoint::{Directory, Endpoint};
use crate::execute::Devices;
use crate::observe::Receipt;
use crate::quota::Account;
use crate::request::{
    Answer, Asked, Control, Home, RequestBuilder, RequestKey, ResponseSink, Room, Shared, Ticket,
};

/// What a pipeline's requests in flight share, and keep if it is replaced.
pub(super) struct Bound {
    pub graph: Arc<Graph>,
    pub directory: Arc<dyn Directory>,
    pub devices: Arc<Devices>,
    /// By step.
    pub caches: Vec<Option<Arc<Cache>>>,
    /// By step: what sets its `latest_only` requests apart from others to the same model.
    pub salts: Vec<u64>,
    pub scratch: Scratch,
}

/// Each strong reference to it must end in [`ResponseSink::release`].
pub(super) struct Run {
    this: Weak<Self>,
    pipeline: Arc<Bound>,
    account: Arc<Account>,
    sequence: u64,
    has_used_a_gpu: AtomicBool,
    state: Mutex<State>,
    request: Shared,
}

struct State {
    flow: Flow<Tensor>,
    tally: Tally,
    /// One thread at a time does the flow's actions, which keeps them in order.
    is_driven: bool,
    failure: Option<Error>,
    /// Of the steps in flight that have any, by their tickets' ids.
    controls: Vec<(u64, Weak<dyn Control>)>,
}

impl Run {
    pub fn start(pipeline: &Arc<Bound>, request: Shared, done: &mut Completions) {
        static SEQUENCE: AtomicU64 = AtomicU64::new(1);
        let (flow, tally) =
            (Flow::new(&pipeline.graph, tensors::is_true), Tally::new(&pipeline.graph));
        let state = State { flow, tally, is_driven: false, failure: None, controls: Vec::new() };
        let run = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            pipeline: pipeline.clone(),
            account: request.account(),
            sequence: match request.ticket.sequence {
                0 => SEQUENCE.fetch_add(1, Relaxed),
                outer => outer,
            },
            has_used_a_gpu: AtomicBool::new(false),
            state: Mutex::new(state),
            request,
        });
        run.request.set_control(run.this.clone(), done);
        run.update(done, |state| state.flow.start(run.request.inputs.iter().cloned()));
        run.release(done);
    }

    /// Passes an event on to the flow, and has what follows from it done.
    fn update(&self, done: &mut Completions, event: impl FnOnce(&mut State) -> Result<()>) {
        let mut state = self.state.lock();
        let outcome = if state.failure.is_none() { event(&mut state) } else { Ok(()) };
        let must_drive =
            !state.flow.actions.is_empty() && !std::mem::replace(&mut state.is_driven, true);
        drop(state);
        match outcome {
            Err(error) => self.fail(error, done),
            Ok(()) if must_drive => self.this.upgrade().into_iter().for_each(|it| done.push(it)),
            Ok(()) => {}
        }
    }

    fn drive(self: &Arc<Self>, done: &mut Completions) {
        loop {
            let mut state = self.state.lock();
            let Some(action) = state.flow.actions.pop_front() else {
                state.is_driven = false;
                return;
            };
            drop(state);
            let outcome = match action {
                Action::Run(place, inputs) => {
                    self.launch(place, inputs, done).map_err(|it| self.in_step(place, it))
                }
                Action::Join(place, parts) => {
                    self.join(place, parts, done).map_err(|it| self.in_step(place, it))
                }
                Action::Credit(source) => {
                    self.credit_source(source, 1, done);
                    Ok(())
                }
                Action::Emit(outputs) => {
                    self.deliver_outputs(&outputs).map(|()| self.request.send_part(done))
                }
                Action::Finish(Some(outputs)) => self.deliver_outputs(&outputs),
                Action::Finish(None) => {
                    self.request.end_stream();
                    Ok(())
                }
            };
            outcome.unwrap_or_else(|error| self.fail(error, done));
        }
    }

    fn launch(
        self: &Arc<Self>,
        place: Place,
        inputs: Few<Tensor>,
        done: &mut Completions,
    ) -> Result<()> {
        let Bound { graph, directory, caches, salts, .. } = &*self.pipeline;
        let step = &graph.steps[place.step];
        let window = match step.streams() {
            true if graph.streamed == Some(place.step) => self.request.ticket.window,
            true => FAN_OUT,
            false => 0,
        };
        let id = place.part * STEPS as u64 + place.step as u64;
        let ticket = Ticket { window, sequence: self.sequence, ..self.request.ticket.derive(id) };
        let stream = self.request.urgency.stream.filter(|_| step.scope.is_none());
        let stream = stream.map(|key| key.rotate_left(1) ^ salts[place.step]);
        let urgency = Urgency { arrived: Instant::now(), stream, ..self.request.urgency };
        let mut inputs = inputs.into_iter();
        directory.with_step(step.model().unwrap_or_default(), &mut |model: &dyn Endpoint| {
            let mut builder = RequestBuilder::derived(model.signature());
            builder.parameters = self.request.parameters.clone();
            for (at, ((name, _), mut input)) in step.inputs.iter().zip(&mut inputs).enumerate() {
                refit(&step.refits, at, &mut input.layout);
                builder.tensor(name, input)?;
            }
            step.outputs.iter().try_for_each(|(name, _)| builder.output(name, None, None))?;
            let request = builder.finish(self, ticket, urgency, 0, None)?;
            let request = match &caches[place.step] {
                Some(cache) => cache.filter(request, model, done),
                None => Some(request),
            };
            request.map(|request| model.submit(request, done));
            Ok(())
        })?;
        // Whoever failed the run meanwhile did not find this step.
        if self.state.lock().failure.is_some() {
            self.stop_steps(done);
        }
        Ok(())
    }

    fn join(&self, place: Place, parts: Vec<Vec<Tensor>>, done: &mut Completions) -> Result<()> {
        let (graph, started, mut stats) = (&self.pipeline.graph, Instant::now(), Stats::default());
        let join = |(&(_, value), parts): (&(String, ValueId), Vec<Tensor>)| {
            let layout = tensors::joined_layout(&graph.values[value].port, &parts)?;
            let spans = parts.iter().map(|part| &part.data).filter(|data| !data.is_empty());
            let (size, gpu) =
                (spans.clone().map(Span::len).sum(), spans.clone().next().and_then(Span::gpu));
            let data = self
                .room_for(Some(value), Room { at: 0, layout: &layout, size, gpu, is_real: true })?;
            stats.bytes_copied += Copier::with(|copier| copier.join(&data, spans))? as u64;
            Ok(Tensor { layout, data })
        };
        let outputs: Few<_> =
            graph.steps[place.step].outputs.iter().zip(parts).map(join).collect::<Result<_>>()?;
        stats.compute_us = started.elapsed().as_secs_f64() * 1e6;
        self.update(done, |state| {
            state.tally.add(place.step, &stats, 0.0);
            state.flow.done(place, outputs.into_iter())
        });
        Ok(())
    }

    /// A tensor that is only an output is made where the caller will find it.
    fn room_for(&self, value: Option<ValueId>, room: Room<'_>) -> Result<Span> {
        let graph = &self.pipeline.graph;
        let only_use =
            value.filter(|&value| graph.streamed.is_none() && graph.values[value].uses == 1);
        let mut asked = self.request.outputs.iter().map(|asked| graph.outputs[asked.index]);
        match asked.position(|output| Some(output) == only_use) {
            Some(at) => {
                let mut layout = room.layout.clone();
                refit(&graph.refits, self.request.outputs[at].index, &mut layout);
                Ok(self.request.place(Room { at, layout: &layout, ..room })?.data)
            }
            None => {
                self.has_used_a_gpu.fetch_or(room.gpu.is_some(), Relaxed);
                self.pipeline.scratch.take(room.gpu, room.size, &self.account)
            }
        }
    }

    fn deliver_outputs(&self, outputs: &[Option<Tensor>]) -> Result<()> {
        let Graph { signature, refits, .. } = &*self.pipeline.graph;
        let asked = self.request.outputs.iter().map(|&Asked { index, .. }| {
            let Some(mut output) = outputs[index].clone() else {
                return tensors::empty(&signature.outputs[index]);
            };
            refit(refits, index, &mut output.layout);
            Ok(output)
        });
        let copied = self.request.deliver_all(&asked.collect::<Result<Few<_>>>()?)?;
        let (mut stats, compute_us, steps) = self.state.lock().tally.take();
        stats.bytes_copied += copied as u64;
        self.request.record_whole(stats, compute_us, steps);
        Ok(())
    }

    fn credit_source(&self, source: StepId, parts: usize, done: &mut Completions) {
        let state = self.state.lock();
        let task =
            state.controls.iter().find(|&&(id, _)| id == source as u64).map(|(_, it)| it.clone());
        drop(state);
        task.and_then(|task| task.upgrade()).into_iter().for_each(|task| task.credit(parts, done));
    }

    fn in_step(&self, place: Place, error: Error) -> Error {
        in_step(&self.pipeline.graph.steps[place.step].name, error)
    }

    /// The first failure stands.
    fn fail(&self, error: Error, done: &mut Completions) {
        let mut state = self.state.lock();
        if state.failure.is_some() {
            return;
        }
        state.failure = Some(error.clone());
        state.flow.abandon();
        drop(state);
        self.request.fail(error);
        self.stop_steps(done);
    }

    fn stop_steps(&self, done: &mut Completions) {
        let (controls, reason) =
            (self.state.lock().controls.clone(), error!(Cancelled, "its pipeline has failed"));
        controls
            .iter()
            .filter_map(|(_, task)| task.upgrade())
            .for_each(|task| task.cancel(&reason, done));
        let connection = self.request.urgency.owner.connection();
        self.pipeline.devices.cancel(connection, RequestKey::new(self, None), done);
    }
}

fn refit(refits: &[Option<Refit>], at: usize, layout: &mut Layout) {
    refits.get(at).into_iter().flatten().for_each(|refit| refit.apply(layout));
}

fn place(ticket: Ticket) -> Place {
    Place { step: (ticket.id % STEPS as u64) as StepId, part: ticket.id / STEPS as u64 }
}

impl ResponseSink for Run {
    fn account(&self) -> Arc<Account> {
        self.account.clone()
    }

    fn report_failure(&self, ticket: Ticket, error: &Error, done: &mut Completions) {
        let error = self.in_step(place(ticket), error.clone());
        self.request.clone().reject_at_once(error.clone(), done);
        self.fail(error, done);
    }

    fn make_room(&self, ticket: Ticket, room: Room<'_>) -> Result<(Span, Home)> {
        let step = &self.pipeline.graph.steps[place(ticket).step];
        let value = step.outputs.get(room.at).map(|&(_, value)| value);
        Ok((self.room_for(value, room)?, Home::Given))
    }

    fn set_control(&self, ticket: Ticket, task: Weak<dyn Control>, _: &mut Completions) {
        self.state.lock().controls.push((ticket.id, task));
    }

    fn take_part(&self, ticket: Ticket, mut part: Answer<'_>, done: &mut Completions) {
        let (source, stats) = (place(ticket).step, part.stats);
        self.update(done, |state| {
            state.tally.add(source, &stats, stats.compute_us);
            state.flow.part(source, part.take_tensors())
        });
    }

    fn answer(
        &self,
        ticket: Ticket,
        outcome: Result<Answer<'_>>,
        receipt: &Receipt,
        done: &mut Completions,
    ) {
        let place = place(ticket);
        let streams = self.pipeline.graph.steps[place.step].streams();
        self.update(done, |state| {
            state.controls.retain(|&(id, _)| id != ticket.id);
            let mut answer = outcome.map_err(|error| self.in_step(place, error))?;
            if !answer.is_end {
                state.tally.add(place.step, &answer.stats, receipt.own_compute_us);
            }
            match streams {
                false => state.flow.done(place, answer.take_tensors()),
                true if answer.is_end => state.flow.ended(place.step),
                // Its model has been replaced by one that does not stream.
                true => (state.flow.part(place.step, answer.take_tensors()))
                    .and_then(|()| state.flow.ended(place.step)),
            }
        });
    }

    fn release(self: Arc<Self>, done: &mut Completions) {
        let Some(Self { pipeline, has_used_a_gpu, state, request, .. }) = Arc::into_inner(self)
        else {
            return;
        };
        drop(state);
        if has_used_a_gpu.into_inner() {
            pipeline.scratch.trim();
        }
        request.finish(done);
    }
}

/// Its flow has actions.
impl Completion for Run {
    fn deliver(self: Arc<Self>, done: &mut Completions) {
        self.drive(done);
        self.release(done);
    }
}

impl Control for Run {
    fn credit(self: Arc<Self>, parts: usize, done: &mut Completions) {
        if let Some(source) = self.pipeline.graph.streamed {
            self.credit_source(source, parts, done);
        }
        self.release(done);
    }

    fn cancel(self: Arc<Self>, reason: &Error, done: &mut Completions) {
        self.fail(reason.clone(), done);
        self.release(done);
    }
}
