//! Serves a model whose graph is cut in two. A request's body is batched like any other, and then its
//! tail runs by itself on the CPU.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_memory::{ALIGNMENT, Span};
use pillion_protocol::{Error, Result, Stats, error};
use pillion_scheduler::Urgency;
use pillion_tensor::signature::{Port, Signature};
use pillion_tensor::{Few, Tensor, memory_error};

use crate::completions::Completions;
use crate::execute::{Devices, PollGroup, Runner};
use crate::observe::Receipt;
use crate::quota::{Account, Resource};
use crate::request::{
    Answer, Control, Home, RequestBuilder, RequestKey, ResponseSink, Room, Shared, Ticket,
};

/// The ids of a request's two tickets.
const BODY: u64 = 0;
const TAIL: u64 = 1;

/// It lives until the last request that it has accepted is answered.
pub struct Tail {
    /// That of the whole model.
    pub signature: Arc<Signature>,
    /// Present until it is dropped.
    runner: Option<Runner>,
    devices: Arc<Devices>,
}

/// The sink of both halves' requests. Each strong reference must end in [`ResponseSink::release`].
struct Relay {
    this: Weak<Self>,
    tail: Arc<Tail>,
    request: Shared,
    /// The names of the outputs that each half is asked for.
    wanted: [Few<String>; 2],
    so_far: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    values: Vec<(String, Tensor)>,
    stats: Stats,
    own_compute_us: f64,
}

impl Tail {
    pub fn new(signature: Arc<Signature>, runner: Runner, devices: &Arc<Devices>) -> Arc<Self> {
        Arc::new(Self { signature, runner: Some(runner), devices: devices.clone() })
    }

    /// `request` is for the whole model.
    pub fn submit<'a>(
        self: &Arc<Self>,
        request: Shared,
        body: &'a Runner,
        done: &mut Completions,
    ) -> &'a Arc<PollGroup> {
        let (first, second) = (&body.plan().signature, &self.runner().plan().signature);
        let is_asked = |port: &&Port| {
            request.outputs.iter().any(|it| self.signature.outputs[it.index].name == port.name)
        };
        let of_tail: Few<_> = second.outputs.iter().filter(is_asked).map(name).collect();
        let is_taken = |port: &Port| second.inputs.iter().any(|input| input.name == port.name);
        let is_needed = |port: &&Port| is_asked(port) || (!of_tail.is_empty() && is_taken(port));
        let wanted = [first.outputs.iter().filter(is_needed).map(name).collect(), of_tail];
        let inputs = self.signature.inputs.iter().map(name).zip(request.inputs.iter().cloned());
        let so_far = Mutex::new(Progress { values: inputs.collect(), ..Progress::default() });
        let tail = self.clone();
        let relay =
            Arc::new_cyclic(|this| Relay { this: this.clone(), tail, request, wanted, so_far });
        relay.request.set_control(relay.this.clone(), done);
        let first = relay.half(BODY, first, relay.request.urgency);
        let first = first.map_err(|error| relay.request.fail(error));
        relay.release(done);
        first.map_or(body.poll_group(), |request| body.submit(request, done))
    }

    /// As [`Runner::drain`], once the body has been drained.
    pub fn drain(self: &Arc<Self>, patience: Duration, reason: &Error) {
        // A request may be between its halves.
        let called = Instant::now();
        while Arc::strong_count(self) > 1 && called.elapsed() < patience {
            std::thread::sleep(Duration::from_millis(2));
        }
        self.runner().drain(Duration::ZERO, reason);
    }

    fn runner(&self) -> &Runner {
        self.runner.as_ref().expect("only `drop` takes it")
    }
}

impl Drop for Tail {
    /// The last request may end on one of the threads that the runner waits for.
    fn drop(&mut self) {
        let mut runner = std::mem::ManuallyDrop::new(self.runner.take());
        runner.iter().for_each(Runner::close);
        let _ =
            std::thread::Builder::new().name("unload".into()).spawn(move || drop(runner.take()));
    }
}

fn name(port: &Port) -> String {
    port.name.clone()
}

impl Progress {
    fn value(&self, name: &str) -> Result<Tensor> {
        let found = self.values.iter().rfind(|(own, _)| own == name).map(|(_, it)| it.clone());
        found.ok_or_else(|| error!(ModelError, "neither half of the model gives {name:?}"))
    }

    /// The batch and its device are the body's.
    fn add(&mut self, half: u64, stats: Stats) {
        let sum = &mut self.stats;
        if half == BODY {
            return *sum = stats;
        }
        sum.queue_us += stats.queue_us;
        sum.compute_us += stats.compute_us;
        sum.bytes_copied += stats.bytes_copied;
    }
}

impl Relay {
    fn half(self: &Arc<Self>, half: u64, of: &Arc<Signature>, urgency: Urgency) -> Result<Shared> {
        let mut builder = RequestBuilder::derived(of);
        for port in &of.inputs {
            let value = self.so_far.lock().value(&port.name)?;
            builder.tensor(&port.name, value)?;
        }
        self.wanted[half as usize].iter().try_for_each(|name| builder.output(name, None, None))?;
        let ticket = Ticket { is_pinned: true, ..self.request.ticket.derive(half) };
        builder.finish(self, ticket, urgency, 0, None)
    }

    fn go_on(&self, half: u64, done: &mut Completions) -> Result<()> {
        if self.request.has_failed() {
            return Ok(());
        } else if half == BODY && !self.wanted[TAIL as usize].is_empty() {
            // The body's request holds it meanwhile.
            let (this, runner) = (self.this.upgrade().expect("it is held"), self.tail.runner());
            let urgency = Urgency { arrived: Instant::now(), stream: None, ..self.request.urgency };
            runner.submit(this.half(TAIL, &runner.plan().signature, urgency)?, done);
            return Ok(());
        }
        let (so_far, ports) =
            (std::mem::take(&mut *self.so_far.lock()), &self.tail.signature.outputs);
        let outputs =
            self.request.outputs.iter().map(|asked| so_far.value(&ports[asked.index].name));
        let outputs: Few<_> = outputs.collect::<Result<_>>()?;
        self.request.fill(&outputs, so_far.stats, so_far.own_compute_us, Vec::new());
        Ok(())
    }
}

impl ResponseSink for Relay {
    fn account(&self) -> Arc<Account> {
        self.request.account()
    }

    fn report_failure(&self, _: Ticket, error: &Error, done: &mut Completions) {
        self.request.clone().reject_at_once(error.clone(), done);
    }

    /// What the tail reads lies on the host, where its caller cannot change it.
    fn make_room(&self, ticket: Ticket, room: Room<'_>) -> Result<(Span, Home)> {
        let name = self.wanted[ticket.id as usize].get(room.at);
        let is_it = |port: &Port| Some(&port.name) == name;
        let is_read = self.tail.runner().plan().signature.inputs.iter().any(is_it);
        let mut asked =
            self.request.outputs.iter().map(|it| &self.tail.signature.outputs[it.index]);
        if let Some(at) = asked.position(is_it).filter(|_| ticket.id == TAIL || !is_read) {
            return Ok((self.request.place(Room { at, ..room })?.data, Home::Given));
        }
        let holding = self.account().hold(&[(Resource::HeldBytes, room.size + ALIGNMENT)])?;
        Ok((Span::private(room.size).map_err(memory_error)?.guarded_by(holding), Home::Given))
    }

    fn answer(
        &self,
        ticket: Ticket,
        outcome: Result<Answer<'_>>,
        receipt: &Receipt,
        done: &mut Completions,
    ) {
        let taken = outcome.map(|mut answer| {
            let mut so_far = self.so_far.lock();
            so_far.add(ticket.id, answer.stats);
            so_far.own_compute_us += receipt.own_compute_us;
            let names = self.wanted[ticket.id as usize].iter().cloned();
            so_far.values.extend(names.zip(answer.take_tensors()));
        });
        let outcome = taken.and_then(|()| self.go_on(ticket.id, done));
        outcome.unwrap_or_else(|error| self.request.fail(error));
    }

    fn release(self: Arc<Self>, done: &mut Completions) {
        Arc::into_inner(self).into_iter().for_each(|relay| relay.request.finish(done));
    }
}

impl Control for Relay {
    fn cancel(self: Arc<Self>, reason: &Error, done: &mut Completions) {
        // It may be between its halves.
        self.request.fail(reason.clone());
        let connection = self.request.urgency.owner.connection();
        self.tail.devices.cancel(connection, RequestKey::new(&*self, None), done);
        self.release(done);
    }
}
