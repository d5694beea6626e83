//! An ONNX model, field by field in its protobuf encoding. So its weights are never read, and fields
//! of any release of ONNX pass through.

use std::iter;

use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

// Field numbers in onnx.proto.
pub const MODEL_IR_VERSION: u32 = 1;
pub const MODEL_GRAPH: u32 = 7;
pub const MODEL_OPSET: u32 = 8;
pub const OPSET_VERSION: u32 = 2;
pub const GRAPH_NODE: u32 = 1;
pub const GRAPH_INITIALIZER: u32 = 5;
pub const GRAPH_INPUT: u32 = 11;
pub const GRAPH_OUTPUT: u32 = 12;
pub const NODE_INPUT: u32 = 1;
pub const NODE_OUTPUT: u32 = 2;
pub const NODE_OP_TYPE: u32 = 4;
pub const NODE_ATTRIBUTE: u32 = 5;
pub const ATTRIBUTE_TENSOR: u32 = 5;
pub const ATTRIBUTE_GRAPH: u32 = 6;
pub const TENSOR_DIMS: u32 = 1;
pub const TENSOR_DATA_TYPE: u32 = 2;
pub const TENSOR_NAME: u32 = 8;
pub const TENSOR_EXTERNAL_DATA: u32 = 13;
pub const VALUE_NAME: u32 = 1;
pub const VALUE_TYPE: u32 = 2;
pub const TYPE_TENSOR: u32 = 1;
pub const TYPE_ELEMENT: u32 = 1;
pub const TYPE_SHAPE: u32 = 2;
pub const SHAPE_DIM: u32 = 1;
pub const DIM_VALUE: u32 = 1;

pub struct Field<'a> {
    pub number: u32,
    pub wire_type: WireType,
    /// A varint's value, or else the length of `bytes`.
    pub value: u64,
    pub bytes: &'a [u8],
    /// With its key.
    pub encoded: &'a [u8],
}

/// Ends with `None` at a field that is damaged.
pub fn fields(mut rest: &[u8]) -> impl Iterator<Item = Option<Field<'_>>> {
    iter::from_fn(move || {
        let field = (!rest.is_empty()).then(|| first_field(rest))?;
        rest = field.as_ref().map_or(&[], |field| &rest[field.encoded.len()..]);
        Some(field)
    })
}

fn first_field(message: &[u8]) -> Option<Field<'_>> {
    let mut rest = message;
    let (number, wire_type) = decode_key(&mut rest).ok()?;
    let value = match wire_type {
        WireType::Varint | WireType::LengthDelimited => decode_varint(&mut rest).ok()?,
        WireType::ThirtyTwoBit => 4,
        WireType::SixtyFourBit => 8,
        WireType::StartGroup | WireType::EndGroup => return None,
    };
    let length = if wire_type == WireType::Varint { 0 } else { value.try_into().ok()? };
    let (bytes, rest) = rest.split_at_checked(length)?;
    Some(Field { number, wire_type, value, bytes, encoded: &message[..message.len() - rest.len()] })
}

fn find_all(message: &[u8], number: u32) -> impl Iterator<Item = &[u8]> {
    fields(message).flatten().filter(move |field| field.number == number).map(|field| field.bytes)
}

pub fn find(message: &[u8], number: u32) -> Option<&[u8]> {
    find_all(message, number).next()
}

/// The same message, with each field of that number changed.
pub fn rewrite(
    original: &[u8],
    number: u32,
    mut change: impl FnMut(&[u8]) -> Option<Vec<u8>>,
) -> Option<Vec<u8>> {
    fields(original).try_fold(Vec::new(), |mut changed, field| {
        match field? {
            field if field.number == number => {
                changed.extend(message(number, &change(field.bytes)?))
            }
            field => changed.extend(field.encoded),
        }
        Some(changed)
    })
}

pub fn message(field: u32, bytes: &[u8]) -> Vec<u8> {
    let mut encoded = Vec::new();
    encode_key(field, WireType::LengthDelimited, &mut encoded);
    encode_varint(bytes.len() as u64, &mut encoded);
    encoded.extend(bytes);
    encoded
}

pub fn number(field: u32, value: u64) -> Vec<u8> {
    let mut encoded = Vec::new();
    encode_key(field, WireType::Varint, &mut encoded);
    encode_varint(value, &mut encoded);
    encoded
}
