//! Replaces single nodes by others, in the main graph and in subgraphs at any depth.

use bytes::Bytes;
use pillion_protocol::{DType, Result};
use pillion_tensor::values;
use prost::Message;

use crate::compose;
pub use crate::compose::{int_attribute, ints_attribute, text_attribute};
use crate::facts::Facts;
use crate::proto::{self, Attribute, Node, Tensor, is_standard, tags::*};
use crate::wire::{self, Fields};

/// How the name of each value that is added starts.
const PREFIX: &str = "pillion_rewritten_";

/// The nodes that take one node's place.
#[derive(Default)]
pub struct Replacement {
    nodes: Vec<Node>,
    /// In the whole model.
    names: usize,
}

/// It adds nothing for a node that stays. For one with subgraphs, it ends with the same node, of
/// which only the inputs count.
pub type Rule<'a> = &'a dyn Fn(&Node, &mut Replacement);

impl Replacement {
    /// Gives the name of its result.
    pub fn add(&mut self, op: &str, inputs: &[&str], attributes: &[Attribute]) -> String {
        self.names += 1;
        let name = format!("{PREFIX}{}", self.names);
        self.push(Node { attributes: attributes.into(), ..Node::new(op, inputs, &name) });
        name
    }

    pub fn push(&mut self, node: Node) {
        self.nodes.push(node);
    }

    pub fn scalar(&mut self, dtype: DType, value: f64) -> String {
        let tensor = Tensor::new(dtype, Vec::new(), values::encode(dtype, value));
        self.add("Constant", &[], &[compose::value_attribute(tensor)])
    }

    pub fn integers(&mut self, values: &[i64]) -> String {
        self.add("Constant", &[], &[compose::value_attribute(compose::integer_list(values))])
    }
}

/// The result names no opset but the standard one.
pub fn apply(facts: &Facts, rule: Rule<'_>) -> Result<Bytes> {
    let mut replacement = Replacement::default();
    let edited = wire::edit(&facts.bytes, |tag, body| match (tag, body) {
        (MODEL_GRAPH, Some(graph)) => {
            Ok(Some(Fields::nested(tag, in_graph(&graph, rule, &mut replacement)?)))
        }
        (MODEL_OPSETS, Some(opset)) => {
            let opset: proto::Opset = wire::decode(opset)?;
            Ok((!is_standard(&opset.domain)).then(Fields::default))
        }
        _ => Ok(None),
    });
    edited?.join()
}

fn in_graph(graph: &Bytes, rule: Rule<'_>, new: &mut Replacement) -> Result<Fields> {
    wire::edit(graph, |tag, body| {
        let Some(bytes) = body.filter(|_| tag == GRAPH_NODES) else { return Ok(None) };
        let node: Node = wire::decode(bytes.clone())?;
        rule(&node, new);
        let (mut nodes, mut holder) = (std::mem::take(&mut new.nodes), None);
        if node.subgraphs().next().is_some() {
            let inputs = nodes.pop().map_or(node.inputs, |last| last.inputs);
            let (path, rest) =
                ([NODE_ATTRIBUTES, ATTRIBUTE_GRAPH], wire::without(&bytes, NODE_INPUTS)?.join()?);
            let rest = wire::edit_at(&rest, &path, &mut |graph| in_graph(graph, rule, new))?;
            holder = Some(rest.then(Node { inputs, ..Node::default() }.encode_to_vec().into()));
        }
        let all = nodes.iter().map(|node| node.encode_to_vec().into()).chain(holder);
        Ok(all.map(|node: Fields| Fields::nested(tag, node)).reduce(Fields::then))
    })
}
