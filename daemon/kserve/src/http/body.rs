//! Bodies in both directions: their limits, and their compression.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::Read;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use flate2::Compression;
use flate2::read::{GzEncoder, MultiGzDecoder, ZlibDecoder, ZlibEncoder};
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use pillion_runtime::quota::{Claim, Resource};

use crate::arriving::Arriving;
use crate::client::Client;
use crate::fault::{Fault, Result, blocking, fault, invalid};

const FRAME_TIMEOUT: Duration = Duration::from_secs(60);
/// Of the length that a request announces, this much is taken on trust.
const RESERVED_BYTES: usize = 16 << 20;

/// A reply's body, which goes out with no further copy.
#[derive(Default)]
pub struct Chunks(pub VecDeque<Bytes>);

#[derive(Clone, Copy, strum::Display, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Coding {
    Gzip,
    Deflate,
}

/// Gives it decompressed, with its claims on the caller's quota.
pub async fn read(
    client: &Client,
    headers: &HeaderMap,
    body: &mut Incoming,
    limit: usize,
) -> Result<(Bytes, Vec<Claim>)> {
    let coding = match headers.get(CONTENT_ENCODING).map(|name| name.to_str().unwrap_or("?")) {
        None | Some("identity") => None,
        Some(name) => Some(name.trim().parse::<Coding>().map_err(|_| {
            fault!(Unimplemented, "expected the encoding gzip or deflate, got {name:?}")
        })?),
    };
    let announced = body.size_hint().lower() as usize;
    if announced > limit {
        return Err(too_large(limit));
    }
    let (mut first, mut joined, arriving) =
        (Bytes::new(), Vec::new(), Arriving::new(&client.account));
    while !body.is_end_stream() {
        let frame = tokio::time::timeout(FRAME_TIMEOUT, body.frame()).await;
        let Some(frame) = frame.map_err(|_| invalid!("the body stopped coming"))? else { break };
        let frame = frame.map_err(|cause| invalid!("the body: {cause}"))?;
        let chunk = frame.into_data().unwrap_or_default();
        if first.len() + joined.len() + chunk.len() > limit {
            return Err(too_large(limit));
        } else if first.is_empty() && joined.is_empty() {
            first = chunk;
            continue;
        }
        arriving.add(first.len() + chunk.len())?;
        joined.reserve(announced.min(RESERVED_BYTES).saturating_sub(joined.len()));
        joined.extend_from_slice(&std::mem::take(&mut first));
        joined.extend_from_slice(&chunk);
    }
    let bytes = if joined.is_empty() { first } else { joined.into() };
    let mut claims = arriving.take_claims();
    let Some(coding) = coding else { return Ok((bytes, claims)) };
    let bytes = blocking(move || coding.decompress(&bytes, limit)).await??;
    claims.push(client.account.claim(Resource::HeldBytes, bytes.len())?);
    Ok((bytes, claims))
}

fn too_large(limit: usize) -> Fault {
    fault!(
        ResourceExhausted,
        "a body has at most {limit} bytes, also once it is decompressed; see `body_size` under [gateway]"
    )
}

impl Coding {
    /// The one that the caller likes best, unless that is none at all.
    pub fn accepted(headers: &HeaderMap) -> Option<Self> {
        let choice = |choice: &str| {
            let (name, weight) = choice.split_once(';').unwrap_or((choice, "q=1"));
            let weight: f32 = weight.trim().strip_prefix("q=")?.parse().ok()?;
            let coding = name.trim().parse().ok();
            (weight > 0.0 && (coding.is_some() || name.trim() == "identity"))
                .then_some((weight, coding))
        };
        let choices = headers.get(ACCEPT_ENCODING)?.to_str().ok()?.rsplit(',').filter_map(choice);
        choices.max_by(|one, other| one.0.total_cmp(&other.0))?.1
    }

    fn decompress(self, bytes: &[u8], limit: usize) -> Result<Bytes> {
        let (most, mut plain) = (limit as u64 + 1, Vec::new());
        let outcome = match self {
            Self::Gzip => MultiGzDecoder::new(bytes).take(most).read_to_end(&mut plain),
            Self::Deflate => ZlibDecoder::new(bytes).take(most).read_to_end(&mut plain),
        };
        match outcome {
            Ok(len) if len > limit => Err(too_large(limit)),
            Ok(_) => Ok(plain.into()),
            Err(cause) => Err(invalid!("the body is not {self}: {cause}")),
        }
    }

    pub fn compress(self, Chunks(mut chunks): Chunks) -> Result<Chunks> {
        let (plain, mut packed) = (&chunks.make_contiguous().concat()[..], Vec::new());
        let outcome = match self {
            Self::Gzip => GzEncoder::new(plain, Compression::fast()).read_to_end(&mut packed),
            Self::Deflate => ZlibEncoder::new(plain, Compression::fast()).read_to_end(&mut packed),
        };
        outcome.map_err(|cause| fault!(Internal, "cannot compress the reply: {cause}"))?;
        Ok(Chunks::of(packed))
    }
}

impl Chunks {
    pub fn of(bytes: impl Into<Bytes>) -> Self {
        Self([bytes.into()].into())
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(Bytes::len).sum()
    }
}

impl Body for Chunks {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.pop_front().map(|chunk| Ok(Frame::data(chunk))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.len() as u64)
    }
}
