//! Inputs that a model declares as scalars.
//!
//! ONNX Runtime takes any shape for those, and programs rely on it: sherpa-onnx gives Silero VAD its
//! sample rate as `[1]`. The daemon takes only a scalar.

use std::collections::BTreeSet;

use super::proto::*;

/// The rank of their inputs decides the rank of their output, and none of its values.
const ELEMENTWISE: &str = "Add And Cast Div Equal Greater GreaterOrEqual Identity Less LessOrEqual \
                           Mul Not Or Sub Xor";

pub struct Scalar {
    pub name: String,
    /// Whether one element of any rank gives the answers that a scalar does.
    pub ignores_rank: bool,
}

impl Scalar {
    /// It ignores its rank if it leads to nothing but the conditions of `If`s.
    pub fn of(name: &str, skeleton: &[u8]) -> Self {
        let mut graphs: Vec<_> = find_all(skeleton, MODEL_GRAPH).collect();
        let (mut nodes, mut outputs) = (Vec::new(), BTreeSet::new());
        while let Some(graph) = graphs.pop() {
            outputs.extend(find_all(graph, GRAPH_OUTPUT).filter_map(|it| find(it, VALUE_NAME)));
            for node in find_all(graph, GRAPH_NODE) {
                let attributes = find_all(node, NODE_ATTRIBUTE);
                graphs.extend(attributes.filter_map(|it| find(it, ATTRIBUTE_GRAPH)));
                nodes.push(node);
            }
        }
        let (mut pending, mut seen) = (vec![name.as_bytes()], BTreeSet::new());
        let mut ignores_rank = true;
        while let Some(value) = pending.pop().filter(|_| ignores_rank) {
            ignores_rank = !outputs.contains(value);
            for node in nodes.iter().filter(|it| find_all(it, NODE_INPUT).any(|it| it == value)) {
                let is_standard = find(node, NODE_DOMAIN).is_none_or(<[u8]>::is_empty);
                let operator = find(node, NODE_OP_TYPE).filter(|_| is_standard);
                if ELEMENTWISE.split(' ').any(|known| operator == Some(known.as_bytes())) {
                    pending.extend(find_all(node, NODE_OUTPUT).filter(|&it| seen.insert(it)));
                } else {
                    ignores_rank &= operator == Some(b"If");
                }
            }
        }
        Self { name: name.into(), ignores_rank }
    }
}
