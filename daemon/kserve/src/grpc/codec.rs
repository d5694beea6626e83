//! Fits our methods to tonic. It sees only bytes, so its code is not repeated for each message.

use bytes::{Buf, Bytes};
use prost::Message;
use tonic::Status;
use tonic::codec::{DecodeBuf, Decoder, EncodeBuf, Encoder};

use crate::fault::{Result, invalid};

pub struct Codec;

pub struct Outgoing(Box<dyn FnOnce(&mut EncodeBuf<'_>) + Send>);

pub fn decode<T: Message + Default>(bytes: Bytes) -> Result<T> {
    T::decode(bytes).map_err(|cause| invalid!("{cause}"))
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
