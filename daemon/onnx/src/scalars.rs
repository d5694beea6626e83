//! What a graph does with its inputs of few values, such as a sample rate.

use std::collections::{HashMap, HashSet};

use pillion_protocol::DType;

use crate::facts::Facts;
use crate::graph::Graph;
use crate::operators::{ELEMENTWISE, is_among};
use crate::proto::{Node, Tensor};

const COMPARISONS: &str = "Equal Greater GreaterOrEqual Less LessOrEqual";
/// Their result has the values of their first input.
const KEEPING: &str = "Cast Identity Reshape Squeeze Unsqueeze";
/// No use of a value is followed further, so that many inputs cannot make a large graph slow to read.
const MOST_USES: usize = 256;

/// The nodes that read each value. Names from different scopes may collide.
pub(crate) struct Readers<'a> {
    graph: &'a Graph<'a>,
    of: HashMap<&'a str, Vec<&'a Node>>,
}

impl<'a> Readers<'a> {
    pub fn new(graph: &'a Graph<'a>) -> Self {
        let mut of = HashMap::<_, Vec<_>>::new();
        for &node in &graph.nodes {
            node.inputs.iter().for_each(|input| of.entry(&**input).or_default().push(node));
        }
        Self { graph, of }
    }

    /// ONNX Runtime takes any shape for a scalar, and programs rely on it: sherpa-onnx gives Silero
    /// VAD its sample rate as `[1]`. That changes nothing if it only decides `If`s.
    pub fn only_decides(&self, input: &str) -> bool {
        let is_elementwise = |node: &Node| node.is_standard() && is_among(&node.op, ELEMENTWISE);
        let Some((values, ends)) = self.follow(input, is_elementwise) else { return false };
        let mut outputs = self.graph.graphs.iter().flat_map(|graph| &graph.outputs);
        ends.iter().all(|node| node.is_standard() && node.op == "If")
            && !outputs.any(|output| values.contains(&*output.name))
    }

    /// The values that `start` leads to through the nodes that `passes` lets by, and the other nodes
    /// that read them.
    fn follow<'s>(
        &'s self,
        start: &'s str,
        passes: impl Fn(&Node) -> bool,
    ) -> Option<(HashSet<&'s str>, Vec<&'a Node>)> {
        let (mut pending, mut values, mut ends) = (vec![start], HashSet::from([start]), Vec::new());
        let mut room = MOST_USES;
        while let Some(value) = pending.pop() {
            for &node in self.of.get(value).into_iter().flatten() {
                room = room.checked_sub(1)?;
                match node.outputs.first().filter(|_| passes(node)) {
                    Some(result) => pending.extend(values.insert(result).then_some(&**result)),
                    None => ends.push(node),
                }
            }
        }
        Some((values, ends))
    }
}

/// For each input, the numbers that the graph compares it with, which it is likely to be given.
pub fn compared_with(facts: &Facts) -> Vec<Vec<f64>> {
    let graph = facts.graph();
    let (readers, constants) = (Readers::new(&graph), graph.constants());
    let of_input = |name| {
        let (_, ends) = readers.follow(name, |it| is_among(&it.op, KEEPING)).unwrap_or_default();
        let comparisons = ends.into_iter().filter(|node| is_among(&node.op, COMPARISONS));
        let others = comparisons.flat_map(|node| &node.inputs);
        others.filter_map(|other| number(constants.get(&**other)?)).collect()
    };
    facts.signature.inputs.iter().map(|port| of_input(&port.name)).collect()
}

fn number(tensor: &Tensor) -> Option<f64> {
    tensor.dims.iter().all(|&length| length == 1).then_some(())?;
    match tensor.dtype()? {
        DType::Float32 => Some((*tensor.as_float32().first()?).into()),
        DType::Bool | DType::Int32 | DType::Int64 => Some(*tensor.as_int64().first()? as f64),
        _ => None,
    }
}
