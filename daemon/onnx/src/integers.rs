//! Finds how large a model's integer inputs may be if it is computed in float32, as MIGraphX's
//! `gpu` target does for every integer type but `int32` and the 8-bit ones.
//!
//! It follows the largest magnitude of each integer that an output's values come from.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use pillion_protocol::DType;

use crate::facts::Facts;
use crate::graph::Graph;
use crate::operators::{SHAPE_ONLY, is_among};
use crate::proto::{self, Node};
use crate::weights;

/// Every integer up to this is a float32.
pub const EXACT: f64 = (1 << 24) as f64;
/// What an axis's length, and a number computed from lengths alone, is taken to stay under.
const LENGTH: f64 = (1 << 16) as f64;

/// Their result holds values of their first input, and their other inputs only say which.
const PICKING: &str = "Abs Compress DepthToSpace Expand Flatten Gather GatherElements GatherND \
    Identity Neg ReduceMax ReduceMin Reshape ReverseSequence Sign Slice SpaceToDepth Split Squeeze \
    Tile Transpose Trilu Unsqueeze Div";
/// Their result holds values of any of their inputs.
const MERGING: &str = "Clip Concat Max Mean Min Pad Range Scatter ScatterElements ScatterND Where";
/// Their later inputs are read while compiling.
const SETTINGS_AFTER_FIRST: &str =
    "CumSum Expand Reshape Resize Slice Split Squeeze Tile TopK Trilu Unsqueeze Upsample";
const GIVES_NO_INTEGER: &str =
    "Equal Greater GreaterOrEqual Less LessOrEqual OneHot Resize Upsample";

pub struct Arithmetic {
    /// By name, the largest magnitude that is safe in each input that has one. Or else, the
    /// operator at which none is.
    pub limits: Result<HashMap<String, f64>, String>,
    pub has_float64: bool,
}

#[derive(Clone, Copy)]
struct Integers {
    largest: f64,
    is_wide: bool,
    /// However large, they came from float32s.
    are_floats: bool,
}

struct Analysis<'a> {
    nodes: Vec<&'a Node>,
    constants: HashMap<&'a str, Integers>,
    /// Values that an output's come from, and values that come from an input's.
    live: HashSet<&'a str>,
    varying: HashSet<&'a str>,
}

fn is_wide(dtype: DType) -> bool {
    matches!(dtype, DType::Int64 | DType::UInt64 | DType::UInt32)
}

/// `folder` has the model's external weights.
pub fn analyse(facts: &Facts, folder: &Path) -> Arithmetic {
    let graph = facts.graph();
    let analysis = Analysis::new(&graph, folder);
    let matters = |name: &str| analysis.live.contains(name) && analysis.varying.contains(name);
    let casts_to_float64 = |node: &&Node| {
        node.cast_type() == Some(DType::Float64) && node.outputs.iter().any(|name| matters(name))
    };
    let mut ports = graph.inputs().chain(&graph.main.outputs);
    let has_float64 = ports.any(|port| port.dtype() == Some(DType::Float64))
        || analysis.nodes.iter().any(casts_to_float64);
    let ranges = graph.inputs().filter_map(|it| Some((&*it.name, Integers::of_type(it.dtype()?)?)));
    Arithmetic { limits: analysis.limits(ranges.collect()), has_float64 }
}

impl Integers {
    fn new(largest: f64, is_wide: bool) -> Self {
        Self { largest, is_wide, are_floats: false }
    }

    fn of_type(dtype: DType) -> Option<Self> {
        let bits = match dtype {
            DType::Bool => 0,
            DType::Float16 | DType::BFloat16 | DType::Float32 | DType::Float64 => return None,
            _ => 8 * dtype.size()? as i32,
        };
        Some(Self::new(2_f64.powi(bits), is_wide(dtype)))
    }

    fn stored(tensor: &proto::Tensor, folder: &Path) -> Option<Self> {
        let range = Self::of_type(tensor.dtype()?)?;
        let dtype = tensor.dtype().filter(|dtype| dtype.size() >= Some(4));
        let largest = dtype.and_then(|dtype| weights::largest_integer(tensor, dtype, folder));
        Some(Self { largest: largest.unwrap_or(range.largest), ..range })
    }

    fn of_attribute(attribute: &proto::Attribute, folder: &Path) -> Option<Self> {
        match &*attribute.name {
            "value" => Self::stored(attribute.tensor.as_ref()?, folder),
            "value_int" | "value_ints" => {
                let sizes = attribute.ints.iter().chain(&attribute.int).map(|it| it.unsigned_abs());
                Some(Self::new(sizes.max().unwrap_or(0) as f64, true))
            }
            _ => None,
        }
    }

    fn loses_bits(self) -> bool {
        self.is_wide && !self.are_floats && self.largest > EXACT
    }
}

impl<'a> Analysis<'a> {
    fn new(graph: &Graph<'a>, folder: &Path) -> Self {
        let mut nodes = Vec::new();
        flatten(&graph.main.nodes, &mut nodes);
        let initializers = graph.graphs.iter().flat_map(|graph| &graph.initializers);
        let mut constants: HashMap<_, _> = initializers
            .filter_map(|it| Some((&*it.name, Integers::stored(it, folder)?)))
            .collect();
        for node in nodes.iter().filter(|node| is_among(&node.op, "Constant ConstantOfShape")) {
            let value = node.attributes.iter().find_map(|it| Integers::of_attribute(it, folder));
            constants.extend(node.outputs.first().map(String::as_str).zip(value));
        }

        let outputs = graph.graphs.iter().flat_map(|graph| &graph.outputs);
        let mut live: HashSet<&str> = outputs.map(|output| &*output.name).collect();
        for node in nodes.iter().rev() {
            if node.outputs.iter().any(|name| live.contains(&**name)) {
                live.extend(operands(node));
            }
        }
        let inner_inputs = graph.graphs.iter().skip(1).flat_map(|graph| &graph.inputs);
        let mut varying: HashSet<_> =
            graph.inputs().chain(inner_inputs).map(|it| &*it.name).collect();
        for node in &nodes {
            if node.subgraphs().next().is_some() || operands(node).any(|it| varying.contains(it)) {
                varying.extend(node.outputs.iter().map(String::as_str));
            }
        }
        Self { nodes, constants, live, varying }
    }

    /// Doubles each input's limit in turn, for as long as nothing loses bits.
    fn limits(&self, whole: Vec<(&'a str, Integers)>) -> Result<HashMap<String, f64>, String> {
        let mut inputs: Vec<_> =
            whole.iter().map(|&(name, range)| (name, Integers { largest: 1.0, ..range })).collect();
        self.check(&inputs)?;
        for doublings in 1..=25 {
            for at in 0..inputs.len() {
                let (before, most) = (inputs[at].1.largest, whole[at].1.largest);
                if before == 2_f64.powi(doublings - 1) && before < most {
                    inputs[at].1.largest = if before < EXACT { 2.0 * before } else { most };
                    if self.check(&inputs).is_err() {
                        inputs[at].1.largest = before;
                    }
                }
            }
        }
        let limited =
            inputs.iter().zip(&whole).filter(|(ours, whole)| ours.1.largest < whole.1.largest);
        Ok(limited.map(|((name, range), _)| (name.to_string(), range.largest)).collect())
    }

    fn check(&self, inputs: &[(&'a str, Integers)]) -> Result<(), String> {
        let mut known = self.constants.clone();
        known.extend(inputs.iter().copied());
        let is_live = |node: &&&Node| node.outputs.iter().any(|name| self.live.contains(&**name));
        for node in self.nodes.iter().filter(is_live) {
            let results: Vec<_> =
                (0..node.outputs.len()).map(|slot| self.result(node, slot, &known)).collect();
            let mut used =
                operands(node).filter_map(|name| known.get(name)).chain(results.iter().flatten());
            if !is_among(&node.op, "Cast CastLike Constant Identity")
                && used.any(|integers| integers.loses_bits())
            {
                return Err(node.op.clone());
            }
            let results = node.outputs.iter().zip(results);
            known.extend(results.filter_map(|(name, result)| Some((&**name, result?))));
        }
        Ok(())
    }

    fn result(
        &self,
        node: &Node,
        slot: usize,
        known: &HashMap<&str, Integers>,
    ) -> Option<Integers> {
        let op = node.op.as_str();
        let input = |slot| known.get(node.input(slot)?).copied();
        let is_varying = self.varying.contains(&*node.outputs[slot]);
        let widest = |values: &mut dyn Iterator<Item = Integers>| {
            values.reduce(|a, b| Integers {
                largest: a.largest.max(b.largest),
                is_wide: a.is_wide || b.is_wide,
                are_floats: [a, b].iter().all(|side| side.are_floats || side.largest <= EXACT),
            })
        };
        let all = || operands(node).filter_map(|name| known.get(name).copied());
        if is_among(op, "Shape Size ArgMax ArgMin NonZero")
            || (slot > 0 && is_among(op, "MaxPool TopK"))
        {
            return Some(Integers::new(LENGTH, true));
        }
        if is_among(op, "Cast CastLike") {
            let to = if op == "Cast" { Integers::of_type(node.cast_type()?)? } else { input(1)? };
            let from_floats = Integers {
                largest: if is_varying { f64::INFINITY } else { LENGTH },
                is_wide: true,
                are_floats: true,
            };
            let from = input(0).unwrap_or(from_floats);
            let largest = if op == "Cast" { from.largest.min(to.largest) } else { from.largest };
            return Some(Integers { largest, is_wide: to.is_wide, ..from });
        }
        if is_among(op, "And Or Xor Not IsNaN IsInf Equal Greater GreaterOrEqual Less LessOrEqual")
        {
            return Some(Integers::new(1.0, false));
        }
        if is_among(op, GIVES_NO_INTEGER) {
            return None;
        }
        if let Some(body) = node.subgraphs().next() {
            let from_end = node.outputs.len() - 1 - slot;
            let declared = body.outputs.iter().nth_back(from_end)?;
            // An integer that a loop carries could grow without bound.
            if op != "If" {
                return Integers::of_type(declared.dtype()?);
            }
            let given = node.subgraphs().filter_map(|it| it.outputs.iter().nth_back(from_end));
            return widest(&mut given.filter_map(|output| known.get(&*output.name).copied()));
        }
        if is_among(op, PICKING) || op == "TopK" {
            return input(0);
        }
        let first = if op == "Where" { input(1)? } else { input(0)? };
        if is_among(op, MERGING) && node.attribute("reduction").is_none() {
            return widest(&mut all());
        }
        let sizes = || all().map(|integers| integers.largest);
        let largest = match op {
            _ if !is_varying => sizes().fold(LENGTH, f64::max),
            "Add" | "Sub" | "Sum" | "BitwiseAnd" | "BitwiseOr" | "BitwiseXor" => sizes().sum(),
            "Mul" => sizes().product(),
            "Mod" => input(1)?.largest,
            "CumSum" | "ReduceSum" | "ReduceMean" | "ReduceL1" | "ScatterElements"
            | "ScatterND" => sizes().fold(0.0, f64::max) * LENGTH,
            _ if first.is_wide => f64::INFINITY,
            _ => return None,
        };
        Some(Integers::new(largest, first.is_wide))
    }
}

/// Each subgraph comes before the node that holds it.
fn flatten<'a>(nodes: &'a [Node], all: &mut Vec<&'a Node>) {
    for node in nodes {
        node.subgraphs().for_each(|graph| flatten(&graph.nodes, all));
        all.push(node);
    }
}

/// The inputs whose values the device computes with.
fn operands(node: &Node) -> impl Iterator<Item = &str> {
    let count = match &*node.op {
        op if is_among(op, SHAPE_ONLY) || op == "ConstantOfShape" => 0,
        op if is_among(op, SETTINGS_AFTER_FIRST) || op.starts_with("Reduce") => 1,
        _ => node.inputs.len(),
    };
    let is_setting = |slot| matches!((&*node.op, slot), ("Pad", 1 | 3) | ("Loop", 0));
    (0..count).filter(move |&slot| !is_setting(slot)).filter_map(|slot| node.input(slot))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(name: &str) -> Result<Vec<(String, f64)>, String> {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.cache/fixtures");
        let path = fixtures.join(name).with_extension("onnx");
        let facts = crate::read(std::fs::read(&path).unwrap().into()).unwrap();
        let limits = analyse(&facts, &fixtures).limits?;
        Ok(std::collections::BTreeMap::from_iter(limits).into_iter().collect())
    }

    #[test]
    fn a_limit_leaves_room_for_the_arithmetic_that_follows() {
        assert_eq!(limits("integer_sum"), Ok(vec![("x".into(), EXACT / 2.0)]));
        assert_eq!(limits("shifted_lookup"), Ok(vec![("ids".into(), EXACT / 2.0)]));
        assert_eq!(limits("integer_hash"), Err("Mul".into()));
    }

    #[test]
    fn trained_models_take_every_input_that_they_are_given_in_use() {
        for name in ["ocr_cls", "ocr_det", "ocr_rec"] {
            assert_eq!(limits(name), Ok(Vec::new()));
        }
        let inputs = ["attention_mask", "input_ids", "token_type_ids"];
        assert_eq!(limits("minilm"), Ok(inputs.map(|name| (name.into(), EXACT)).into()));
    }
}
