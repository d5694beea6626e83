//! What a model would make the real provider do that a capture does not survive.
//!
//! Where the real one goes by which kernels it has, a node's name says so: `stand_in_cpu_node`,
//! `stand_in_host_buffer` or `stand_in_unrecorded`.

use std::collections::HashSet;

use prost::Message;

/// The host reads a condition or a count that the device has made.
const READING_BACK: &str = "If Loop Scan NonZero NonMaxSuppression Compress Unique";
/// The host reads every input of these.
const SIZED_BY_ALL: &str = "Range ConstantOfShape";
/// And all but the first of these, and of the reductions.
const SIZED_BY_REST: &str =
    "Reshape Expand Tile Slice Pad Resize Upsample TopK Split Squeeze Unsqueeze CumSum";
/// The host advances their generator, and gives its state to the kernel by value.
const RANDOM: &str =
    "RandomUniform RandomUniformLike RandomNormal RandomNormalLike Bernoulli Multinomial";

#[derive(Clone, Copy)]
pub struct Hazards {
    /// The host needs values from the device in the middle of a run.
    pub waits: bool,
    /// A run copies from a host buffer, which it then gives back to its allocator.
    pub has_host_buffer: bool,
    /// The host gives a kernel values that differ for each run.
    pub has_unrecorded_work: bool,
}

/// These have as many of onnx.proto's fields as are needed.
#[derive(Message)]
struct Model {
    #[prost(message, required, tag = "7")]
    graph: Graph,
}

#[derive(Message)]
struct Graph {
    #[prost(message, repeated, tag = "1")]
    nodes: Vec<Node>,
    #[prost(message, repeated, tag = "5")]
    weights: Vec<Weight>,
    #[prost(message, repeated, tag = "11")]
    inputs: Vec<Input>,
}

#[derive(Message)]
struct Node {
    #[prost(string, repeated, tag = "1")]
    inputs: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    outputs: Vec<String>,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(string, tag = "4")]
    operator: String,
}

#[derive(Message)]
struct Weight {
    #[prost(string, tag = "8")]
    name: String,
}

#[derive(Message)]
struct Input {
    #[prost(string, tag = "1")]
    name: String,
}

impl Hazards {
    /// A model in another format than ONNX's is taken to wait.
    pub fn of(model: &[u8]) -> Hazards {
        let graph = Model::decode(model).unwrap_or_default().graph;
        let has = |name: &str| graph.nodes.iter().any(|node| node.name == name);
        let is_random = graph.nodes.iter().any(|node| node.is_among(RANDOM));
        Hazards {
            waits: graph.inputs.is_empty() || has("stand_in_cpu_node") || graph.reads_back(),
            has_host_buffer: has("stand_in_host_buffer"),
            has_unrecorded_work: is_random || has("stand_in_unrecorded"),
        }
    }
}

impl Graph {
    /// Shapes, and what is made of them and of weights, are on the host from the start.
    fn reads_back(&self) -> bool {
        let mut on_device: HashSet<_> = self.inputs.iter().map(|input| &input.name).collect();
        self.weights.iter().for_each(|weight| _ = on_device.remove(&weight.name));
        self.nodes.iter().any(|node| {
            let reads_from =
                |first| node.inputs.iter().skip(first).any(|it| on_device.contains(it));
            let is_sized_by_rest =
                node.is_among(SIZED_BY_REST) || node.operator.starts_with("Reduce");
            let reads_back = node.is_among(READING_BACK)
                || node.is_among(SIZED_BY_ALL) && reads_from(0)
                || is_sized_by_rest && reads_from(1);
            if reads_from(0) && !node.is_among("Shape Size") {
                on_device.extend(node.outputs.iter().filter(|name| !name.is_empty()));
            }
            reads_back
        })
    }
}

impl Node {
    fn is_among(&self, operators: &str) -> bool {
        operators.split(' ').any(|operator| operator == self.operator)
    }
}
