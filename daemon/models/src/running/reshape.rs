//! Shows a model to its callers with the shapes that its repository's `reshape` hides.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pillion_memory::Span;
use pillion_protocol::{Error, Result, fail};
use pillion_repository::ports::{self, Stated};
use pillion_repository::proto::ModelConfig;
use pillion_runtime::completions::Completions;
use pillion_runtime::execute::Devices;
use pillion_runtime::observe::Receipt;
use pillion_runtime::quota::Account;
use pillion_runtime::request::{
    Answer, Control, Home, RequestBuilder, RequestKey, ResponseSink, Room, Shared, Ticket,
};
use pillion_tensor::signature::{Axis, Port, Signature};
use pillion_tensor::{Few, Layout, Tensor};

pub struct Reshaping {
    pub outer: Arc<Signature>,
    /// By the model's inputs, and by its outputs.
    inputs: Vec<Option<Stated>>,
    outputs: Vec<Option<Stated>>,
    devices: Arc<Devices>,
}

/// The sink of the model's own request. No byte is copied on the way in or out.
struct Relay {
    reshaping: Arc<Reshaping>,
    request: Shared,
    /// What a sequence has given to cancel the model's request with.
    control: Mutex<Option<Weak<dyn Control>>>,
}

impl Reshaping {
    /// `None` if nothing is reshaped.
    pub fn new(
        config: &ModelConfig,
        model: &Signature,
        devices: &Arc<Devices>,
    ) -> Result<Option<Arc<Self>>> {
        Ok(Self::between(ports::inputs(config)?, ports::outputs(config)?, model, devices))
    }

    /// Likewise, for these of the model's tensors.
    pub fn between(
        inputs: Vec<Stated>,
        outputs: Vec<Stated>,
        model: &Signature,
        devices: &Arc<Devices>,
    ) -> Option<Arc<Self>> {
        let pair = |ports: &[Port], mut stated: Vec<Stated>| -> (Vec<_>, Vec<_>) {
            stated.retain(|it| it.outer != it.inner);
            let pair = |port: &Port| {
                let own = stated
                    .iter()
                    .position(|it| it.outer.name == port.name)
                    .map(|at| stated.swap_remove(at));
                let shape = own.as_ref().map_or(port, |it| &it.outer).shape.clone();
                (Port { shape, ..port.passed_on() }, own)
            };
            ports.iter().map(pair).unzip()
        };
        let (takes, inputs) = pair(&model.inputs, inputs);
        let (gives, outputs) = pair(&model.outputs, outputs);
        let is_needed = inputs.iter().chain(&outputs).any(Option::is_some);
        let outer = Arc::new(Signature { inputs: takes, outputs: gives });
        is_needed.then(|| Arc::new(Self { outer, inputs, outputs, devices: devices.clone() }))
    }

    /// The request for `model` itself. `None` if `request` has failed.
    pub fn translate(
        self: &Arc<Self>,
        request: Shared,
        model: &Arc<Signature>,
        done: &mut Completions,
    ) -> Option<Shared> {
        let relay = Arc::new(Relay { reshaping: self.clone(), request, control: Mutex::default() });
        relay.request.set_control(Arc::<Relay>::downgrade(&relay), done);
        let inner = relay.inner_request(model).map_err(|error| relay.request.fail(error));
        relay.release(done);
        inner.ok()
    }
}

/// Each free axis keeps its length.
fn reshape(layout: &Layout, from: &Port, to: &Port) -> Result<Layout> {
    if layout.is_absent() {
        return Ok(layout.clone());
    } else if !from.accepts(layout) {
        fail!(ModelError, "config.pbtxt reshapes {}, but the tensor is {layout}", from.spec());
    }
    let axes = from.shape.iter().flatten().zip(&layout.shape);
    let mut free = axes.filter(|(axis, _)| matches!(axis, Axis::Free(_))).map(|(_, &it)| it);
    let length = |axis: &Axis| if let &Axis::Fixed(it) = axis { Some(it) } else { free.next() };
    Ok(Layout {
        dtype: layout.dtype,
        shape: to.shape.iter().flatten().filter_map(length).collect(),
    })
}

impl Relay {
    fn inner_request(self: &Arc<Self>, model: &Arc<Signature>) -> Result<Shared> {
        let (Self { reshaping, request, .. }, mut builder) =
            (&**self, RequestBuilder::derived(model));
        for ((port, stated), Tensor { layout, data }) in
            model.inputs.iter().zip(&reshaping.inputs).zip(&request.inputs)
        {
            let reshaped =
                stated.as_ref().map(|it| reshape(layout, &it.outer, &it.inner)).transpose()?;
            let layout = reshaped.unwrap_or_else(|| layout.clone());
            builder.tensor(&port.name, Tensor { layout, data: data.clone() })?;
        }
        for asked in &request.outputs {
            builder.output(&model.outputs[asked.index].name, None, None)?;
        }
        builder.parameters = request.parameters.clone();
        let ticket = Ticket { is_pinned: true, ..request.ticket.derive(0) };
        builder.finish(self, ticket, request.urgency, 0, None)
    }

    fn outer_layout(&self, at: usize, layout: &Layout) -> Result<Layout> {
        let stated = self.reshaping.outputs[self.request.outputs[at].index].as_ref();
        stated.map_or_else(|| Ok(layout.clone()), |it| reshape(layout, &it.inner, &it.outer))
    }

    fn deliver(&self, mut answer: Answer<'_>, receipt: &Receipt) -> Result<()> {
        let output = |(at, it): (usize, Tensor)| {
            Ok(Tensor { layout: self.outer_layout(at, &it.layout)?, ..it })
        };
        let outputs: Few<_> =
            answer.take_tensors().enumerate().map(output).collect::<Result<_>>()?;
        self.request.fill(&outputs, answer.stats, receipt.own_compute_us, Vec::new());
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

    fn make_room(&self, _: Ticket, room: Room<'_>) -> Result<(Span, Home)> {
        let layout = &self.outer_layout(room.at, room.layout)?;
        Ok((self.request.place(Room { layout, ..room })?.data, Home::Given))
    }

    fn set_control(&self, _: Ticket, control: Weak<dyn Control>, _: &mut Completions) {
        *self.control.lock() = Some(control);
    }

    fn answer(
        &self,
        _: Ticket,
        outcome: Result<Answer<'_>>,
        receipt: &Receipt,
        _: &mut Completions,
    ) {
        let delivered = outcome.and_then(|answer| self.deliver(answer, receipt));
        delivered.unwrap_or_else(|error| self.request.fail(error));
    }

    fn release(self: Arc<Self>, done: &mut Completions) {
        Arc::into_inner(self).into_iter().for_each(|relay| relay.request.finish(done));
    }
}

impl Control for Relay {
    fn cancel(self: Arc<Self>, reason: &Error, done: &mut Completions) {
        let control = self.control.lock().as_ref().and_then(Weak::upgrade);
        control.into_iter().for_each(|control| control.cancel(reason, done));
        let connection = self.request.urgency.owner.connection();
        self.reshaping.devices.cancel(connection, RequestKey::new(&*self, None), done);
        self.release(done);
    }
}
