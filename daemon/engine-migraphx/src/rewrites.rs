//! Says in other nodes what MIGraphX would misread or lacks, so that it gives ONNX's answer.

use bytes::Bytes;
use pillion_onnx::proto::Node;
use pillion_onnx::rewrite::{self, Replacement, int_attribute, ints_attribute, text_attribute};
use pillion_onnx::{Facts, Values, code_of};
use pillion_protocol::{DType, Result};
use pillion_tensor::values::is_float;

/// Without a trip count, MIGraphX stops a loop after 10 rounds. This one is exact as a float32.
const ENDLESS: f64 = (1 << 30) as f64;
/// The least that rounds to infinity as a float16.
const FLOAT16_OVERFLOW: f64 = 65_520.0;

/// MIGraphX goes by the highest opset of any domain, so those above the standard one go too.
pub fn apply(facts: &Facts) -> Result<Bytes> {
    let values = Values::new(facts);
    let rewritten = rewrite::apply(facts, &|node, new| _ = replace(node, &values, new))?;
    rewrite::without_higher_opsets(rewritten, values.opset)
}

/// `None` if it stays.
fn replace(node: &Node, values: &Values<'_>, new: &mut Replacement) -> Option<()> {
    let (op, opset) = (&*node.op, values.opset);
    let (x, y) = (node.input(0), node.outputs.first().filter(|_| node.is_standard())?);
    let result = match op {
        "ConvTranspose" => return without_output_padding(node).map(|node| new.push(node)),
        "DynamicQuantizeLinear" => return quantize_dynamically(node, new),
        "Loop" if x.is_none() => {
            let mut inputs = node.inputs.clone();
            *inputs.first_mut()? = new.scalar(DType::Int64, ENDLESS);
            new.push(Node { inputs, ..Node::default() });
            return Some(());
        }
        "Resize" | "Upsample" if opset < 11 => {
            let mut node = Node { op: "Resize".into(), ..node.clone() };
            let scales = node.attributes.extract_if(.., |it| it.name == "scales");
            node.inputs.extend(scales.map(|scales| new.floats(&scales.floats)));
            node.attributes.push(text_attribute("coordinate_transformation_mode", "asymmetric"));
            node.attributes.push(text_attribute("nearest_mode", "floor"));
            new.push(node);
            return Some(());
        }
        "Cast" | "CastLike" => cast(node, values, new)?,
        "Softmax" | "LogSoftmax" => softmax(node, opset, new)?,
        // On `ref`, no infinity equals another.
        "Equal" => {
            let infinity = values.float(node.input(1)?).filter(|it| it.is_infinite())?;
            let zero = new.scalar(values.dtype(x?)?, 0.0);
            let has_its_sign =
                new.add(if infinity > 0.0 { "Greater" } else { "Less" }, &[x?, &zero], &[]);
            let is_infinite = new.add("IsInf", &[x?], &[]);
            new.add("And", &[&has_its_sign, &is_infinite], &[])
        }
        "Softplus" => softplus(x?, new),
        "Mish" => {
            let soft = softplus(x?, new);
            let gate = new.add("Tanh", &[&soft], &[]);
            new.add("Mul", &[x?, &gate], &[])
        }
        _ => return None,
    };
    new.push(Node::new("Identity", &[&result], y));
    Some(())
}

/// MIGraphX crops by `pads` and then appends zeros, where ONNX crops less.
fn without_output_padding(node: &Node) -> Option<Node> {
    let (mut pads, mut more) = (node.ints("pads").to_vec(), node.ints("output_padding").to_vec());
    let ends = pads.get_mut(more.len()..)?;
    for (end, more) in ends.iter_mut().zip(&mut more) {
        let both = (*end).min(*more).max(0);
        (*end, *more) = (*end - both, *more - both);
    }
    let mut changed = (pads != node.ints("pads")).then(|| node.clone())?;
    changed.attributes.retain(|it| !matches!(&*it.name, "pads" | "output_padding"));
    changed.attributes.push(ints_attribute("pads", &pads));
    changed.attributes.push(ints_attribute("output_padding", &more));
    Some(changed)
}

fn cast(node: &Node, values: &Values<'_>, new: &mut Replacement) -> Option<String> {
    let (x, y) = (node.input(0)?, &node.outputs[0]);
    let to = node.cast_type().or_else(|| values.dtype(node.input(1)?))?;
    let from = values.dtype(x).filter(|&from| is_float(from))?;
    // Further on in a graph, the largest number does what an infinity would, and a plain cast fuses.
    let tests_it = |it: &&Node| it.op == "IsInf" && it.input(0) == Some(y);
    let shows_infinity = || values.is_output(y) || values.nodes().iter().any(tests_it);
    if to == from {
        Some(x.into())
    } else if to == DType::Bool {
        // MIGraphX truncates first, so that 0.5 is false.
        let zero = new.scalar(from, 0.0);
        let is_zero = new.add("Equal", &[x, &zero], &[]);
        Some(new.add("Not", &[&is_zero], &[]))
    } else if is_float(to) && shows_infinity() {
        // MIGraphX saturates, and twice the largest number is infinite again.
        let limit = match (from, to) {
            (_, DType::Float16) => FLOAT16_OVERFLOW,
            (DType::Float64, _) => f32::MAX.into(),
            _ => f64::INFINITY,
        };
        let (size, limit) = (new.add("Abs", &[x], &[]), new.scalar(from, limit));
        let fits = new.add("Less", &[&size, &limit], &[]);
        let [one, two] = [1.0, 2.0].map(|it| new.scalar(to, it));
        let factor = new.add("Where", &[&fits, &one, &two], &[]);
        let saturated = new.add("Cast", &[x], &[int_attribute("to", code_of(to)?.into())]);
        Some(new.add("Mul", &[&saturated, &factor], &[]))
    } else {
        None
    }
}

/// Before opset 13 it spans all axes from `axis` on. MIGraphX's LogSoftmax underflows.
fn softmax(node: &Node, opset: i64, new: &mut Replacement) -> Option<String> {
    let (x, axis) = (node.input(0)?, node.int("axis").unwrap_or(if opset < 13 { 1 } else { -1 }));
    let along = |x: &str, axis, new: &mut Replacement| {
        if node.op == "Softmax" {
            return new.add("Softmax", &[x], &[int_attribute("axis", axis)]);
        }
        let largest = reduce_along(new, "ReduceMax", x, axis, opset >= 18);
        let shifted = new.add("Sub", &[x, &largest], &[]);
        let powers = new.add("Exp", &[&shifted], &[]);
        let sum = reduce_along(new, "ReduceSum", &powers, axis, opset >= 13);
        let logarithm = new.add("Log", &[&sum], &[]);
        new.add("Sub", &[&shifted, &logarithm], &[])
    };
    if opset >= 13 || axis == -1 {
        return (node.op != "Softmax").then(|| along(x, axis, new));
    }
    let flat = new.add("Flatten", &[x], &[int_attribute("axis", axis)]);
    let (result, shape) = (along(&flat, 1, new), new.add("Shape", &[x], &[]));
    Some(new.add("Reshape", &[&result, &shape], &[]))
}

fn reduce_along(new: &mut Replacement, op: &str, x: &str, axis: i64, by_input: bool) -> String {
    if !by_input {
        return new.add(op, &[x], &[ints_attribute("axes", &[axis])]);
    }
    let axes = new.integers(&[axis]);
    new.add(op, &[x, &axes], &[])
}

/// MIGraphX's overflows above 88, and above 11 in float16.
fn softplus(x: &str, new: &mut Replacement) -> String {
    let size = new.add("Abs", &[x], &[]);
    let negative = new.add("Neg", &[&size], &[]);
    let (rest, most) = (new.add("Softplus", &[&negative], &[]), new.add("Relu", &[x], &[]));
    new.add("Add", &[&most, &rest], &[])
}

/// MIGraphX divides by zero for an input of zeros.
fn quantize_dynamically(node: &Node, new: &mut Replacement) -> Option<()> {
    let (x, [y, scale, zero_point]) = (node.input(0)?, &node.outputs[..]) else { return None };
    if scale.is_empty() || zero_point.is_empty() {
        return None;
    }
    let [zero, one, most] = [0.0, 1.0, 255.0].map(|it| new.scalar(DType::Float32, it));
    let [low, high] = [("ReduceMin", "Min"), ("ReduceMax", "Max")].map(|(reduce, bound)| {
        let extreme = new.add(reduce, &[x], &[int_attribute("keepdims", 0)]);
        new.add(bound, &[&extreme, &zero], &[])
    });
    let range = new.add("Sub", &[&high, &low], &[]);
    let (step, is_empty) =
        (new.add("Div", &[&range, &most], &[]), new.add("Equal", &[&range, &zero], &[]));
    new.push(Node::new("Where", &[&is_empty, &one, &step], scale));
    let depth = new.add("Neg", &[&low], &[]);
    let steps = new.add("Div", &[&depth, scale], &[]);
    let rounded = new.add("Round", &[&steps], &[]);
    let attributes = vec![int_attribute("to", code_of(DType::UInt8)?.into())];
    new.push(Node { attributes, ..Node::new("Cast", &[&rounded], zero_point) });
    new.push(Node::new("QuantizeLinear", &[x, scale, zero_point], y));
    Some(())
}
