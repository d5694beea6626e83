//! What an ONNX file says about its model, read without an engine.

mod compose;
mod draws;
pub mod first_axis;
pub mod frames;
pub mod integers;
pub mod labels;
pub mod proto;
pub mod rows;
mod steering;
mod tags;
mod weights;
mod wire;

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use pillion_protocol::{DType, Result, fail, limits};
use pillion_tensor::signature::{Axis, Port, Signature};
use prost::Message;

pub use self::draws::is_random;
pub use self::weights::ExternalData;

pub struct Facts {
    pub signature: Signature,
    pub operators: HashSet<String>,
    /// Whether a convolution has float16 weights.
    pub has_half_convolutions: bool,
    /// The outputs that no node computes, by their place in the signature.
    pub passed_through: HashSet<usize>,
    pub external: ExternalData,
    /// How its random numbers are seeded, if it draws any.
    pub draws: Option<&'static str>,
}

pub fn read(bytes: Bytes) -> Result<Facts> {
    if bytes.starts_with(b"version https://git-lfs") {
        fail!(ModelError, "this is a Git LFS pointer, not a model; run `git lfs pull`");
    }
    let model = proto::Model::decode(bytes).map_err(wire::damaged)?;
    let Some(main) = &model.graph else { fail!(ModelError, "not an ONNX file: it has no graph") };
    let graph = Graph::new(main, &model.functions);

    let inputs = main.inputs.iter().filter(|input| !graph.is_initializer(&input.name));
    let mut signature = Signature {
        inputs: ports(inputs, "input")?,
        outputs: ports(main.outputs.iter(), "output")?,
    };
    let is_passed = |&at: &usize| !graph.producers.contains_key(&*signature.outputs[at].name);
    let passed_through = (0..signature.outputs.len()).filter(is_passed).collect();
    steering::mark(&graph, &mut signature, &passed_through);
    Ok(Facts {
        signature,
        passed_through,
        operators: graph.nodes.iter().map(|node| node.op.clone()).collect(),
        has_half_convolutions: graph.has_half_convolutions(),
        draws: draws::kind(&graph),
        external: weights::check(&graph)?,
    })
}

/// ONNX's numbers for the types that we serve, which ONNX Runtime's API shares.
const TYPE_CODES: [(i32, DType); 14] = [
    (1, DType::Float32),
    (2, DType::UInt8),
    (3, DType::Int8),
    (4, DType::UInt16),
    (5, DType::Int16),
    (6, DType::Int32),
    (7, DType::Int64),
    (8, DType::Bytes),
    (9, DType::Bool),
    (10, DType::Float16),
    (11, DType::Float64),
    (12, DType::UInt32),
    (13, DType::UInt64),
    (16, DType::BFloat16),
];

pub fn dtype_of(code: i32) -> Option<DType> {
    TYPE_CODES.iter().find(|(known, _)| *known == code).map(|&(_, dtype)| dtype)
}

fn ports<'a>(values: impl Iterator<Item = &'a proto::Value>, role: &str) -> Result<Vec<Port>> {
    let mut ports: Vec<Port> = Vec::new();
    for value in values {
        // A graph may list one value twice.
        if ports.iter().all(|port| port.name != value.name) {
            ports.push(port(value, role)?);
        }
        if ports.len() > limits::TENSORS {
            fail!(ModelError, "a model has at most {} {role}s", limits::TENSORS);
        }
    }
    Ok(ports)
}

fn port(value: &proto::Value, role: &str) -> Result<Port> {
    let name = &value.name;
    if name.is_empty() || name.len() > limits::NAME_BYTES || name.contains('\0') {
        fail!(
            ModelError,
            "{role} {name:?}: a name has 1 to {} bytes and no NUL",
            limits::NAME_BYTES
        );
    }
    // An engine works out the type of an output that the file leaves open.
    let Some(kind) = &value.kind else { return Ok(Port::named(name)) };
    let Some(tensor) = &kind.tensor else {
        fail!(
            ModelError,
            "{role} {name:?} is a sequence, map or optional; only tensors are served"
        );
    };
    let dtype = dtype_of(tensor.data_type);
    if dtype.is_none() && tensor.data_type != 0 {
        fail!(
            ModelError,
            "{role} {name:?} has ONNX type {}, which is not served; cast it inside the graph to \
             bool, an integer, a float of 16 bits or more, or a string",
            tensor.data_type
        );
    }
    let axis = |dim: &proto::Dim| match dim.length.map(usize::try_from) {
        Some(Ok(length)) => Axis::Fixed(length),
        _ => Axis::Free(dim.name.clone().filter(|name| !matches!(name.as_str(), "" | "?"))),
    };
    let shape = tensor.shape.as_ref().map(|shape| shape.dims.iter().map(axis).collect::<Vec<_>>());
    if shape.as_ref().is_some_and(|axes| axes.len() > limits::RANK) {
        fail!(ModelError, "{role} {name:?} has more than {} axes", limits::RANK);
    }
    Ok(Port { dtype, shape, ..Port::named(name) })
}

/// A model with look-ups by name.
struct Graph<'a> {
    main: &'a proto::Graph,
    functions: &'a [proto::Function],
    /// The main graph, and every subgraph at any depth.
    graphs: Vec<&'a proto::Graph>,
    /// Of all those graphs, and of functions.
    nodes: Vec<&'a proto::Node>,
    initializers: HashMap<&'a str, &'a proto::Tensor>,
    /// In the main graph.
    producers: HashMap<&'a str, &'a proto::Node>,
}

impl<'a> Graph<'a> {
    fn new(main: &'a proto::Graph, functions: &'a [proto::Function]) -> Self {
        let mut graphs = vec![main];
        let in_functions = functions.iter().flat_map(|function| &function.nodes);
        let mut nodes: Vec<_> = main.nodes.iter().chain(in_functions).collect();
        let mut visited = 0;
        while let Some(&node) = nodes.get(visited) {
            graphs.extend(node.subgraphs());
            nodes.extend(node.subgraphs().flat_map(|graph| &graph.nodes));
            visited += 1;
        }
        let initializers = main.initializers.iter().map(|tensor| (&*tensor.name, tensor)).collect();
        let produced = |node: &'a proto::Node| node.outputs.iter().map(move |name| (&**name, node));
        let producers = main.nodes.iter().flat_map(produced).collect();
        Self { main, functions, graphs, nodes, initializers, producers }
    }

    fn is_initializer(&self, name: &str) -> bool {
        let mut sparse = self.main.sparse_initializers.iter().flat_map(|sparse| &sparse.values);
        self.initializers.contains_key(name) || sparse.any(|values| values.name == name)
    }

    fn has_half_convolutions(&self) -> bool {
        let convolutions =
            self.nodes.iter().filter(|node| is_among(&node.op, "Conv ConvTranspose"));
        let mut weights = convolutions.filter_map(|node| self.constant(node.inputs.get(1)?));
        weights.any(|weights| dtype_of(weights.data_type) == Some(DType::Float16))
    }

    fn constant(&self, name: &str) -> Option<&'a proto::Tensor> {
        self.initializers.get(name).copied().or_else(|| {
            let node = self.producers.get(name).filter(|node| node.op == "Constant")?;
            node.attribute("value")?.tensor.as_ref()
        })
    }
}

/// Whether `op` is one of the words in `list`.
fn is_among(op: &str, list: &str) -> bool {
    list.split_ascii_whitespace().any(|word| word == op)
}

/// Their result depends on their input's shape and not on its values.
const SHAPE_ONLY: &str = "Shape Size";

/// Each element of their result comes from the matching elements of their inputs.
const ELEMENTWISE: &str = "Abs Add And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast \
    CastLike Ceil Clip Cos Div Dropout Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual \
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mod Mul \
    Neg Not Or PRelu Pow Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Sqrt Sub Sum Tanh \
    Where Xor";
