//! Finds the tensors whose values control an engine's memory accesses.
//!
//! An engine checks such a value once or not at all, so a client must not be able to change it
//! during a run.

use std::collections::{HashMap, HashSet};

use pillion_tensor::signature::{IndexedAxis, Signature};
use pillion_tensor::values::is_index;

use crate::graph::Graph;
use crate::operators::{ELEMENTWISE, SHAPE_ONLY, is_among};
use crate::proto::Node;

/// Their result holds all of their first input's values, and no others.
const REARRANGING: &str = "Flatten Identity Reshape Squeeze Transpose Unsqueeze";
/// An optimiser removes these where they change nothing.
const REMOVABLE: &str = "Add Cast CastLike Concat Div Dropout Expand Mul Pad Slice Sub";
/// Every input is only computed with.
const ARITHMETIC: &str =
    "CastLike Concat Conv ConvTranspose Dropout Einsum Gemm LayerNormalization MatMul";
/// The first input of any other standard operator is only computed with.
const CONTROLLED_BY_FIRST: &str = "BlackmanWindow ConstantOfShape HammingWindow HannWindow Loop \
    MelWeightMatrix TfIdfVectorizer";

/// Whether values of any type control accesses here: they are sorted, counted, or used as coordinates.
fn controls_in_any_type(node: &Node, slot: usize) -> bool {
    match node.op.as_str() {
        "NonMaxSuppression" | "NonZero" | "OneHot" | "Range" | "TopK" | "Unique" => true,
        "Compress" | "CropAndResize" | "GridSample" | "MaxRoiPool" | "Resize" | "RoiAlign"
        | "Upsample" => slot > 0,
        "DeformConv" => slot == 2,
        _ => false,
    }
}

/// Whether integers may control accesses here. What we do not know is assumed to.
fn controls_as_integer(node: &Node, slot: usize) -> bool {
    let op = node.op.as_str();
    match slot {
        _ if !node.is_standard() || controls_in_any_type(node, slot) => true,
        0 => is_among(op, CONTROLLED_BY_FIRST),
        // Dividing by a zero that was not there when it was checked is fatal too.
        _ => is_among(op, "Div Mod") || !(is_among(op, ELEMENTWISE) || is_among(op, ARITHMETIC)),
    }
}

pub fn mark(graph: &Graph<'_>, signature: &mut Signature, passed_through: &HashSet<usize>) {
    let shares_memory =
        |node: &Node| is_among(&node.op, REARRANGING) || is_among(&node.op, REMOVABLE);
    let in_any_type = sources(graph, controls_in_any_type, shares_memory);
    let as_integer = sources(graph, controls_as_integer, |node| !is_among(&node.op, SHAPE_ONLY));
    for port in signature.inputs.iter_mut().chain(&mut signature.outputs) {
        port.private = in_any_type.contains(&*port.name)
            || (port.dtype.is_none_or(is_index) && as_integer.contains(&*port.name));
    }
    // ONNX Runtime does not write an output that no node computes into the memory given for it.
    for &output in passed_through {
        signature.outputs[output].private = true;
    }
    for node in &graph.main.nodes {
        if let Some((input, axis)) = indexing(graph, signature, node) {
            signature.inputs[input].indexes.push(axis);
        }
    }
}

/// Every value that `controls`, and what each comes from through the nodes that `passes` lets by.
/// Names from different scopes may collide, which only makes more tensors private.
fn sources<'a>(
    graph: &Graph<'a>,
    controls: impl Fn(&Node, usize) -> bool,
    passes: impl Fn(&Node) -> bool,
) -> HashSet<&'a str> {
    let functions: HashMap<_, _> = graph.functions.iter().map(|f| (&*f.name, f)).collect();
    let mut comes_from: HashMap<&str, Vec<&str>> = HashMap::new();
    let mut link = |value: &'a String, source: &'a String| {
        comes_from.entry(value).or_default().push(source);
    };
    let mut pending: Vec<&str> = Vec::new();
    for &node in &graph.nodes {
        let slots = (0..node.inputs.len()).filter(|&slot| controls(node, slot));
        pending.extend(slots.filter_map(|slot| node.input(slot)));
        // Later outputs lead to the first, so a node's links number its inputs plus its outputs.
        if let Some((first, others)) = node.outputs.split_first().filter(|_| passes(node)) {
            node.inputs.iter().for_each(|input| link(first, input));
            others.iter().for_each(|other| link(other, first));
        }
        for body in node.subgraphs() {
            body.inputs
                .iter()
                .zip(&node.inputs)
                .for_each(|(inner, outer)| link(&inner.name, outer));
            let results = node.outputs.iter().rev().zip(body.outputs.iter().rev());
            results.for_each(|(outer, inner)| link(outer, &inner.name));
            let carried =
                body.inputs.iter().skip(usize::from(node.op == "Loop")).zip(&body.outputs);
            carried.for_each(|(next, last)| link(&next.name, &last.name));
        }
        if let Some(function) = functions.get(&*node.op) {
            function.inputs.iter().zip(&node.inputs).for_each(|(inner, outer)| link(inner, outer));
            node.outputs
                .iter()
                .zip(&function.outputs)
                .for_each(|(outer, inner)| link(outer, inner));
        }
    }
    let mut found = HashSet::new();
    while let Some(value) = pending.pop() {
        if !value.is_empty() && found.insert(value) {
            pending.extend(comes_from.get(value).into_iter().flatten());
        }
    }
    found
}

/// The input that `node` uses as indices just as it came, and the axis that they index.
fn indexing(graph: &Graph<'_>, signature: &Signature, node: &Node) -> Option<(usize, IndexedAxis)> {
    if !node.is_standard() || !is_among(&node.op, "Gather GatherElements Scatter ScatterElements") {
        return None;
    }
    let input_named = |name: &str| signature.inputs.iter().position(|port| port.name == name);
    let keeps_values =
        |node: &&&Node| is_among(&node.op, REARRANGING) || node.cast_type().is_some_and(is_index);
    let earlier = |name: &&str| graph.producers.get(name).filter(keeps_values)?.input(0);
    // A damaged graph can have a cycle.
    let origin = std::iter::successors(node.input(1), earlier).take(64).last()?;
    let input =
        input_named(origin).filter(|&at| signature.inputs[at].dtype.is_some_and(is_index))?;

    let axis_of = |rank: usize| {
        let axis = node.int("axis").unwrap_or(0);
        usize::try_from(if axis < 0 { axis + rank as i64 } else { axis })
            .ok()
            .filter(|&at| at < rank)
    };
    let table = node.input(0)?;
    let axis = match graph.constant(table) {
        Some(table) => IndexedAxis::Fixed(table.dims[axis_of(table.dims.len())?].try_into().ok()?),
        None => {
            let input = input_named(table)?;
            let axis = axis_of(signature.inputs[input].shape.as_ref()?.len())?;
            IndexedAxis::OfInput { input, axis }
        }
    };
    Some((input, axis))
}
