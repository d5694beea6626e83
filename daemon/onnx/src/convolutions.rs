//! Rewrites convolutions along one axis, so that each takes a whole batch at once.
//!
//! On the CPU, ONNX Runtime convolves row after row, and so reads all the weights for each. Where
//! rows are short, as a stream's are, a batch then gains little. Laid side by side as the columns of
//! one picture, under a window that is one column wide, they give the same sums in one pass.

use std::collections::HashMap;

use bytes::Bytes;
use pillion_protocol::Result;

use crate::facts::Facts;
use crate::proto::{Attribute, Node, Tensor, is_standard};
use crate::rewrite::{self, Replacement, ints_attribute};

/// The result is kept beside the original, with weights of its own.
const LARGEST_MODEL: usize = 32 << 20;
/// From it on, `Squeeze` and `Unsqueeze` take their axes as an input.
const AXES_AS_INPUT: i64 = 13;

pub fn may_gain(facts: &Facts) -> bool {
    // An engine fuses these with a convolution only where nothing comes between them.
    let is_quantized = facts.operators.contains("DequantizeLinear");
    let is_small = facts.bytes.len() <= LARGEST_MODEL && facts.external.files.is_empty();
    if !is_small || is_quantized || !facts.operators.contains("Conv") {
        return false;
    }
    let graph = facts.graph();
    let (constants, mut nodes) = (graph.constants(), graph.graphs.iter().flat_map(|it| &it.nodes));
    nodes.any(|node| is_along_one_axis(node, &constants))
}

pub fn with_rows_side_by_side(facts: &Facts) -> Result<Bytes> {
    let constants = facts.graph().constants();
    let opset = facts.model.opsets.iter().find(|it| is_standard(&it.domain));
    let has_axes_as_input = opset.is_some_and(|it| it.version >= AXES_AS_INPUT);
    let on_axis = |new: &mut Replacement, op, input: &str, axis| match has_axes_as_input {
        true => {
            let axes = new.integers(&[axis]);
            new.add(op, &[input, &axes], &[])
        }
        false => new.add(op, &[input], &[ints_attribute("axes", &[axis])]),
    };
    rewrite::apply(facts, &|node, new| {
        if !is_along_one_axis(node, &constants) {
            return;
        }
        let rows = on_axis(new, "Unsqueeze", &node.inputs[0], 0);
        let picture = new.add("Transpose", &[&rows], &[ints_attribute("perm", &[0, 2, 3, 1])]);
        let weights = on_axis(new, "Unsqueeze", &node.inputs[1], 3);
        let inputs: Vec<_> = [&*picture, &weights].into_iter().chain(node.input(2)).collect();
        let attributes: Vec<_> = node.attributes.iter().map(with_a_second_axis).collect();
        let picture = new.add("Conv", &inputs, &attributes);
        let rows = new.add("Transpose", &[&picture], &[ints_attribute("perm", &[0, 3, 1, 2])]);
        let result = on_axis(new, "Squeeze", &rows, 0);
        new.push(Node::new("Identity", &[&result], &node.outputs[0]));
    })
}

fn is_along_one_axis(node: &Node, constants: &HashMap<&str, &Tensor>) -> bool {
    let has_one_axis = |weights| {
        node.ints("kernel_shape").len() == 1
            || constants.get(weights).is_some_and(|it| it.dims.len() == 3)
    };
    node.is_standard()
        && node.op == "Conv"
        && node.outputs.len() == 1
        && node.input(1).is_some_and(has_one_axis)
}

fn with_a_second_axis(attribute: &Attribute) -> Attribute {
    match (attribute.name.as_str(), &attribute.ints[..]) {
        (name @ ("dilations" | "kernel_shape" | "strides"), &[own]) => {
            ints_attribute(name, &[own, 1])
        }
        ("pads", &[before, after]) => ints_attribute("pads", &[before, 0, after, 0]),
        _ => attribute.clone(),
    }
}
