//! Writes new nodes, for the rewrites of a graph.

use prost::Message;

use super::proto;
use super::tags::{GRAPH_NODE, NODE_ATTRIBUTE};
use super::wire::Fields;

// The kinds of attribute in onnx.proto.
const INT: i32 = 2;
const TENSOR: i32 = 4;
const INTS: i32 = 7;

// Its types of element.
pub const FLOAT32: i32 = 1;
pub const UINT8: i32 = 2;
const INT64: i32 = 7;

/// Unlike our reader's, it has the kind that engines ask for.
#[derive(Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int64, optional, tag = "3")]
    int: Option<i64>,
    #[prost(message, optional, tag = "5")]
    tensor: Option<proto::Tensor>,
    #[prost(int64, repeated, tag = "8")]
    ints: Vec<i64>,
    #[prost(int32, tag = "20")]
    kind: i32,
}

impl Attribute {
    pub fn integer(name: &str, value: i64) -> Self {
        Self { name: name.into(), int: Some(value), kind: INT, ..Self::default() }
    }

    pub fn integers(name: &str, values: &[i64]) -> Self {
        Self { name: name.into(), ints: values.into(), kind: INTS, ..Self::default() }
    }
}

/// As a field of a graph.
pub fn node(op: &str, inputs: Vec<String>, output: String, with: Option<Attribute>) -> Fields {
    let node = proto::Node { op: op.into(), inputs, outputs: vec![output], ..Default::default() };
    let attribute = with.map(|with| Fields::nested(NODE_ATTRIBUTE, with.encode_to_vec()));
    let node = Fields::from(node.encode_to_vec()).then(attribute.unwrap_or_default());
    Fields::nested(GRAPH_NODE, node)
}

pub fn integers(name: String, values: &[i64]) -> Fields {
    let raw = values.iter().flat_map(|value| value.to_le_bytes());
    constant(name, INT64, vec![values.len() as i64], raw)
}

pub fn floats(name: String, dims: Vec<i64>, values: &[f32]) -> Fields {
    constant(name, FLOAT32, dims, values.iter().flat_map(|value| value.to_le_bytes()))
}

/// A node, since before IR version 4 an initializer must also be an input.
fn constant(name: String, data_type: i32, dims: Vec<i64>, raw: impl Iterator<Item = u8>) -> Fields {
    let tensor =
        proto::Tensor { dims, data_type, raw_data: Some(raw.collect()), ..Default::default() };
    let value = Attribute {
        name: "value".into(),
        tensor: Some(tensor),
        kind: TENSOR,
        ..Attribute::default()
    };
    node("Constant", Vec::new(), name, Some(value))
}
