//! Fits our methods to tonic. It sees only bytes, so its code is not repeated for each message.

use std::future::{Ready, ready};
use std::pin::Pin;

use bytes::{Buf, Bytes};
use prost::Message;
use tonic::codec::{DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::server::{StreamingService, UnaryService};
use tonic::{Request, Response, Status};

use crate::fault::{Result, fault};

pub struct Codec;

pub struct Outgoing(Box<dyn FnOnce(&mut EncodeBuf<'_>) + Send>);

/// Each is called once.
pub struct Unary<F>(pub Option<F>);
pub struct Streaming<F>(pub Option<F>);

pub fn decode<T: Message + Default>(bytes: Bytes) -> Result<T> {
    T::decode(bytes).map_err(|cause| fault!(InvalidArgument, "{cause}"))
}

impl Outgoing {
    pub fn of(message: impl Message + 'static) -> Self {
        Self(Box::new(move |buffer| {
            buffer.reserve(message.encoded_len());
            // The buffer grows, so this cannot fail.
            let _ = message.encode(buffer);
        }))
    }
}

impl tonic::codec::Codec for Codec {
    type Encode = Outgoing;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Codec {
    type Item = Outgoing;
    type Error = Status;

    fn encode(&mut self, Outgoing(write): Outgoing, to: &mut EncodeBuf<'_>) -> tonic::Result<()> {
        write(to);
        Ok(())
    }
}

impl Decoder for Codec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, from: &mut DecodeBuf<'_>) -> tonic::Result<Option<Bytes>> {
        Ok(Some(from.copy_to_bytes(from.remaining())))
    }
}

impl<F: FnOnce(Bytes) -> R, R: Future<Output = Result<Outgoing>> + Send + 'static>
    UnaryService<Bytes> for Unary<F>
{
    type Response = Outgoing;
    type Future = Pin<Box<dyn Future<Output = tonic::Result<Response<Outgoing>>> + Send>>;

    fn call(&mut self, request: Request<Bytes>) -> Self::Future {
        let answer = self.0.take().expect("it is called once")(request.into_inner());
        Box::pin(async move { Ok(Response::new(answer.await?)) })
    }
}

impl<F, S> StreamingService<Bytes> for Streaming<F>
where
    F: FnOnce(tonic::Streaming<Bytes>) -> S,
    S: tokio_stream::Stream<Item = tonic::Result<Outgoing>>,
{
    type Response = Outgoing;
    type ResponseStream = S;
    type Future = Ready<tonic::Result<Response<S>>>;

    fn call(&mut self, request: Request<tonic::Streaming<Bytes>>) -> Self::Future {
        ready(Ok(Response::new(self.0.take().expect("it is called once")(request.into_inner()))))
    }
}
