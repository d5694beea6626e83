//! An `Infer` message as a request, and an answer as an `InferReply`.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Instant;

use pillion_access::Rights;
use pillion_protocol::{Body, Builder, Result, body, error, fail, limits, shape, wire};
use pillion_runtime::request::{
    Answer, Asked, Data, Home, Placed, RequestBuilder, Spare, StepTally, Ticket,
};
use pillion_scheduler::Urgency;
use pillion_tensor::signature::{Port, Signature};
use pillion_tensor::{Layout, about};
use smallvec::SmallVec;

use super::peer::Peer;
use super::regions::Regions;

/// What an `Infer` says of its turn.
#[derive(Clone, Copy)]
pub struct Terms {
    priority: i32,
    stream: Option<u64>,
}

impl Terms {
    pub fn of(infer: wire::Infer<'_>) -> Result<Self> {
        let (key, limit) = (infer.stream_key().unwrap_or_default(), limits::NAME_BYTES);
        if key.len() > limit {
            fail!(InvalidRequest, "a stream's key has at most {limit} bytes, got {}", key.len());
        }
        let hash = || BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
        Ok(Self { priority: infer.priority(), stream: infer.latest_only().then(hash) })
    }

    pub fn urgency(self, rights: &Rights, arrived: Instant, timeout_us: u64) -> Urgency {
        Urgency { stream: self.stream, ..rights.urgency(self.priority, arrived, timeout_us) }
    }
}

pub fn ticket(id: u64, infer: wire::Infer<'_>, peer: &Peer) -> Ticket {
    let (is_pinned, is_kept) = (infer.fingerprint() != 0, infer.keep_as() != 0);
    let (uid, pid, window) = (peer.uid, peer.pid, limits::WINDOW.min(infer.window() as usize));
    let may_move = infer.may_move();
    Ticket { id, uid, pid, is_pinned, is_kept, may_move, window, ..Ticket::default() }
}

pub fn builder<'a>(
    infer: wire::Infer<'_>,
    signature: &'a Arc<Signature>,
    spare: Option<Spare>,
    regions: &Regions,
    peer: &Peer,
) -> Result<RequestBuilder<'a>> {
    let mut builder = RequestBuilder::new(signature, peer.room_for_copies(), spare);
    for input in infer.inputs().iter().flatten() {
        let name = input.name();
        let (layout, data) = decode_input(input, regions, peer)
            .map_err(|error| about(format_args!("input {name:?}"), error))?;
        builder.input(name, layout, data)?;
    }
    for output in infer.outputs().iter().flatten() {
        let name = output.name();
        let context = |error| about(format_args!("output {name:?}"), error);
        let place = output
            .extent()
            .map(|extent| regions.resolve(extent, peer))
            .transpose()
            .map_err(context)?;
        let expected =
            (output.dtype() != wire::DType::Any).then(|| layout(output.dtype(), output.shape()));
        builder.output(name, place, expected.transpose().map_err(context)?)?;
    }
    Ok(builder)
}

fn decode_input<'a>(
    input: wire::Tensor<'a>,
    regions: &Regions,
    peer: &Peer,
) -> Result<(Layout, Data<'a>)> {
    let data = match (input.extent(), input.data()) {
        (Some(_), Some(_)) => fail!(InvalidRequest, "expected an extent or inline data, got both"),
        (Some(extent), None) => Data::Shared(regions.resolve(extent, peer)?),
        (None, inline) => Data::Inline(inline.map_or(&[], |inline| inline.bytes())),
    };
    Ok((layout(input.dtype(), input.shape())?, data))
}

fn layout(dtype: wire::DType, axes: Option<flatbuffers::Vector<'_, u64>>) -> Result<Layout> {
    let dtype = dtype
        .decode()
        .ok_or_else(|| error!(InvalidRequest, "expected a known type, got type {}", dtype.0))?;
    Ok(Layout { dtype, shape: shape::decode(axes) })
}

pub fn lists_outputs(ticket: Ticket, answer: &Answer<'_>) -> bool {
    let is_known = |asked: &Asked| asked.place.is_some() && asked.expected.is_some();
    !(ticket.is_kept && answer.steps.is_empty() && answer.asked.iter().all(is_known))
}

pub fn encode_reply(builder: &mut Builder, answer: &Answer<'_>) -> Body {
    if answer.is_end {
        return body!(builder, Done, DoneArgs {});
    }
    let encode = |(port, Placed { tensor, home }): (&Port, &Placed)| {
        let extent = match home {
            Home::Lent(block) => Some(wire::Extent::new(
                block.region(),
                block.offset() as u64,
                tensor.data.len() as u64,
            )),
            Home::Given | Home::Inline => None,
        };
        let args = wire::TensorArgs {
            name: Some(builder.create_string(&port.name)),
            dtype: wire::DType::encode(tensor.layout.dtype),
            shape: Some(shape::encode(builder, &tensor.layout.shape)),
            extent: extent.as_ref(),
            data: matches!(home, Home::Inline)
                .then(|| builder.create_vector(&tensor.data.to_vec())),
        };
        wire::Tensor::create(builder, &args)
    };
    let outputs: SmallVec<[_; 8]> = answer.outputs().map(encode).collect();
    let encode = |step: &StepTally| wire::Step::encode(builder, &step.name, step.runs, &step.stats);
    let steps: SmallVec<[_; 8]> = answer.steps.iter().map(encode).collect();
    body!(
        builder,
        InferReply,
        InferReplyArgs {
            outputs: Some(builder.create_vector(&outputs)),
            stats: Some(wire::Stats::encode(builder, &answer.stats)),
            steps: (!steps.is_empty()).then(|| builder.create_vector(&steps)),
        }
    )
}
