//! Carries out what one request's flow says. It is the caller of each step's request, and goes
//! with the last of those, which answers its own.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use pillion_memory::Span;
use pillion_protocol::{Error, Result, Stats, error};
use pillion_scheduler::Urgency;
use pillion_tensor::{Copier, Few, Tensor};

use super::flow::{Action, FAN_OUT, Flow, Place};
use super::graph::{STEPS, StepId, ValueId, in_step};
use super::tally::Tally;
use super::{Bound, tensors};
use crate::endpoint::Endpoint;
use crate::observe::Receipt;
use crate::quota::Account;
use crate::request::{
    Answer, Data, Home, RequestBuilder, ResponseSink, Room, Shared, Steered, Ticket, later,
};

pub struct Run {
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
    reins: Vec<(u64, Weak<dyn Steered>)>,
}

impl Run {
    pub fn start(pipeline: &Arc<Bound>, request: Shared) {
        static SEQUENCE: AtomicU64 = AtomicU64::new(1);
        let (flow, tally) =
            (Flow::new(&pipeline.graph, tensors::is_true), Tally::new(&pipeline.graph));
        let state = State { flow, tally, is_driven: false, failure: None, reins: Vec::new() };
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
        run.request.be_steered_by(run.this.clone());
        run.tell(|state| state.flow.start(run.request.inputs.iter().cloned()));
    }

    /// Passes an event on to the flow, and has what follows from it done.
    fn tell(&self, event: impl FnOnce(&mut State) -> Result<()>) {
        let mut state = self.state.lock();
        let outcome = if state.failure.is_none() { event(&mut state) } else { Ok(()) };
        let must_drive =
            !state.flow.actions.is_empty() && !std::mem::replace(&mut state.is_driven, true);
        drop(state);
        match (outcome, self.this.upgrade()) {
            (Err(error), _) => self.fail(error),
            (Ok(()), Some(this)) if must_drive => later::run(move || this.drive()),
            _ => {}
        }
    }

    fn drive(self: Arc<Self>) {
        loop {
            let mut state = self.state.lock();
            let Some(action) = state.flow.actions.pop_front() else {
                state.is_driven = false;
                return;
            };
            drop(state);
            let outcome = match action {
                Action::Run(place, inputs) => {
                    self.launch(place, inputs).map_err(|it| self.blame(place, it))
                }
                Action::Join(place, parts) => {
                    self.join(place, parts).map_err(|it| self.blame(place, it))
                }
                Action::Credit(source) => {
                    self.credit_source(source, 1);
                    Ok(())
                }
                Action::Emit(outputs) => self.deliver(&outputs).map(|()| self.request.send_part()),
                Action::Finish(Some(outputs)) => self.deliver(&outputs),
                Action::Finish(None) => {
                    self.request.end_stream();
                    Ok(())
                }
            };
            outcome.unwrap_or_else(|error| self.fail(error));
        }
    }

    fn launch(self: &Arc<Self>, place: Place, inputs: Few<Tensor>) -> Result<()> {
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
            let mut draft = RequestBuilder::derived(model.signature());
            draft.parameters = self.request.parameters.clone();
            for ((name, _), Tensor { layout, data }) in step.inputs.iter().zip(&mut inputs) {
                draft.input(name, layout, Data::Shared(data))?;
            }
            step.outputs.iter().try_for_each(|(name, _)| draft.output(name, None, None))?;
            let request = draft.finish(self, ticket, urgency, 0, None)?;
            match &caches[place.step] {
                Some(cache) => cache.submit(request, model, &mut |_| ()),
                None => model.submit(request, &mut |_| ()),
            }
            Ok(())
        })?;
        // Whoever failed the run meanwhile did not find this step.
        if self.state.lock().failure.is_some() {
            self.stop_steps();
        }
        Ok(())
    }

    fn join(&self, place: Place, parts: Vec<Vec<Tensor>>) -> Result<()> {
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
        self.tell(|state| {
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
            Some(at) => Ok(self.request.place(Room { at, ..room })?.data),
            None => {
                self.has_used_a_gpu.fetch_or(room.gpu.is_some(), Relaxed);
                self.pipeline.scratch.take(room.gpu, room.size, &self.account)
            }
        }
    }

    fn deliver(&self, outputs: &[Option<Tensor>]) -> Result<()> {
        let ports = &self.pipeline.graph.signature.outputs;
        let asked = self.request.outputs.iter().map(|asked| {
            outputs[asked.index].clone().map_or_else(|| tensors::empty(&ports[asked.index]), Ok)
        });
        let copied = self.request.deliver_all(&asked.collect::<Result<Few<_>>>()?)?;
        let (mut stats, compute_us, steps) = self.state.lock().tally.take();
        stats.bytes_copied += copied as u64;
        self.request.record_whole(stats, compute_us, steps);
        Ok(())
    }

    fn credit_source(&self, source: StepId, parts: usize) {
        let state = self.state.lock();
        let task =
            state.reins.iter().find(|&&(id, _)| id == source as u64).map(|(_, it)| it.clone());
        drop(state);
        task.and_then(|task| task.upgrade()).into_iter().for_each(|task| task.credit(parts));
    }

    fn blame(&self, place: Place, error: Error) -> Error {
        in_step(&self.pipeline.graph.steps[place.step].name, error)
    }

    /// The first failure stands.
    fn fail(&self, error: Error) {
        let mut state = self.state.lock();
        if state.failure.is_some() {
            return;
        }
        state.failure = Some(error.clone());
        state.flow.abandon();
        drop(state);
        self.request.fail(error);
        self.this.upgrade().into_iter().for_each(|this| later::run(move || this.stop_steps()));
    }

    fn stop_steps(&self) {
        let (reins, reason) =
            (self.state.lock().reins.clone(), error!(Cancelled, "its pipeline has failed"));
        reins
            .iter()
            .filter_map(|(_, task)| task.upgrade())
            .for_each(|task| task.cancel(reason.clone()));
        let connection = self.request.urgency.owner.connection();
        self.pipeline.devices.cancel(connection, |request| request.is_from(self));
    }
}

fn place(ticket: Ticket) -> Place {
    Place { step: (ticket.id % STEPS as u64) as StepId, part: ticket.id / STEPS as u64 }
}

impl ResponseSink for Run {
    fn account(&self) -> Arc<Account> {
        self.account.clone()
    }

    fn forewarn(&self, ticket: Ticket, error: &Error) {
        let error = self.blame(place(ticket), error.clone());
        self.request.clone().fail_at_once(error.clone());
        self.fail(error);
    }

    fn make_room(&self, ticket: Ticket, room: Room<'_>) -> Result<(Span, Home)> {
        let step = &self.pipeline.graph.steps[place(ticket).step];
        let value = step.outputs.get(room.at).map(|&(_, value)| value);
        Ok((self.room_for(value, room)?, Home::Given))
    }

    fn take_reins(&self, ticket: Ticket, task: Weak<dyn Steered>) {
        self.state.lock().reins.push((ticket.id, task));
    }

    fn take_part(&self, ticket: Ticket, mut part: Answer<'_>) {
        let (source, stats) = (place(ticket).step, part.stats);
        self.tell(|state| {
            state.tally.add(source, &stats, stats.compute_us);
            state.flow.part(source, part.take_tensors())
        });
    }

    fn answer(&self, ticket: Ticket, outcome: Result<Answer<'_>>, receipt: &Receipt) {
        let place = place(ticket);
        let streams = self.pipeline.graph.steps[place.step].streams();
        self.tell(|state| {
            state.reins.retain(|&(id, _)| id != ticket.id);
            let mut answer = outcome.map_err(|error| self.blame(place, error))?;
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
}

impl Steered for Run {
    fn credit(self: Arc<Self>, parts: usize) {
        self.pipeline
            .graph
            .streamed
            .into_iter()
            .for_each(|source| self.credit_source(source, parts));
    }

    fn cancel(self: Arc<Self>, reason: Error) {
        self.fail(reason);
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if *self.has_used_a_gpu.get_mut() {
            self.pipeline.scratch.trim();
        }
    }
}
