//! Runs a picture through its model, as a request like any other client's.

use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use pillion_memory::Span;
use pillion_models::{Found, Models};
use pillion_protocol::{DType, Result, error, fail};
use pillion_runtime::completions::Completions;
use pillion_runtime::endpoint::Endpoint;
use pillion_runtime::observe::Receipt;
use pillion_runtime::quota::Account;
use pillion_runtime::request::{
    Answer, Control, Data, Home, RequestBuilder, RequestKey, ResponseSink, Room, Ticket,
};
use pillion_tensor::{Layout, Tensor, memory_error};
use tokio::sync::oneshot;

use crate::client::Client;
use crate::decode::{ModelType, Size};
use crate::message::Picture;

/// D-FINE's second input, by which it scales its boxes.
const SIZES: &str = "orig_target_sizes";

struct Sink {
    client: Arc<Client>,
    /// Present until the request is answered.
    outputs: Mutex<Option<oneshot::Sender<Result<Vec<Tensor>>>>>,
    control: Mutex<Option<Weak<dyn Control>>>,
}

/// Dropping it cancels the request.
struct InFlight(Arc<Sink>);

/// Gives all of the model's outputs, in its order.
pub async fn run(
    models: &Models,
    client: &Arc<Client>,
    name: &str,
    fingerprint: u64,
    Picture { model_type, layout, size: Size { height, width }, data }: Picture,
) -> Result<Vec<Tensor>> {
    let (sender, outputs) = oneshot::channel();
    let (client, rights) = (client.clone(), client.rights());
    let sink = Arc::new(Sink { client, outputs: Mutex::new(Some(sender)), control: None.into() });
    let pixels = sink.client.account.allocate(data.len())?;
    pixels.write(0, &data).map_err(memory_error)?;
    let submit = |found: Found<'_>, done: &mut Completions| {
        let signature = found.signature();
        let mut builder = RequestBuilder::derived(signature);
        let Some(port) = signature.inputs.iter().find(|port| port.name != SIZES) else {
            fail!(InvalidRequest, "model {name:?} takes no picture");
        };
        builder.input(&port.name, layout, Data::Shared(pixels)).map_err(|cause| {
            error!(
                InvalidRequest,
                "{}; check `width`, `height`, `input_tensor` and `input_dtype` in Frigate's `model`",
                cause.message()
            )
        })?;
        if model_type == ModelType::Dfine {
            let sizes = [height, width].map(|length| (length as i64).to_le_bytes());
            let layout = Layout::new(DType::Int64, &[1, 2]);
            builder.input(SIZES, layout, Data::Inline(sizes.as_flattened()))?;
        }
        let credentials = &sink.client.credentials;
        let ticket = Ticket { uid: credentials.uid, pid: credentials.pid, ..Ticket::default() };
        let urgency = rights.urgency(0, Instant::now(), 0);
        found.submit(builder.finish(&sink, ticket, urgency, 0, None)?, done);
        Ok(())
    };
    Completions::scope(|done| models.with(name, fingerprint, &rights, |it| submit(it, done)))?;
    let _in_flight = InFlight(sink);
    outputs.await.expect("the sink holds the sender until it has answered")
}

impl ResponseSink for Sink {
    fn admit(&self, ticket: Ticket) -> Result<()> {
        self.client.account.admit(ticket.private_bytes)?;
        self.client.count(|totals| totals.in_flight += 1);
        Ok(())
    }

    fn account(&self) -> Arc<Account> {
        self.client.account.clone()
    }

    fn make_room(&self, _: Ticket, room: Room<'_>) -> Result<(Span, Home)> {
        Ok((self.client.account.allocate(room.size)?, Home::Given))
    }

    fn set_control(&self, _: Ticket, control: Weak<dyn Control>, _: &mut Completions) {
        *self.control.lock() = Some(control);
    }

    fn answer(
        &self,
        ticket: Ticket,
        outcome: Result<Answer<'_>>,
        receipt: &Receipt,
        _: &mut Completions,
    ) {
        self.client.account.release(ticket.private_bytes);
        self.client.count(|totals| {
            totals.in_flight -= 1;
            totals.tally.add(receipt);
        });
        let outputs = outcome.map(|mut answer| answer.take_tensors().collect());
        if let Some(sender) = self.outputs.lock().take() {
            let _ = sender.send(outputs);
        }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let Sink { client, outputs, control } = &*self.0;
        if outputs.lock().is_none() {
            return;
        }
        let control = control.lock().as_ref().and_then(Weak::upgrade);
        Completions::scope(|done| {
            let reason = error!(Cancelled, "the detector has left");
            control.into_iter().for_each(|control| control.cancel(&reason, done));
            client.traffic.devices.cancel(client.id, RequestKey::new(&*self.0, None), done);
        });
    }
}
