//! Bodies in both directions: their limits, and their compression.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use flate2::Compression;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use flate2::write::{GzEncoder, ZlibEncoder};
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use pillion_runtime::quota::{Claim, Resource};

use crate::control::aside;
use crate::fault::{Fault, Result, fault};
use crate::visitor::Visitor;

const TIME_FOR_EACH_PIECE: Duration = Duration::from_secs(60);
/// Of the length that a request announces, this much is taken on trust.
const RESERVED_BYTES: usize = 16 << 20;
/// A body counts against the quota in steps of this, and any less is free.
const CLAIM_STEP: usize = 1 << 20;

/// A reply's body, which goes out with no further copy.
#[derive(Default)]
pub struct Pieces(pub VecDeque<Bytes>);

#[derive(Clone, Copy)]
pub enum Coding {
    Gzip,
    Deflate,
}

/// Gives it decompressed, with its claims on the caller's quota.
pub async fn read(
    visitor: &Visitor,
    headers: &HeaderMap,
    mut body: Incoming,
    limit: usize,
) -> Result<(Bytes, Vec<Claim>)> {
    let coding = match headers.get(CONTENT_ENCODING).map(|name| name.to_str().unwrap_or("?")) {
        None | Some("identity") => None,
        Some(name) => Some(Coding::named(name).ok_or_else(|| {
            fault!(Unimplemented, "expected the encoding gzip or deflate, got {name:?}")
        })?),
    };
    let announced = body.size_hint().lower() as usize;
    if announced > limit {
        return Err(too_large(limit));
    }
    let (mut first, mut joined, mut claims) = (Bytes::new(), Vec::new(), Vec::new());
    while !body.is_end_stream() {
        let frame = tokio::time::timeout(TIME_FOR_EACH_PIECE, body.frame()).await;
        let Some(frame) = frame.map_err(|_| fault!(InvalidArgument, "the body stopped coming"))?
        else {
            break;
        };
        let piece = frame
            .map_err(|cause| fault!(InvalidArgument, "the body: {cause}"))?
            .into_data()
            .unwrap_or_default();
        if first.len() + joined.len() + piece.len() > limit {
            return Err(too_large(limit));
        } else if first.is_empty() && joined.is_empty() {
            first = piece;
            continue;
        }
        while claims.len() < (joined.len() + piece.len()) / CLAIM_STEP {
            claims.push(visitor.account.claim(Resource::HeldBytes, CLAIM_STEP)?);
        }
        joined.reserve(announced.min(RESERVED_BYTES).saturating_sub(joined.len()));
        joined.extend_from_slice(&std::mem::take(&mut first));
        joined.extend_from_slice(&piece);
    }
    let bytes = if joined.is_empty() { first } else { joined.into() };
    let Some(coding) = coding else { return Ok((bytes, claims)) };
    let bytes = aside(move || coding.decompress(&bytes, limit)).await??;
    claims.push(visitor.account.claim(Resource::HeldBytes, bytes.len())?);
    Ok((bytes, claims))
}

fn too_large(limit: usize) -> Fault {
    fault!(
        ResourceExhausted,
        "a body has at most {limit} bytes, also once it is decompressed; see `body_size` under [gateway]"
    )
}

impl Coding {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
        }
    }

    fn named(name: &str) -> Option<Self> {
        [Self::Gzip, Self::Deflate]
            .into_iter()
            .find(|it| name.trim().eq_ignore_ascii_case(it.name()))
    }

    /// The one that the caller likes best, unless that is none at all.
    pub fn accepted(headers: &HeaderMap) -> Option<Self> {
        let choice = |choice: &str| {
            let (name, weight) = choice.split_once(';').unwrap_or((choice, "q=1"));
            let weight: f32 = weight.trim().strip_prefix("q=")?.parse().ok()?;
            let coding = Self::named(name);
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
            Err(cause) => Err(fault!(InvalidArgument, "the body is not {}: {cause}", self.name())),
        }
    }

    pub fn compress(self, Pieces(pieces): Pieces) -> io::Result<Pieces> {
        let fill = |to: &mut dyn Write| pieces.iter().try_for_each(|piece| to.write_all(piece));
        let bytes = match self {
            Self::Gzip => {
                let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
                fill(&mut encoder).and_then(|()| encoder.finish())
            }
            Self::Deflate => {
                let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
                fill(&mut encoder).and_then(|()| encoder.finish())
            }
        };
        bytes.map(Pieces::of)
    }
}

impl Pieces {
    pub fn of(bytes: impl Into<Bytes>) -> Self {
        Self([bytes.into()].into())
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(Bytes::len).sum()
    }
}

impl Body for Pieces {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<std::result::Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.pop_front().map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.len() as u64)
    }
}
