//! Finds what in a graph lets one row affect another.
//!
//! The probe tries a few values. This catches mixing that only other values would show.

use std::collections::HashSet;

use pillion_tensor::signature::Signature;

use super::proto::Node;
use super::{ELEMENTWISE, Graph, SHAPE_ONLY, is_among};

/// The first axis of their result is that of their first input.
const KEEPS_ROWS: &str = "AveragePool BatchNormalization Conv ConvTranspose GlobalAveragePool \
    GlobalMaxPool InstanceNormalization LayerNormalization LogSoftmax MaxPool Softmax";

pub(super) fn mixing(graph: &Graph<'_>, signature: &Signature) -> Option<String> {
    if let Some(reason) = graph.nodes.iter().find_map(|node| mixes_anywhere(node)) {
        return Some(reason);
    }
    let mut from_values: HashSet<&str> = signature.inputs.iter().map(|port| &*port.name).collect();
    let mut rows_first = from_values.clone();
    for node in &graph.main.nodes {
        if let Some(reason) = mixes(graph, node, &from_values, &rows_first) {
            return Some(reason);
        }
        let reads =
            |values: &HashSet<&str>| node.inputs.iter().any(|name| values.contains(&**name));
        let outputs = node.outputs.iter().map(String::as_str).filter(|name| !name.is_empty());
        // A subgraph can read any value of the graph around it.
        let has_subgraph = node.subgraphs().next().is_some();
        if has_subgraph || (reads(&from_values) && !is_among(&node.op, SHAPE_ONLY)) {
            from_values.extend(outputs.clone());
        }
        let first_has_rows = node.input(0).is_some_and(|first| rows_first.contains(first));
        if (is_among(&node.op, ELEMENTWISE) && reads(&rows_first))
            || (keeps_rows(node) && first_has_rows)
        {
            rows_first.extend(outputs.take(1));
        }
    }
    None
}

fn keeps_rows(node: &Node) -> bool {
    match node.op.as_str() {
        "Gather" => node.int("axis").is_some_and(|axis| axis > 0),
        "Transpose" => node.attribute("perm").is_some_and(|order| order.ints.starts_with(&[0])),
        op => is_among(op, KEEPS_ROWS),
    }
}

fn mixes_anywhere(node: &Node) -> Option<String> {
    let op = node.op.as_str();
    if op.starts_with("DynamicQuantize") {
        Some(format!("{op} takes its scale from all the rows of a batch"))
    } else if op.starts_with("Random") || is_among(op, "Bernoulli Multinomial") {
        Some(format!("{op} gives random numbers, so answers cannot be compared"))
    } else if op == "BatchNormalization" && node.int("training_mode") == Some(1) {
        Some(format!("{op} in training mode takes its mean from all the rows of a batch"))
    } else {
        None
    }
}

fn mixes(
    graph: &Graph<'_>,
    node: &Node,
    from_values: &HashSet<&str>,
    rows_first: &HashSet<&str>,
) -> Option<String> {
    let op = node.op.as_str();
    let is_in = |values: &HashSet<&str>, slot| node.input(slot).is_some_and(|v| values.contains(v));
    let stored = |slot| Some(graph.constant(node.input(slot)?)?.as_int64());
    let axes = match op {
        "If" | "Loop" if is_in(from_values, 0) || is_in(from_values, 1) => {
            return Some(format!("{op} decides once for a whole batch, from its values"));
        }
        "Compress" | "NonMaxSuppression" | "NonZero" | "Unique"
            if is_in(from_values, usize::from(op == "Compress")) =>
        {
            return Some(format!("the size of {op}'s result depends on all the rows of a batch"));
        }
        "ArgMax" | "ArgMin" => vec![node.int("axis").unwrap_or(0)],
        "Hardmax" | "LogSoftmax" | "LpNormalization" | "Softmax" | "TopK" => {
            vec![node.int("axis")?]
        }
        "CumSum" => stored(1)?,
        _ if op.starts_with("Reduce") => match node.attribute("axes") {
            Some(axes) => axes.ints.clone(),
            None if node.input(1).is_some() => stored(1)?,
            None => Vec::new(),
        },
        _ => return None,
    };
    let over_all = axes.is_empty() && node.int("noop_with_empty_axes") != Some(1);
    ((over_all && is_in(from_values, 0)) || (axes.contains(&0) && is_in(rows_first, 0)))
        .then(|| format!("{op} works across the first axis"))
}

#[cfg(test)]
mod tests {
    use pillion_tensor::signature::Port;

    use super::*;
    use crate::proto::{self, Tensor};

    fn running_sum_mixes_rows(axis: Tensor) -> bool {
        let (inputs, outputs) = (vec!["x".into(), "axis".into()], vec!["y".into()]);
        let main = proto::Graph {
            nodes: vec![Node { op: "CumSum".into(), inputs, outputs, ..Node::default() }],
            initializers: vec![Tensor { name: "axis".into(), ..axis }],
            ..proto::Graph::default()
        };
        let signature = Signature { inputs: vec![Port::named("x")], outputs: Vec::new() };
        mixing(&Graph::new(&main, &[]), &signature).is_some()
    }

    #[test]
    fn an_axis_is_read_in_either_index_type() {
        let (int32, int64) = (6, 7);
        let raw = |data_type, bytes: &[u8]| Tensor {
            data_type,
            raw_data: Some(bytes.to_vec().into()),
            ..Tensor::default()
        };
        for axis in [0_i32, 1, -1] {
            let forms = [
                raw(int64, &i64::from(axis).to_le_bytes()),
                raw(int32, &axis.to_le_bytes()),
                Tensor { data_type: int32, int32_data: vec![axis], ..Tensor::default() },
            ];
            assert_eq!(forms.map(running_sum_mixes_rows), [axis == 0; 3], "axis {axis}");
        }
    }
}
