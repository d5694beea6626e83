//! Cuts a graph in two: a tail with certain nodes and all that follows them, and the body before it.
//!
//! Where it can, it cuts at values that still have their rows in front, so that the body is batched.
//! Constants and lengths never cross the cut: each half computes those that it needs.

use std::collections::{BTreeSet, HashMap, HashSet};

use bytes::Bytes;
use pillion_protocol::{DType, Result, limits};
use pillion_tensor::signature::{Axis, Port};
use pillion_tensor::values::is_float;
use prost::Message;

use crate::facts::Facts;
use crate::operators::{SHAPE_ONLY, is_among};
use crate::proto::{self, Node, tags::*};
use crate::values::Values;
use crate::wire::{self, Fields};
use crate::{first_axis, rows};

/// A body with none of these is not worth a GPU.
const HEAVY: &str = "Attention Conv ConvInteger ConvTranspose Einsum GRU Gemm LSTM MatMul \
    MatMulInteger MatMulNBits MultiHeadAttention QLinearConv QLinearMatMul RNN";

/// Two models. The tail's inputs are inputs of the whole, or outputs of the body.
pub struct Halves {
    pub body: Bytes,
    pub tail: Bytes,
}

/// The main graph's nodes, by their places.
struct Links<'a> {
    nodes: &'a [Node],
    /// With all that its subgraphs read.
    reads: Vec<Vec<&'a str>>,
    producers: HashMap<&'a str, usize>,
    readers: HashMap<&'a str, Vec<usize>>,
}

/// What it takes to compute some values.
#[derive(Default)]
struct Half<'a> {
    nodes: HashSet<usize>,
    /// All that it reads or gives.
    names: HashSet<&'a str>,
    /// Those that it takes from the body.
    taken: BTreeSet<&'a str>,
}

/// `None` if there would be no tail, or no body worth having.
pub fn cut(facts: &Facts, is_for_tail: impl Fn(&Node) -> bool) -> Result<Option<Halves>> {
    let (values, links) = (Values::new(facts), Links::new(&facts.main.nodes));
    let seeds = (0..links.nodes.len()).filter(|&at| within(&links.nodes[at]).any(&is_for_tail));
    let late = links.downstream(seeds.collect(), |_| true);
    if late.is_empty() {
        return Ok(None);
    }
    let inputs = facts.signature.inputs.iter().filter_map(|it| links.readers.get(&*it.name));
    let reads_values = |node: &Node| !is_among(&node.op, SHAPE_ONLY);
    let varying = links.downstream(inputs.flatten().copied().collect(), reads_values);
    let is_early = |at: &usize| varying.contains(at) && !late.contains(at);
    let is_heavy = |at: &usize| is_early(at) && is_among(&links.nodes[*at].op, HEAVY);

    for with_rows in [Some(keeping_rows(facts)?), None] {
        let may_cross = |name: &str| {
            let dtype = values.dtype(name).filter(|&dtype| dtype != DType::Bytes);
            // A mask or a class may never change on made-up rows, and the batch check cannot tell then.
            let is_batched =
                |names: &HashSet<_>| names.contains(name) && dtype.is_some_and(is_float);
            links.producers.get(name).is_some_and(is_early)
                && with_rows.as_ref().map_or(dtype.is_some(), is_batched)
        };
        let outputs = facts.signature.outputs.iter().map(|port| &*port.name);
        let (of_body, of_tail): (Vec<_>, Vec<_>) = outputs.partition(|name| may_cross(name));
        let tail = links.upstream(of_tail.clone(), may_cross);
        let body = links.upstream(of_body.iter().chain(&tail.taken).copied().collect(), |_| false);
        let fits = facts.signature.inputs.len() + of_body.len() + tail.taken.len()
            <= limits::TENSORS
            && tail.taken.iter().all(|name| name.len() <= limits::NAME_BYTES);
        let is_worth_it = body.nodes.iter().any(is_heavy) && !tail.nodes.iter().any(is_heavy);
        if fits && is_worth_it && !of_tail.is_empty() {
            let ports = |tag, names: &mut dyn Iterator<Item = &&str>| {
                let port = |name: &&str| Fields::nested(tag, port(name, &values).encode_to_vec());
                names.map(port).fold(Fields::default(), Fields::then)
            };
            let mut further = tail.taken.iter().filter(|name| !of_body.contains(name));
            return Ok(Some(Halves {
                body: write(facts, &body, &of_body, ports(GRAPH_OUTPUTS, &mut further))?,
                tail: write(facts, &tail, &of_tail, ports(GRAPH_INPUTS, &mut tail.taken.iter()))?,
            }));
        }
    }
    Ok(None)
}

/// The node, and those of its subgraphs at any depth.
fn within(node: &Node) -> impl Iterator<Item = &Node> {
    let mut pending = vec![node];
    std::iter::from_fn(move || {
        let next = pending.pop()?;
        pending.extend(next.subgraphs().flat_map(|graph| &graph.nodes));
        Some(next)
    })
}

/// As the body will be served, which is with a first axis of 1 freed.
fn keeping_rows(facts: &Facts) -> Result<HashSet<String>> {
    let has_one_row = |port: &Port| matches!(port.shape.as_deref(), Some([Axis::Fixed(1), _, ..]));
    Ok(match facts.signature.inputs.iter().any(has_one_row) {
        true => rows::kept_by(&crate::read(first_axis::free(facts)?)?),
        false => rows::kept_by(facts),
    })
}

/// Of any shape.
fn port(name: &str, values: &Values<'_>) -> proto::Value {
    let data_type = values.dtype(name).and_then(proto::code_of).unwrap_or(0);
    let tensor = Some(proto::TensorKind { data_type, shape: None });
    proto::Value { name: name.into(), kind: Some(proto::Kind { tensor }) }
}

/// The model with only what `half` needs, with only these of its `outputs`, and with further `ports`.
fn write(facts: &Facts, half: &Half<'_>, outputs: &[&str], ports: Fields) -> Result<Bytes> {
    let (mut nodes, mut initializers) = (0.., facts.main.initializers.iter());
    let mut keep = |tag, body: Option<Bytes>| {
        let name = || Ok(wire::decode::<proto::Value>(body.unwrap_or_default())?.name);
        let is_kept = match tag {
            GRAPH_NODES => nodes.next().is_some_and(|at| half.nodes.contains(&at)),
            GRAPH_INITIALIZERS => {
                initializers.next().is_some_and(|it| half.names.contains(&*it.name))
            }
            GRAPH_INPUTS | GRAPH_VALUE_INFO => {
                name().map(|name| half.names.contains(&*name) && !half.taken.contains(&*name))?
            }
            GRAPH_OUTPUTS => outputs.contains(&&*name()?),
            _ => true,
        };
        Ok((!is_kept).then(Fields::default))
    };
    // A graph may be stored in several parts.
    let mut ports = Some(ports);
    let mut rewrite =
        |part: &Bytes| Ok(wire::edit(part, &mut keep)?.then(ports.take().unwrap_or_default()));
    wire::edit_at(&facts.bytes, &[MODEL_GRAPH], &mut rewrite)?.join()
}

impl<'a> Links<'a> {
    fn new(nodes: &'a [Node]) -> Self {
        let mut links =
            Self { nodes, reads: Vec::new(), producers: HashMap::new(), readers: HashMap::new() };
        for (at, node) in nodes.iter().enumerate() {
            let results = within(node).flat_map(Node::subgraphs).flat_map(|graph| &graph.outputs);
            let names = within(node).flat_map(|it| &it.inputs).chain(results.map(|it| &it.name));
            let reads: Vec<_> = names.map(String::as_str).filter(|it| !it.is_empty()).collect();
            reads.iter().for_each(|&name| links.readers.entry(name).or_default().push(at));
            links.producers.extend(node.outputs.iter().map(|name| (&**name, at)));
            links.reads.push(reads);
        }
        links
    }

    /// The nodes that are reached from these, and that each `passes`.
    fn downstream(&self, mut from: Vec<usize>, passes: impl Fn(&Node) -> bool) -> HashSet<usize> {
        let mut found = HashSet::new();
        while let Some(at) = from.pop() {
            if passes(&self.nodes[at]) && found.insert(at) {
                let outputs = self.nodes[at].outputs.iter();
                from.extend(outputs.filter_map(|name| self.readers.get(&**name)).flatten());
            }
        }
        found
    }

    fn upstream(&self, mut wanted: Vec<&'a str>, is_taken: impl Fn(&str) -> bool) -> Half<'a> {
        let mut half = Half::default();
        while let Some(name) = wanted.pop() {
            half.names.insert(name);
            if is_taken(name) {
                half.taken.insert(name);
            } else if let Some(&at) = self.producers.get(name).filter(|&&at| half.nodes.insert(at))
            {
                wanted.extend(&self.reads[at]);
            }
        }
        // A node with several results gives all of them.
        half.taken.retain(|name| !half.nodes.contains(&self.producers[name]));
        half
    }
}
