use std::borrow::Cow;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use pillion_protocol::{DType, Result, error, fail, limits, shape, wire};

use crate::call::Call;
use crate::errors::about;
use crate::gpu::OutputSlot;
use crate::input::{Held, Place, Source};
use crate::link::{Link, Outgoing, Timing};
use crate::loan::Loan;
use crate::message::{Message, Placed};
use crate::pending::{GpuStream, deadline};
use crate::{Destination, Device, Input, Model, Pending, Prepared, Response, Sequence, Stream};

/// Ordinary memory up to this size rides inside the message.
const INLINE_BYTES: usize = 1024;

/// One call to a model, while it is being put together.
#[must_use = "nothing is sent until `infer` or `submit`"]
pub struct Request<'a> {
    model: &'a Model,
    inputs: Vec<(&'a str, Input<'a>)>,
    outputs: Vec<(&'a str, Option<Destination>)>,
    timeout: Option<Duration>,
    priority: i32,
    latest_of: Option<&'a str>,
    after: Option<GpuStream>,
    pub(crate) triton_parameters: Option<&'a str>,
}

impl<'a> Request<'a> {
    pub(crate) fn new(model: &'a Model) -> Self {
        Self {
            model,
            inputs: Vec::new(),
            outputs: Vec::new(),
            timeout: None,
            priority: 0,
            latest_of: None,
            after: None,
            triton_parameters: None,
        }
    }

    /// Adds an input. A [`crate::TensorMut`] is given away; lend a [`crate::Tensor`] to keep it.
    pub fn input(mut self, name: &'a str, input: impl Into<Input<'a>>) -> Self {
        self.inputs.push((name, input.into()));
        self
    }

    /// Asks for this output. Once any is named, only those named come back.
    pub fn output(mut self, name: &'a str) -> Self {
        self.outputs.push((name, None));
        self
    }

    /// Asks for this output in the given memory, which must have its exact type and shape.
    ///
    /// With a [`Device`] it stays on that GPU, for [`Response::get_on_device`]. The request then
    /// follows the default stream, unless it names another, and sending it blocks whenever the
    /// client must first get more memory there.
    pub fn output_into(mut self, name: &'a str, destination: impl Into<Destination>) -> Self {
        self.outputs.push((name, Some(destination.into())));
        self
    }

    /// Fails the request with `DeadlineExceeded` if it has no answer this long after it is
    /// submitted.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Among the requests that wait for a device, whatever their model, higher goes first. The
    /// default is 0, and the daemon's configuration may cap it.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Takes the place of this client's `latest_only` request to the same model with the same
    /// `stream_key`, if that is still queued; it then fails with `Cancelled`. The key may be empty,
    /// and has at most 1,024 bytes.
    pub fn latest_only(self, stream_key: &'a str) -> Self {
        Self { latest_of: Some(stream_key), ..self }
    }

    /// Holds the request back until the work that is in `stream` when it is submitted is done, so
    /// that work may still be writing its inputs or reading its outputs. No thread blocks for this.
    ///
    /// # Safety
    /// Until the request is submitted, or at each run if it is prepared, `stream` must be a live
    /// `hipStream_t` or `CUstream` of `device`, or null for its default stream.
    pub unsafe fn after_stream(self, device: &Device, stream: *mut c_void) -> Self {
        Self { after: Some((device.clone(), stream.expose_provenance())), ..self }
    }

    /// Sends the request and waits for its answer. If a request that timed out may still write one
    /// of its views, it waits for that first.
    pub fn infer(self) -> Result<Response> {
        self.send(true, 0)?.wait()
    }

    /// [`Request::infer`] without blocking the thread.
    #[cfg(feature = "tokio")]
    pub async fn infer_async(self) -> Result<Response> {
        self.submit()?.await
    }

    /// Sends the request, and never blocks. It fails if another request may still write one of its
    /// views.
    pub fn submit(self) -> Result<Pending> {
        self.send(false, 0)
    }

    /// Sends a request that gives any number of answers, and never blocks. The model works ahead
    /// of the reader by at most `prefetch` of them, from 1 to 1,024. A model that does not stream
    /// gives one. The timeout is for the whole stream.
    pub fn stream(self, prefetch: usize) -> Result<Stream> {
        if !(1..=limits::WINDOW).contains(&prefetch) {
            fail!(InvalidRequest, "`prefetch` is from 1 to {}, got {prefetch}", limits::WINDOW);
        }
        self.send(false, prefetch as u32).map(Stream::new)
    }

    /// Binds the inputs and outputs once, for any number of runs. Ordinary memory is copied now.
    pub fn prepare(mut self) -> Result<Prepared> {
        let (link, timeout, mut after) = (self.model.link.clone(), self.timeout, self.after.take());
        link.check_open()?;
        if self.outputs.iter().any(|(_, place)| matches!(place, Some(Destination(Place::On(_))))) {
            fail!(InvalidRequest, "a prepared call needs a place for each output on a GPU");
        }
        let (message, loan, _) = self.place(None, &mut after)?;
        Ok(Prepared::new(link, message.into_owned(), loan, timeout, after))
    }

    /// Starts a [`Sequence`] on the model, and runs nothing. The inputs are first values of its
    /// state, in host memory; any state that is not given starts as zeros.
    pub fn start_sequence(self) -> Result<Sequence> {
        let (sequence, call) = self.send_start()?;
        call.wait().map(|_| sequence)
    }

    /// [`Request::start_sequence`] without blocking the thread.
    #[cfg(feature = "tokio")]
    pub async fn start_sequence_async(self) -> Result<Sequence> {
        let (sequence, call) = self.send_start()?;
        call.await.map(|_| sequence)
    }

    fn send_start(self) -> Result<(Sequence, Call)> {
        let (sequence, deadline) = (Sequence::new(self.model)?, deadline(self.timeout));
        let (mut message, loan, _) =
            Request { model: &sequence.0, ..self }.place(Some(INLINE_BYTES), &mut None)?;
        message.starts_sequence = true;
        let outgoing = Some(Outgoing::Infer(Cow::Borrowed(&message), deadline));
        let timing = Timing { deadline, may_block: false };
        let call = Call::open(&sequence.0.link, Arc::new(loan), timing, outgoing)?;
        drop(message);
        Ok((sequence, call))
    }

    fn send(mut self, may_block: bool, window: u32) -> Result<Pending> {
        let (link, timeout, mut after) = (&self.model.link, self.timeout, self.after.take());
        let (mut message, loan, slots) = self.place(Some(INLINE_BYTES), &mut after)?;
        message.window = window;
        let timing = Timing { deadline: deadline(timeout), may_block };
        Pending::start(link, &message, Arc::new(loan), timing, after.as_ref(), slots)
    }

    /// Ordinary memory of up to `inline_bytes` goes inside the message.
    fn place(
        self,
        inline_bytes: Option<usize>,
        after: &mut Option<GpuStream>,
    ) -> Result<(Message<'a>, Loan, Vec<OutputSlot>)> {
        let Self { model, inputs, outputs, priority, latest_of, triton_parameters, .. } = self;
        if inputs.len().max(outputs.len()) > limits::TENSORS {
            let limit = limits::TENSORS;
            fail!(InvalidRequest, "a request has at most {limit} inputs and as many outputs");
        }
        if let Some(len) = latest_of.map(str::len).filter(|&len| len > limits::NAME_BYTES) {
            let limit = limits::NAME_BYTES;
            fail!(InvalidRequest, "a stream key has at most {limit} bytes, got {len}");
        }
        let link = &model.link;
        let (_model, sequence) = (Some(model.claim.clone()), model.sequence.clone());
        let mut loan = Loan { _model, sequence, ..Loan::default() };
        let mut placed_inputs = Vec::new();
        for (name, Input(source)) in inputs {
            let placed = place_input(link, name, source, inline_bytes, &mut loan);
            placed_inputs
                .push(placed.map_err(|error| about(format_args!("input {name:?}"), &error))?);
        }
        let (mut placed_outputs, mut slots) = (Vec::new(), Vec::new());
        for (name, destination) in outputs {
            let about = |error| about(format_args!("output {name:?}"), &error);
            let (placed, held) = match destination {
                None => (Placed::anywhere(name), None),
                Some(Destination(Place::Held(held))) => {
                    (place_held(link, name, &held).map_err(about)?, Some(held))
                }
                Some(Destination(Place::On(device))) => {
                    let stream = follow(after, &device).map_err(about)?;
                    let at = placed_outputs.len();
                    let slot = OutputSlot::new(model, at, name, &placed_inputs, device, stream);
                    let slot = slot.map_err(about)?;
                    let held = slot.view().map(|view| Held::View(view.0));
                    let extent = held.as_ref().and_then(|held| held.extent(&link.returns));
                    slots.push(slot);
                    (Placed { extent, ..Placed::anywhere(name) }, held)
                }
            };
            placed_outputs.push(placed);
            loan.destinations.push(held);
        }
        let mut is_staged = false;
        for staging in loan.held().filter_map(Held::staging) {
            follow(after, &staging.device())?;
            is_staged = true;
        }
        (loan.is_staged, loan.may_move) = (is_staged, !slots.is_empty());

        // A caller with nothing in shared memory needs no mapping for a small answer either.
        let inline_limit = if loan.inputs.is_empty() { INLINE_BYTES as u32 } else { 0 };
        loan.extents
            .extend(placed_inputs.iter().chain(&placed_outputs).filter_map(|placed| placed.extent));
        let message = Message {
            model: model.claim.id,
            fingerprint: if model.is_pinned { model.info().fingerprint } else { 0 },
            inputs: placed_inputs,
            outputs: placed_outputs,
            keep_as: 0,
            priority,
            latest_of: latest_of.map(Cow::Borrowed),
            inline_limit,
            window: 0,
            may_move: loan.may_move,
            is_resent: model.is_resent,
            sequence: loan.sequence_id(),
            starts_sequence: false,
            triton_parameters: triton_parameters.map(Into::into),
        };
        Ok((message, loan, slots))
    }
}

/// The stream of `device` that the request follows, which is the default one unless it names one.
#[cold]
fn follow(after: &mut Option<GpuStream>, device: &Device) -> Result<usize> {
    match after.get_or_insert_with(|| (device.clone(), 0)) {
        (own, stream) if own == device => Ok(*stream),
        (other, _) => {
            fail!(InvalidRequest, "expected tensors on one GPU, got {} and {}", other.0, device.0)
        }
    }
}

fn place_input<'a>(
    link: &Link,
    name: &'a str,
    source: Source<'a>,
    inline_bytes: Option<usize>,
    loan: &mut Loan,
) -> Result<Placed<'a>> {
    let held = match source {
        Source::Refused(error) => return Err(error),
        Source::Held(Held::Tensor(tensor)) if tensor.buffer.extent(&link.returns).is_none() => {
            share(link, tensor.dtype, &tensor.shape, tensor.as_bytes(), loan)?
        }
        Source::Held(held) => held,
        Source::Plain { dtype, shape, bytes } => {
            shape::check_len(dtype, &shape, bytes.len())?;
            if let Cow::Owned(rearranged) = &bytes {
                loan.bytes_copied += rearranged.len() as u64;
            }
            if inline_bytes.is_some_and(|most| bytes.len() <= most) {
                let dtype = wire::DType::encode(dtype);
                return Ok(Placed {
                    name: name.into(),
                    dtype,
                    shape,
                    extent: None,
                    inline: Some(bytes),
                });
            }
            share(link, dtype, &shape, &bytes, loan)?
        }
    };
    let placed = place_held(link, name, &held)?;
    loan.inputs.push(held);
    Ok(placed)
}

/// Copies bytes that the daemon cannot see into the arena.
fn share(
    link: &Link,
    dtype: DType,
    shape: &[usize],
    bytes: &[u8],
    loan: &mut Loan,
) -> Result<Held> {
    loan.bytes_copied += bytes.len() as u64;
    link.share(dtype, shape, bytes).map(Held::Tensor)
}

fn place_held<'a>(link: &Link, name: &'a str, held: &Held) -> Result<Placed<'a>> {
    let extent = held.extent(&link.returns).ok_or_else(|| {
        error!(
            InvalidRequest,
            "this connection does not share that memory; get it from this client"
        )
    })?;
    let (dtype, shape) = held.layout();
    let dtype = wire::DType::encode(dtype);
    Ok(Placed { name: name.into(), dtype, shape: shape.into(), extent: Some(extent), inline: None })
}
