//! Whether a model draws random numbers, which no seed can repeat where others draw from it too.

use crate::{Graph, is_among, proto};

/// `None` if it draws none, "seeded" if a node has a seed of its own, and else "unseeded".
pub(crate) fn kind(graph: &Graph) -> Option<&'static str> {
    let drawing = graph.nodes.iter().filter(|node| draws(node));
    let is_seeded = drawing.map(|node| node.attribute("seed").is_some()).max()?;
    Some(if is_seeded { "seeded" } else { "unseeded" })
}

fn draws(node: &proto::Node) -> bool {
    // Without its input `training_mode`, a dropout passes everything on.
    let may_train = node.inputs.iter().skip(2).any(|input| !input.is_empty());
    is_random(&node.op) || (node.op.ends_with("Dropout") && may_train)
}

/// Whether the operator draws in every run.
pub fn is_random(op: &str) -> bool {
    op.starts_with("Random") || is_among(op, "Bernoulli Multinomial")
}
