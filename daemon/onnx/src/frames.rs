//! Rewrites a model so that one input takes uint8 frames, with their channels last.

use bytes::Bytes;
use pillion_protocol::{Result, fail};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::compose::{self, Attribute, FLOAT32, UINT8};
use super::tags::{
    ATTRIBUTE_GRAPH, ATTRIBUTE_GRAPHS, GRAPH_INPUT, GRAPH_NODE, GRAPH_OUTPUT, GRAPH_VALUE_INFO,
    MODEL_GRAPH, NODE_ATTRIBUTE, NODE_INPUT, VALUE_NAME,
};
use super::wire::{self, Fields, damaged};
use super::{Graph, proto};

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

#[derive(Message)]
struct Imports {
    #[prost(message, repeated, tag = "8")]
    opsets: Vec<Opset>,
}

#[derive(Message)]
struct Opset {
    #[prost(string, tag = "1")]
    domain: String,
    #[prost(int64, tag = "2")]
    version: i64,
}

/// Nodes of which each reads the one before.
struct Chain {
    nodes: Fields,
    last: String,
}

pub fn prepend(bytes: &Bytes, steps: &FrameSteps) -> Result<Bytes> {
    let model = proto::Model::decode(bytes.clone()).map_err(damaged)?;
    let Some(main) = &model.graph else { fail!(ModelError, "not an ONNX file: it has no graph") };
    let name = &*steps.input;
    check_opset(bytes)?;
    check_names(&Graph::new(main, &model.functions), name)?;
    let input = main.inputs.iter().find(|input| input.name == name);
    let tensor = input.and_then(|input| input.kind.as_ref()?.tensor.as_ref());
    let declared = tensor.and_then(|it| Some((it.data_type, &it.shape.as_ref()?.dims[..])));
    let Some((data_type, [rows, a, b, c])) = declared else {
        fail!(ModelError, "the model has no input {name:?} with 4 axes")
    };
    let axes = if steps.layout == AxisOrder::Nchw { [rows, b, c, a] } else { [rows, a, b, c] };
    let frames = frames_port(steps, axes).encode_to_vec();

    let Chain { nodes, last } = Chain::of(steps, data_type, axes[2].length);
    let mut rewrite = |tag, body: Option<Bytes>| match (tag, body) {
        (GRAPH_INPUT, Some(value)) => {
            let is_ours = proto::Value::decode(value).map_err(damaged)?.name == name;
            Ok(is_ours.then(|| Fields::nested(tag, frames.clone())))
        }
        (tag, body) => rename(tag, body, name, &last),
    };
    // A graph may be stored in several parts, and nodes come before those that read them.
    let mut nodes = Some(nodes);
    let mut rewrite_part =
        |part: &Bytes| Ok(nodes.take().unwrap_or_default().then(wire::edit(part, &mut rewrite)?));
    wire::edit_at(bytes, &[MODEL_GRAPH], &mut rewrite_part)?.join()
}

fn check_opset(bytes: &Bytes) -> Result<()> {
    let Imports { opsets } = Message::decode(bytes.clone()).map_err(damaged)?;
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
    let sparse = graph.sparse_initializers.iter().flat_map(|sparse| &sparse.values);
    let stored = graph.initializers.iter().chain(sparse).map(|tensor| &tensor.name);
    let computed = graph.nodes.iter().flat_map(|node| &node.outputs);
    graph.inputs.iter().map(|input| &input.name).chain(stored).chain(computed)
}

/// `axes` are the model's own, in the order of a frame's.
fn frames_port(steps: &FrameSteps, axes: [&proto::Dim; 4]) -> proto::Value {
    let mut dims = axes.map(|dim| proto::Dim { length: dim.length, name: dim.name.clone() });
    if let Some(channels) = steps.channels {
        dims[3] = proto::Dim { length: Some(channels as i64), name: None };
    }
    let shape = Some(proto::Shape { dims: dims.into() });
    let tensor = Some(proto::TensorKind { data_type: UINT8, shape });
    proto::Value { name: steps.input.clone(), kind: Some(proto::Kind { tensor }) }
}

impl Chain {
    /// Values are moved while they are still bytes, and computed with as float32.
    fn of(steps: &FrameSteps, data_type: i32, width: Option<i64>) -> Self {
        let mut chain = Self { nodes: Fields::default(), last: steps.input.clone() };
        let axis = steps.layout.channel_axis();
        if steps.layout == AxisOrder::Nchw {
            let order = Attribute::integers("perm", &[0, 3, 1, 2]);
            chain = chain.then("planes", "Transpose", None, Some(order));
        }
        if steps.swaps_red_and_blue {
            let order: &[i64] = if steps.channels == Some(4) { &[2, 1, 0, 3] } else { &[2, 1, 0] };
            let name = format!("{PREFIX}order");
            chain.nodes = chain.nodes.then(compose::integers(name.clone(), order));
            let axis = Attribute::integer("axis", axis as i64);
            chain = chain.then("swapped", "Gather", Some(name), Some(axis));
        }
        let cast = |to: i32| Some(Attribute::integer("to", to.into()));
        chain = chain.then("floats", "Cast", None, cast(FLOAT32));
        for (op, numbers) in [("Sub", &steps.mean), ("Mul", &steps.scale), ("Div", &steps.std)] {
            let Some(numbers) = numbers else { continue };
            let (name, mut dims) = (format!("{PREFIX}{op}_operand"), vec![1; 4]);
            dims[axis] = numbers.len() as i64;
            // ONNX Runtime would otherwise go pixel by pixel, which is several times slower.
            if steps.layout == AxisOrder::Nhwc && numbers.len() > 1 {
                dims[2] = width.filter(|width| (1..=WIDEST).contains(width)).unwrap_or(1);
            }
            let numbers = numbers.repeat(dims[2] as usize);
            chain.nodes = chain.nodes.then(compose::floats(name.clone(), dims, &numbers));
            chain = chain.then(op, op, Some(name), None);
        }
        if data_type == FLOAT32 {
            chain
        } else {
            chain.then("typed", "Cast", None, cast(data_type))
        }
    }

    fn then(self, label: &str, op: &str, operand: Option<String>, with: Option<Attribute>) -> Self {
        let inputs = std::iter::once(self.last).chain(operand).collect();
        let last = format!("{PREFIX}{label}");
        Self { nodes: self.nodes.then(compose::node(op, inputs, last.clone(), with)), last }
    }
}

/// One field of a graph, with `new` wherever it reads or describes the value `old`.
fn rename(tag: u32, body: Option<Bytes>, old: &str, new: &str) -> Result<Option<Fields>> {
    let swap = |tag, name: Bytes| (name == old).then(|| Fields::nested(tag, new.to_owned()));
    let renamed = match (tag, body) {
        (GRAPH_NODE, Some(node)) => wire::edit(&node, |tag, body| match (tag, body) {
            (NODE_INPUT, Some(name)) => Ok(swap(tag, name)),
            (NODE_ATTRIBUTE, Some(attribute)) => {
                Ok(Some(Fields::nested(tag, rename_in_subgraphs(&attribute, old, new)?)))
            }
            _ => Ok(None),
        })?,
        (GRAPH_OUTPUT | GRAPH_VALUE_INFO, Some(value)) => wire::edit(&value, |tag, body| {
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
        let decoded = proto::Graph::decode(graph.clone()).map_err(damaged)?;
        // A value of its own hides the outer one.
        if defined_in(&decoded).any(|name| name == old) {
            return Ok(None);
        }
        let graph = wire::edit(&graph, |tag, body| rename(tag, body, old, new))?;
        Ok(Some(Fields::nested(tag, graph)))
    })
}
