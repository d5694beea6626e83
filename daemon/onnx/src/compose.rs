//! Writes new nodes, each as a field of a graph.

use pillion_protocol::DType;
use prost::Message;

use crate::proto::attribute::Kind;
use crate::proto::{Attribute, Node, Tensor, tags};
use crate::wire::Fields;

pub fn int_attribute(name: &str, value: i64) -> Attribute {
    Attribute { int: Some(value), ..attribute(name, Kind::Int) }
}

pub fn float_attribute(name: &str, float: f32) -> Attribute {
    Attribute { float, ..attribute(name, Kind::Float) }
}

pub fn ints_attribute(name: &str, values: &[i64]) -> Attribute {
    Attribute { ints: values.into(), ..attribute(name, Kind::Ints) }
}

pub fn text_attribute(name: &str, text: &'static str) -> Attribute {
    Attribute { text: text.into(), ..attribute(name, Kind::Text) }
}

/// That of a `Constant`.
pub fn value_attribute(tensor: Tensor) -> Attribute {
    Attribute { tensor: Some(tensor.into()), ..attribute("value", Kind::Tensor) }
}

pub fn node(op: &str, inputs: &[&str], output: &str, with: Option<Attribute>) -> Fields {
    let node = Node { attributes: Vec::from_iter(with), ..Node::new(op, inputs, output) };
    Fields::nested(tags::GRAPH_NODES, node.encode_to_vec())
}

pub fn integers(name: &str, values: &[i64]) -> Fields {
    constant(name, integer_list(values))
}

pub fn integer_list(values: &[i64]) -> Tensor {
    let raw = values.iter().flat_map(|value| value.to_le_bytes());
    Tensor::new(DType::Int64, vec![values.len() as i64], raw)
}

pub fn floats(name: &str, dims: Vec<i64>, values: &[f32]) -> Fields {
    constant(name, Tensor::new(DType::Float32, dims, values.iter().flat_map(|it| it.to_le_bytes())))
}

/// A node, since before IR version 4 an initializer must also be an input.
fn constant(name: &str, tensor: Tensor) -> Fields {
    node("Constant", &[], name, Some(value_attribute(tensor)))
}

fn attribute(name: &str, kind: Kind) -> Attribute {
    Attribute { name: name.into(), kind: kind.into(), ..Attribute::default() }
}
