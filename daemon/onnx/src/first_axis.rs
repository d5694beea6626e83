//! Rewrites a model that was exported for one row, so that it may take several.
//!
//! The result is only a guess: `rows::prove_first_axes` decides whether it is the same model.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use pillion_protocol::{DType, Result, limits};
use pillion_tensor::signature::{Axis, Port, Signature};

use crate::compose;
use crate::facts::Facts;
use crate::graph::Graph;
use crate::operators::{SHAPE_ONLY, is_among};
use crate::proto::{self, tags::*};
use crate::wire::{self, Fields};

pub const AXIS_NAME: &str = "pillion_rows";
/// Of the targets that it gives to reshapes.
pub(crate) const TARGET_PREFIX: &str = "pillion_target_";

pub fn is_fixed_at_one(signature: &Signature) -> bool {
    let has_one_row = |port: &Port| matches!(port.shape.as_deref(), Some([Axis::Fixed(1), ..]));
    !signature.inputs.is_empty() && signature.inputs.iter().all(has_one_row)
}

pub fn free(facts: &Facts) -> Result<Bytes> {
    let (bytes, graph) = (&facts.bytes, facts.graph());
    let (targets, mut places) = (new_targets(&graph), 0..);
    let mut rewrite = |tag, body: Option<Bytes>| match (tag, body) {
        (GRAPH_NODES, Some(node)) => {
            let target = places.next().and_then(|at| targets.get_key_value(&at));
            target.map(|(at, target)| retarget(&node, *at, target)).transpose()
        }
        (GRAPH_INPUTS | GRAPH_OUTPUTS, Some(value)) => {
            Ok(free_port(&graph, &value)?.map(|value| Fields::nested(tag, value)))
        }
        // An optimiser would fold these shapes into constants. The types may be needed.
        (GRAPH_VALUE_INFO, Some(value)) => {
            let mut forget = |tensor: &Bytes| wire::without(tensor, TENSORKIND_SHAPE);
            let value = wire::edit_at(&value, &[VALUE_KIND, KIND_TENSOR], &mut forget)?;
            Ok(Some(Fields::nested(tag, value)))
        }
        _ => Ok(None),
    };
    wire::edit_at(bytes, &[MODEL_GRAPH], &mut |graph| wire::edit(graph, &mut rewrite))?.join()
}

/// `None` if it stays as it is.
fn free_port(graph: &Graph<'_>, value: &Bytes) -> Result<Option<Fields>> {
    let port: proto::Value = wire::decode(value.clone())?;
    let rows = port.dims().and_then(|dims| dims.first()?.length);
    if rows != Some(1) || graph.is_initializer(&port.name) {
        return Ok(None);
    }
    let mut axes = 0..;
    let mut free_first = |dim: &Bytes| match axes.next() {
        Some(0) => Ok(wire::without(dim, DIM_LENGTH)?.then(Fields::nested(DIM_NAME, AXIS_NAME))),
        _ => Ok(dim.clone().into()),
    };
    let path = [VALUE_KIND, KIND_TENSOR, TENSORKIND_SHAPE, SHAPE_DIMS];
    wire::edit_at(value, &path, &mut free_first).map(Some)
}

/// By their place in the graph, the Reshapes that should keep their input's rows.
fn new_targets(graph: &Graph<'_>) -> HashMap<usize, Vec<i64>> {
    let mut from_values: HashSet<_> = graph.inputs().map(|input| &*input.name).collect();
    let mut targets = HashMap::new();
    for (at, node) in graph.main.nodes.iter().enumerate() {
        // The leading 1 of a reshaped weight is there to broadcast.
        if node.input(0).is_some_and(|data| from_values.contains(data)) {
            targets.extend(new_target(graph, node).map(|target| (at, target)));
        }
        let reads_values = node.inputs.iter().any(|name| from_values.contains(&**name));
        if node.subgraphs().next().is_some() || (reads_values && !is_among(&node.op, SHAPE_ONLY)) {
            from_values.extend(node.outputs.iter().map(String::as_str).filter(|o| !o.is_empty()));
        }
    }
    targets
}

/// In a target, 0 copies the input's axis, unless the node has `allowzero`.
fn new_target(graph: &Graph<'_>, node: &proto::Node) -> Option<Vec<i64>> {
    let name = node.input(1).filter(|_| node.op == "Reshape" && node.is_standard())?;
    let old = match graph.constant(name) {
        Some(tensor) if tensor.dtype() == Some(DType::Int64) => tensor.as_int64(),
        _ => graph.producers.get(name)?.attribute("value_ints")?.ints.clone(),
    };
    let [1, others @ ..] = &old[..] else { return None };
    let needs_allowzero = node.int("allowzero").unwrap_or(0) != 0 && others.contains(&0);
    (old.len() <= limits::RANK && !needs_allowzero).then(|| [&[0], others].concat())
}

/// The Reshape behind a constant of its own, as other nodes may share the old one.
fn retarget(reshape: &Bytes, place: usize, target: &[i64]) -> Result<Fields> {
    let (name, mut slots) = (format!("{TARGET_PREFIX}{place}"), 0..);
    let reshape = wire::edit(reshape, |tag, body| match (tag, body) {
        (NODE_INPUTS, _) => {
            Ok((slots.next() == Some(1)).then(|| Fields::nested(tag, name.clone())))
        }
        (NODE_ATTRIBUTES, Some(attribute)) => {
            let attribute: proto::Attribute = wire::decode(attribute)?;
            Ok((attribute.name == "allowzero").then(Fields::default))
        }
        _ => Ok(None),
    })?;
    Ok(compose::integers(&name, target).then(Fields::nested(GRAPH_NODES, reshape)))
}
