//! An `Infer` message, ready to be written.

use std::borrow::Cow;
use std::time::Instant;

use flatbuffers::WIPOffset;
use pillion_protocol::shape::{self, Shape};
use pillion_protocol::wire::Extent;
use pillion_protocol::{Body, Builder, body, wire};
use smallvec::SmallVec;

#[derive(Clone)]
pub(crate) struct Message<'a> {
    /// Its id in the inventory, which has its name.
    pub model: u64,
    pub fingerprint: u64,
    pub inputs: Vec<Placed<'a>>,
    pub outputs: Vec<Placed<'a>>,
    /// Unless 0, the id of the prepared call that it is.
    pub keep_as: u64,
    pub priority: i32,
    /// The stream key of a `latest_only` request.
    pub latest_of: Option<Cow<'a, str>>,
    pub inline_limit: u32,
    /// 0 unless the caller takes a stream.
    pub window: u32,
    pub may_move: bool,
    pub is_resent: bool,
    /// 0 outside any sequence.
    pub sequence: u64,
    pub starts_sequence: bool,
    /// Present in a call from a Triton `model.py`.
    pub triton_parameters: Option<Box<str>>,
}

/// What the inventory knows of a message's model when it is sent.
#[derive(Default)]
pub(crate) struct Address<'a> {
    pub name: &'a str,
    pub last_seen: &'a [u64],
}

/// An input or output as the message describes it.
#[derive(Clone)]
pub(crate) struct Placed<'a> {
    pub name: Cow<'a, str>,
    pub dtype: wire::DType,
    pub shape: Shape,
    pub extent: Option<Extent>,
    pub inline: Option<Cow<'a, [u8]>>,
}

impl Message<'_> {
    pub fn into_owned(self) -> Message<'static> {
        Message {
            model: self.model,
            inputs: self.inputs.into_iter().map(Placed::into_owned).collect(),
            outputs: self.outputs.into_iter().map(Placed::into_owned).collect(),
            fingerprint: self.fingerprint,
            keep_as: self.keep_as,
            priority: self.priority,
            latest_of: self.latest_of.map(|key| key.into_owned().into()),
            inline_limit: self.inline_limit,
            window: self.window,
            may_move: self.may_move,
            is_resent: self.is_resent,
            sequence: self.sequence,
            starts_sequence: self.starts_sequence,
            triton_parameters: self.triton_parameters,
        }
    }

    pub fn regions(&self) -> impl Iterator<Item = u64> {
        self.inputs.iter().chain(&self.outputs).filter_map(|placed| Some(placed.extent?.region()))
    }

    /// `translate` gives an extent as the daemon knows it.
    pub fn encode(
        &self,
        builder: &mut Builder,
        model: Address<'_>,
        deadline: Option<Instant>,
        translate: impl Fn(Extent) -> Extent,
    ) -> Body {
        let inputs: SmallVec<[_; 4]> = self
            .inputs
            .iter()
            .map(|input| input.encode_input(builder, input.extent.map(&translate)))
            .collect();
        let outputs: SmallVec<[_; 4]> = self
            .outputs
            .iter()
            .map(|output| output.encode_output(builder, output.extent.map(&translate)))
            .collect();
        let follows_swaps = self.fingerprint == 0;
        body!(
            builder,
            Infer,
            InferArgs {
                model: Some(builder.create_string(model.name)),
                inputs: Some(builder.create_vector(&inputs)),
                outputs: (!outputs.is_empty()).then(|| builder.create_vector(&outputs)),
                timeout_us: timeout_us(deadline),
                keep_as: self.keep_as,
                priority: self.priority,
                inline_limit: self.inline_limit,
                fingerprint: self.fingerprint,
                last_seen: follows_swaps.then(|| builder.create_vector(model.last_seen)),
                handle: if follows_swaps { self.model } else { 0 },
                window: self.window,
                may_move: self.may_move,
                resent: self.is_resent,
                sequence: self.sequence,
                starts_sequence: self.starts_sequence,
                triton_parameters: self
                    .triton_parameters
                    .as_ref()
                    .map(|it| builder.create_string(it)),
                latest_only: self.latest_of.is_some(),
                stream_key: self.latest_of.as_ref().map(|key| builder.create_string(key)),
            }
        )
    }
}

pub(crate) fn timeout_us(deadline: Option<Instant>) -> u64 {
    // Rounded up, so that the daemon's deadline is never the earlier one.
    let left = deadline.map(|deadline| deadline.duration_since(Instant::now()).as_micros() + 1);
    left.and_then(|left| left.try_into().ok()).unwrap_or(0)
}

impl<'a> Placed<'a> {
    pub fn anywhere(name: &'a str) -> Self {
        Self {
            name: name.into(),
            dtype: wire::DType::Any,
            shape: Shape::new(),
            extent: None,
            inline: None,
        }
    }

    fn into_owned(self) -> Placed<'static> {
        let Self { name, dtype, shape, extent, inline } = self;
        let inline = inline.map(|bytes| bytes.into_owned().into());
        Placed { name: name.into_owned().into(), dtype, shape, extent, inline }
    }

    fn encode_input(
        &self,
        builder: &mut Builder,
        extent: Option<Extent>,
    ) -> WIPOffset<wire::Tensor<'static>> {
        let args = wire::TensorArgs {
            name: Some(builder.create_string(&self.name)),
            dtype: self.dtype,
            shape: Some(shape::encode(builder, &self.shape)),
            extent: extent.as_ref(),
            data: self.inline.as_ref().map(|bytes| builder.create_vector(bytes)),
        };
        wire::Tensor::create(builder, &args)
    }

    fn encode_output(
        &self,
        builder: &mut Builder,
        extent: Option<Extent>,
    ) -> WIPOffset<wire::Output<'static>> {
        let args = wire::OutputArgs {
            name: Some(builder.create_string(&self.name)),
            extent: extent.as_ref(),
            dtype: self.dtype,
            shape: Some(shape::encode(builder, &self.shape)),
        };
        wire::Output::create(builder, &args)
    }
}
