//! Replaces single nodes by others, in the main graph and in subgraphs at any depth.

use bytes::Bytes;
use pillion_protocol::{DType, Result};
use pillion_tensor::values;
use prost::Message;

use crate::compose;
pub use crate::compose::{int_attribute, ints_attribute, text_attribute};
use crate::facts::Facts;
use crate::operators::is_random;
use crate::proto::{self, Attribute, Node, Tensor, tags::*};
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

    pub fn floats(&mut self, values: &[f32]) -> String {
        let raw = values.iter().flat_map(|value| value.to_le_bytes());
        let tensor = Tensor::new(DType::Float32, vec![values.len() as i64], raw);
        self.add("Constant", &[], &[compose::value_attribute(tensor)])
    }

    pub fn integers(&mut self, values: &[i64]) -> String {
        self.add("Constant", &[], &[compose::value_attribute(compose::integer_list(values))])
    }
}

pub fn apply(facts: &Facts, rule: Rule<'_>) -> Result<Bytes> {
    let mut new = Replacement::default();
    wire::edit_at(&facts.bytes, &[MODEL_GRAPH], &mut |it| in_graph(it, rule, &mut new))?.join()
}

/// The model without the opsets of other domains that are above `standard`.
pub fn without_higher_opsets(model: Bytes, standard: i64) -> Result<Bytes> {
    let edited = wire::edit(&model, |tag, body| {
        let opset = body.filter(|_| tag == MODEL_OPSETS).map(wire::decode::<proto::Opset>);
        Ok(opset.transpose()?.filter(|it| it.version > standard).map(|_| Fields::default()))
    });
    edited?.join()
}

/// Whether [`seed`] reaches all of its random nodes, of which none has a seed yet.
pub fn can_be_seeded(facts: &Facts) -> bool {
    let has_others = !facts.model.functions.is_empty() || facts.operators.contains("Dropout");
    facts.draws == Some("unseeded") && !has_others && !facts.external.has_nested_tensors
}

/// Gives each random node the next of `seeds`.
pub fn seed(facts: &Facts, seeds: impl Fn() -> f32) -> Result<Bytes> {
    apply(facts, &|node, new| {
        if is_random(&node.op) {
            let mut node = node.clone();
            node.attributes.push(compose::float_attribute("seed", seeds()));
            new.push(node);
        }
    })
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
