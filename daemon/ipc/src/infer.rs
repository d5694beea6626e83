//! An `Infer` message as a request.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Instant;

use pillion_access::Rights;
use pillion_models::Found;
use pillion_protocol::{Result, error, fail, limits, shape, wire};
use pillion_runtime::completions::Completions;
use pillion_runtime::endpoint::Endpoint;
use pillion_runtime::execute::PollGroup;
use pillion_runtime::request::{Data, RequestBuilder, RequestPool, Shared, Ticket};
use pillion_runtime::sequence::Sequence;
use pillion_scheduler::Urgency;
use pillion_tensor::signature::Signature;
use pillion_tensor::{Layout, about};

use super::peer::Peer;
use super::regions::Regions;

/// As the gateway takes.
const PARAMETER_BYTES: usize = 64 << 10;

/// What an `Infer` says of its turn.
#[derive(Clone, Copy)]
pub struct Terms {
    priority: i32,
    stream: Option<u64>,
    is_resent: bool,
}

/// What a request goes to.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub model: &'a Found<'a>,
    pub sequence: Option<&'a Arc<Sequence>>,
}

impl<'a> Target<'a> {
    pub fn signature(self) -> &'a Arc<Signature> {
        self.sequence.map_or(self.model.signature(), |sequence| &sequence.map().signature)
    }

    /// As [`Endpoint::submit`].
    pub fn submit(self, request: Shared, done: &mut Completions) -> Option<&'a Arc<PollGroup>> {
        match self.sequence {
            Some(sequence) => sequence.submit(request, Vec::new(), self.model, done),
            None => self.model.submit(request, done),
        }
    }
}

impl Terms {
    pub fn of(infer: wire::Infer<'_>) -> Result<Self> {
        let (key, limit) = (infer.stream_key().unwrap_or_default(), limits::NAME_BYTES);
        if key.len() > limit {
            fail!(InvalidRequest, "a stream's key has at most {limit} bytes, got {}", key.len());
        }
        let hash = || BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
        let stream = infer.latest_only().then(hash);
        Ok(Self { priority: infer.priority(), stream, is_resent: infer.resent() })
    }

    pub fn urgency(self, rights: &Rights, arrived: Instant, timeout_us: u64) -> Urgency {
        let mut urgency = rights.urgency(self.priority, arrived, timeout_us);
        urgency.owner.is_suspect |= self.is_resent;
        Urgency { stream: self.stream, ..urgency }
    }
}

/// After success, `peer` is owed an answer, and then the request goes to `pool`.
pub fn request(
    id: u64,
    infer: wire::Infer<'_>,
    urgency: Urgency,
    target: Target<'_>,
    pool: &Arc<RequestPool>,
    regions: &Regions,
    peer: &Arc<Peer>,
) -> Result<Shared> {
    let (is_pinned, is_kept) = (infer.fingerprint() != 0, infer.keep_as() != 0);
    // The spares of a kept call are whole requests, and not empty ones.
    let spare = (!is_kept).then(|| pool.take()).flatten();
    let mut builder = RequestBuilder::new(target.signature(), peer.room_for_copies(), spare);
    if let Some(json) = infer.triton_parameters() {
        builder.parameters = triton_parameters(json, infer, peer)?;
    }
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
    if let Some(sequence) = target.sequence
        && infer.outputs().is_none_or(|outputs| outputs.is_empty())
    {
        sequence.map().default_outputs().try_for_each(|name| builder.output(name, None, None))?;
    }
    let (uid, pid, window) = (peer.uid, peer.pid, limits::WINDOW.min(infer.window() as usize));
    let (may_move, is_resent) = (infer.may_move(), infer.resent());
    let ticket = Ticket {
        id,
        uid,
        pid,
        is_pinned,
        is_kept,
        may_move,
        is_resent,
        window,
        ..Ticket::default()
    };
    builder.finish(peer, ticket, urgency, infer.inline_limit() as usize, Some(pool))
}

/// Correlation ids belong to no client, so only the daemon's own `model.py` processes may name one.
#[cold]
fn triton_parameters(json: &str, infer: wire::Infer<'_>, peer: &Peer) -> Result<Option<Arc<str>>> {
    if !peer.credentials().is_operator() {
        fail!(PermissionDenied, "only the daemon's own user may send `triton_parameters`");
    } else if infer.keep_as() != 0 || infer.sequence() != 0 {
        fail!(InvalidRequest, "`triton_parameters` go with neither `keep_as` nor `sequence`");
    } else if json.len() > PARAMETER_BYTES {
        let len = json.len();
        fail!(
            InvalidRequest,
            "a request's parameters have at most {PARAMETER_BYTES} bytes, got {len}"
        );
    }
    let parameters = serde_json::from_str::<serde_json::Map<_, _>>(json)
        .map_err(|cause| error!(InvalidRequest, "expected parameters as a JSON object: {cause}"))?;
    Ok((!parameters.is_empty()).then(|| serde_json::Value::Object(parameters).to_string().into()))
}

pub fn decode_input<'a>(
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
