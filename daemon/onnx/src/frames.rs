//! Rewrites a model so that one input takes uint8 frames, with their channels last.

use bytes::Bytes;
use pillion_protocol::{DType, Result, fail};
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::compose::{self, int_attribute, ints_attribute};
use crate::facts::Facts;
use crate::graph::Graph;
use crate::proto::{self, Attribute, code_of, tags::*};
use crate::wire::{self, Fields};

/// How the name of each value that is added starts.
const PREFIX: &str = "pillion_frame_";
/// Before it, arithmetic broadcast by other rules, for which ONNX Runtime has no kernels.
const OLDEST_OPSET: i64 = 7;
/// The longest line that an operand is repeated along.
const WIDEST: i64 = 8192;

/// The order of the axes that the model itself takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AxisOrder {
    #[default]
    Nchw,
    Nhwc,
}

/// What goes in front of the graph. Each list has one number, or one for each channel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FrameSteps {
    pub input: String,
    pub layout: AxisOrder,
    /// `None` leaves their number free.
    pub channels: Option<usize>,
    pub swaps_red_and_blue: bool,
    pub mean: Option<Vec<f32>>,
    pub scale: Option<Vec<f32>>,
    pub std: Option<Vec<f32>>,
}

impl AxisOrder {
    pub fn channel_axis(self) -> usize {
        match self {
            Self::Nchw => 1,
            Self::Nhwc => 3,
        }
    }
}

/// Nodes of which each reads the one before.
struct Chain {
    nodes: Fields,
    last: String,
}

pub fn prepend(facts: &Facts, steps: &FrameSteps) -> Result<Bytes> {
    let name = &*steps.input;
    check_opset(&facts.model.opsets)?;
    check_names(&facts.graph(), name)?;
    let input = facts.main.inputs.iter().find(|input| input.name == name);
    let Some((Some(dtype), Some([rows, a, b, c]))) = input.map(|it| (it.dtype(), it.dims())) else {
        fail!(ModelError, "the model has no input {name:?} with 4 axes")
    };
    let axes = if steps.layout == AxisOrder::Nchw { [rows, b, c, a] } else { [rows, a, b, c] };
    let frames = frames_port(steps, axes).encode_to_vec();

    let Chain { nodes, last } = Chain::of(steps, dtype, axes[2].length);
    let mut rewrite = |tag, body: Option<Bytes>| match (tag, body) {
        (GRAPH_INPUTS, Some(value)) => {
            let is_ours = wire::decode::<proto::Value>(value)?.name == name;
            Ok(is_ours.then(|| Fields::nested(tag, frames.clone())))
        }
        (tag, body) => rename(tag, body, name, &last),
    };
    // A graph may be stored in several parts, and nodes come before those that read them.
    let mut nodes = Some(nodes);
    let mut rewrite_part =
        |part: &Bytes| Ok(nodes.take().unwrap_or_default().then(wire::edit(part, &mut rewrite)?));
    wire::edit_at(&facts.bytes, &[MODEL_GRAPH], &mut rewrite_part)?.join()
}

fn check_opset(opsets: &[proto::Opset]) -> Result<()> {
    let standard = opsets.iter().filter(|opset| proto::is_standard(&opset.domain));
    match standard.map(|opset| opset.version).min() {
        Some(OLDEST_OPSET..) => Ok(()),
        Some(version) => fail!(
            ModelError,
            "the model has opset {version}; convert it to {OLDEST_OPSET} or later, as \
             onnx.version_converter does"
        ),
        None => fail!(ModelError, "the model imports no opset of ONNX's standard operators"),
    }
}

fn check_names(graph: &Graph<'_>, input: &str) -> Result<()> {
    if graph.main.outputs.iter().any(|output| output.name == input) {
        fail!(ModelError, "input {input:?} is also an output, and one name cannot have two types");
    }
    let mut names = graph.graphs.iter().flat_map(|graph| defined_in(graph));
    match names.find(|name| name.starts_with(PREFIX)) {
        Some(name) => fail!(ModelError, "the model has a value {name:?}; {PREFIX}* is reserved"),
        None => Ok(()),
    }
}

fn defined_in(graph: &proto::Graph) -> impl Iterator<Item = &String> {
    let stored = graph.initializers.iter().chain(graph.sparse_values()).map(|tensor| &tensor.name);
    let computed = graph.nodes.iter().flat_map(|node| &node.outputs);
    graph.inputs.iter().map(|input| &input.name).chain(stored).chain(computed)
}

/// `axes` are the model's own, in the order of a frame's.
fn frames_port(steps: &FrameSteps, axes: [&proto::Dim; 4]) -> proto::Value {
    let mut dims = axes.map(Clone::clone);
    if let Some(channels) = steps.channels {
        dims[3] = proto::Dim { length: Some(channels as i64), name: None };
    }
    proto::Value::of_tensor(&steps.input, DType::UInt8, dims.into())
}

impl Chain {
    /// Values are moved while they are still bytes, and computed with as float32.
    fn of(steps: &FrameSteps, dtype: DType, width: Option<i64>) -> Self {
        let mut chain = Self { nodes: Fields::default(), last: steps.input.clone() };
        let axis = steps.layout.channel_axis();
        if steps.layout == AxisOrder::Nchw {
            let order = ints_attribute("perm", &[0, 3, 1, 2]);
            chain = chain.then("planes", "Transpose", None, Some(order));
        }
        if steps.swaps_red_and_blue {
            let order: &[i64] = if steps.channels == Some(4) { &[2, 1, 0, 3] } else { &[2, 1, 0] };
            let name = format!("{PREFIX}order");
            chain.nodes = chain.nodes.then(compose::integers(&name, order));
            let axis = int_attribute("axis", axis as i64);
            chain = chain.then("swapped", "Gather", Some(&name), Some(axis));
        }
        let cast = |to| code_of(to).map(|code| int_attribute("to", code.into()));
        chain = chain.then("floats", "Cast", None, cast(DType::Float32));
        for (op, numbers) in [("Sub", &steps.mean), ("Mul", &steps.scale), ("Div", &steps.std)] {
            let Some(numbers) = numbers else { continue };
            let (name, mut dims) = (format!("{PREFIX}{op}_operand"), vec![1; 4]);
            dims[axis] = numbers.len() as i64;
            // ONNX Runtime would otherwise go pixel by pixel, which is several times slower.
            if steps.layout == AxisOrder::Nhwc && numbers.len() > 1 {
                dims[2] = width.filter(|width| (1..=WIDEST).contains(width)).unwrap_or(1);
            }
            let numbers = numbers.repeat(dims[2] as usize);
            chain.nodes = chain.nodes.then(compose::floats(&name, dims, &numbers));
            chain = chain.then(op, op, Some(&name), None);
        }
        if dtype == DType::Float32 { chain } else { chain.then("typed", "Cast", None, cast(dtype)) }
    }

    fn then(self, label: &str, op: &str, operand: Option<&str>, with: Option<Attribute>) -> Self {
        let inputs: Vec<_> = std::iter::once(&*self.last).chain(operand).collect();
        let last = format!("{PREFIX}{label}");
        Self { nodes: self.nodes.then(compose::node(op, &inputs, &last, with)), last }
    }
}

/// One field of a graph, with `new` wherever it reads or describes the value `old`.
fn rename(tag: u32, body: Option<Bytes>, old: &str, new: &str) -> Result<Option<Fields>> {
    let swap = |tag, name: Bytes| (name == old).then(|| Fields::nested(tag, new.to_owned()));
    let renamed = match (tag, body) {
        (GRAPH_NODES, Some(node)) => wire::edit(&node, |tag, body| match (tag, body) {
            (NODE_INPUTS, Some(name)) => Ok(swap(tag, name)),
            (NODE_ATTRIBUTES, Some(attribute)) => {
                Ok(Some(Fields::nested(tag, rename_in_subgraphs(&attribute, old, new)?)))
            }
            _ => Ok(None),
        })?,
        (GRAPH_OUTPUTS | GRAPH_VALUE_INFO, Some(value)) => wire::edit(&value, |tag, body| {
            Ok(body.filter(|_| tag == VALUE_NAME).and_then(|name| swap(tag, name)))
        })?,
        _ => return Ok(None),
    };
    Ok(Some(Fields::nested(tag, renamed)))
}

/// The decoder has accepted the whole model, which bounds the depth.
fn rename_in_subgraphs(attribute: &Bytes, old: &str, new: &str) -> Result<Fields> {
    wire::edit(attribute, |tag, body| {
        let (ATTRIBUTE_GRAPH | ATTRIBUTE_GRAPHS, Some(graph)) = (tag, body) else {
            return Ok(None);
        };
        // A value of its own hides the outer one.
        if defined_in(&wire::decode(graph.clone())?).any(|name| name == old) {
            return Ok(None);
        }
        let graph = wire::edit(&graph, |tag, body| rename(tag, body, old, new))?;
        Ok(Some(Fields::nested(tag, graph)))
    })
}
