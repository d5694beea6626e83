//! Finds an attention mask: an input that hides places of a sequence wherever the graph lets them meet.
//!
//! It follows what each value is made from, and not its axes. So it accepts only operators whose way
//! of mixing places does not depend on their values, where a probe with random ones shows any leak.

use std::collections::HashMap;

use pillion_protocol::DType;
use pillion_tensor::signature::Port;

use crate::facts::Facts;
use crate::graph::Graph;
use crate::operators::{ELEMENTWISE, SHAPE_ONLY, is_among};
use crate::proto::Node;

const REARRANGING: &str =
    "CastLike Concat Expand Flatten Identity Reshape Slice Split Squeeze Transpose Unsqueeze";
const LINEAR_OR_NORMALISING: &str = "Gemm LayerNormalization LpNormalization RMSNormalization";

/// What a value is made from. One that is made from several is the last of them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// Weights and shapes.
    Fixed,
    Mask,
    Data,
    /// Data times the mask, which may be summed over the places.
    Masked,
    /// Each place's product with every other.
    Scores,
    MaskedScores,
    /// Their softmax.
    Attention,
}

/// The mask's place among the inputs, all of which must have rows and one free axis.
pub fn find(facts: &Facts) -> Option<usize> {
    let (inputs, graph) = (&facts.signature.inputs, facts.graph());
    let is_sequence =
        |port: &Port| port.shape.as_ref().is_some_and(|it| it.len() == 2) && port.is_free(1);
    let holds_flags =
        |&at: &usize| matches!(inputs[at].dtype, Some(DType::Int64 | DType::Int32 | DType::Bool));
    let is_plain = graph.nodes.len() == graph.main.nodes.len() && facts.draws.is_none();
    let count = if is_plain && inputs.iter().all(is_sequence) { inputs.len() } else { 0 };
    (0..count).filter(holds_flags).find(|&mask| hides_places(&graph, inputs, mask))
}

fn hides_places(graph: &Graph<'_>, inputs: &[Port], mask: usize) -> bool {
    let kind = |at| if at == mask { Kind::Mask } else { Kind::Data };
    let mut kinds: HashMap<&str, Kind> =
        inputs.iter().enumerate().map(|(at, port)| (&*port.name, kind(at))).collect();
    for node in &graph.main.nodes {
        let of = |name: &String| match kinds.get(&**name) {
            // A node that comes before its input has not been followed.
            None if graph.producers.contains_key(&**name) && !name.is_empty() => None,
            known => Some(known.copied().unwrap_or(Kind::Fixed)),
        };
        let given: Option<Vec<_>> = node.inputs.iter().map(of).collect();
        let Some(kind) = given.and_then(|given| result(graph, node, &given)) else { return false };
        kinds.extend(node.outputs.iter().map(|name| (&**name, kind)));
    }
    let mut outputs = graph.main.outputs.iter().filter_map(|output| kinds.get(&*output.name));
    kinds.values().any(|&kind| kind == Kind::Attention) && outputs.all(|&kind| kind < Kind::Scores)
}

/// `None` if padded places may reach the others here.
fn result(graph: &Graph<'_>, node: &Node, given: &[Kind]) -> Option<Kind> {
    let (op, last) = (node.op.as_str(), given.iter().copied().max().unwrap_or(Kind::Fixed));
    let has_mask = given.contains(&Kind::Mask);
    let is_over_features = || {
        let listed = node.input(1).and_then(|axes| graph.constant(axes)).map(|it| it.as_int64());
        let axes = listed.or_else(|| Some(node.attribute("axes")?.ints.clone()));
        axes.is_some_and(|axes| axes == [-1])
    };
    match (op, given) {
        _ if !node.is_standard() => None,
        _ if last == Kind::Fixed || is_among(op, SHAPE_ONLY) => Some(Kind::Fixed),
        ("Add" | "Where", _) if last == Kind::Scores && has_mask => Some(Kind::MaskedScores),
        ("Mul", _) if last == Kind::Data && has_mask => Some(Kind::Masked),
        ("Softmax", [Kind::MaskedScores]) => Some(Kind::Attention),
        ("MatMul", [Kind::Attention, Kind::Data]) => Some(Kind::Data),
        ("MatMul", [Kind::Data, Kind::Data]) => Some(Kind::Scores),
        ("ReduceSum", [Kind::Masked, ..]) => Some(Kind::Data),
        _ if is_among(op, REARRANGING) => Some(last),
        _ if is_among(op, ELEMENTWISE) => {
            Some(if last == Kind::Masked { Kind::Data } else { last })
        }
        _ if last >= Kind::Scores => None,
        ("Gather" | "GatherND" | "CumSum" | "ReduceSum" | "Trilu", _) if last == Kind::Mask => {
            Some(last)
        }
        ("Gather", [Kind::Fixed, _] | [_, Kind::Fixed]) | ("MatMul", [_, Kind::Fixed]) => {
            Some(Kind::Data)
        }
        ("CumSum" | "Softmax", _) => Some(Kind::Data),
        ("ReduceL2" | "ReduceMean" | "ReduceSum", _) if is_over_features() => Some(Kind::Data),
        _ => is_among(op, LINEAR_OR_NORMALISING).then_some(Kind::Data),
    }
}
