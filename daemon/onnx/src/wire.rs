//! Edits protobuf messages as bytes, so that fields which our schema lacks stay as they are.

use bytes::Bytes;
use pillion_protocol::{Error, Result, error};
use prost::encoding::{self, DecodeContext, WireType};
use prost::{DecodeError, Message};

/// Encoded fields. They refer to the old message, so its weights are copied only once.
#[derive(Default)]
pub struct Fields(Vec<Bytes>);

impl Fields {
    /// One field that holds a message or a string.
    pub fn nested(tag: u32, body: impl Into<Self>) -> Self {
        let (body, mut head) = (body.into(), Vec::new());
        encoding::encode_key(tag, WireType::LengthDelimited, &mut head);
        encoding::encode_varint(body.size() as u64, &mut head);
        Self::from(head).then(body)
    }

    pub fn then(mut self, later: Self) -> Self {
        self.0.extend(later.0);
        self
    }

    pub fn join(self) -> Result<Bytes> {
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(self.size())
            .map_err(|_| error!(Overloaded, "no memory for a copy of the model"))?;
        self.0.iter().for_each(|piece| bytes.extend_from_slice(piece));
        Ok(bytes.into())
    }

    fn size(&self) -> usize {
        self.0.iter().map(Bytes::len).sum()
    }
}

impl<T: Into<Bytes>> From<T> for Fields {
    fn from(bytes: T) -> Self {
        Self(vec![bytes.into()])
    }
}

/// `replace` gets each field's tag, and its body if it is a nested one. `None` keeps the field.
pub fn edit(
    message: &Bytes,
    mut replace: impl FnMut(u32, Option<Bytes>) -> Result<Option<Fields>>,
) -> Result<Fields> {
    let (mut edited, mut rest, mut kept_from) = (Fields::default(), message.clone(), 0);
    while !rest.is_empty() {
        let start = message.len() - rest.len();
        let (tag, body) = take_field(&mut rest).map_err(damaged)?;
        if let Some(replacement) = replace(tag, body)? {
            edited = edited.then(message.slice(kept_from..start).into()).then(replacement);
            kept_from = message.len() - rest.len();
        }
    }
    Ok(edited.then(message.slice(kept_from..).into()))
}

/// Gives a new body to each message that the tags of `path` lead to.
pub fn edit_at(
    message: &Bytes,
    path: &[u32],
    rewrite: &mut dyn FnMut(&Bytes) -> Result<Fields>,
) -> Result<Fields> {
    let Some((&next, further)) = path.split_first() else { return rewrite(message) };
    edit(message, |tag, body| match body {
        Some(body) if tag == next => {
            Ok(Some(Fields::nested(tag, edit_at(&body, further, rewrite)?)))
        }
        _ => Ok(None),
    })
}

pub fn without(message: &Bytes, unwanted: u32) -> Result<Fields> {
    edit(message, |tag, _| Ok((tag == unwanted).then(Fields::default)))
}

pub fn decode<T: Message + Default>(message: Bytes) -> Result<T> {
    T::decode(message).map_err(damaged)
}

fn damaged(cause: DecodeError) -> Error {
    error!(ModelError, "not an ONNX file, or a damaged one: {cause}")
}

fn take_field(rest: &mut Bytes) -> Result<(u32, Option<Bytes>), DecodeError> {
    let ((tag, kind), context) = (encoding::decode_key(rest)?, DecodeContext::default());
    if kind != WireType::LengthDelimited {
        return encoding::skip_field(kind, tag, rest, context).map(|()| (tag, None));
    }
    let mut body = Bytes::new();
    encoding::bytes::merge(kind, &mut body, rest, context).map(|()| (tag, Some(body)))
}
