//! What is known of a graph's values without running it: their types, and which are constants.

use std::collections::HashMap;

use pillion_protocol::DType;
use pillion_tensor::values::{decode, is_float};

use crate::facts::Facts;
use crate::graph::Graph;
use crate::operators::{ELEMENTWISE, is_among};
use crate::proto::{self, Node, dtype_of, is_standard};
use crate::wire;

const GIVES_BOOL: &str = "And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor";
const GIVES_INT64: &str = "ArgMax ArgMin NonMaxSuppression NonZero Shape Size";
/// Their first result has their first input's type, as that of the elementwise ones has.
const KEEPS_TYPE: &str = "AveragePool BatchNormalization Compress Concat Conv ConvTranspose CumSum \
    DepthToSpace Dropout Einsum Expand Flatten GRU Gather GatherElements GatherND Gemm \
    GlobalAveragePool GlobalMaxPool GridSample GroupNormalization Hardmax Identity \
    InstanceNormalization LRN LSTM LayerNormalization LogSoftmax LpNormalization MatMul MaxPool Pad \
    RNN Range Reshape Resize RoiAlign ScatterElements ScatterND Slice Softmax SpaceToDepth Split \
    Squeeze Tile TopK Transpose Trilu Unsqueeze Upsample";

pub struct Values<'a> {
    /// That of the standard operators.
    pub opset: i64,
    pub(crate) graph: Graph<'a>,
    /// `None` for a name that two subgraphs give different types.
    types: HashMap<String, Option<DType>>,
}

impl<'a> Values<'a> {
    pub fn new(facts: &'a Facts) -> Self {
        let standard = facts.model.opsets.iter().find(|it| is_standard(&it.domain));
        let opset = standard.map_or(0, |it| it.version);
        let mut values = Self { opset, graph: facts.graph(), types: HashMap::new() };
        values.follow(&facts.main);
        values
    }

    pub fn dtype(&self, name: &str) -> Option<DType> {
        *self.types.get(name)?
    }

    /// Only those of the main graph are found.
    pub fn constant(&self, name: &str) -> Option<&'a proto::Tensor> {
        self.graph.constant(name)
    }

    /// Of the main graph.
    pub fn producer(&self, name: &str) -> Option<&'a Node> {
        self.graph.producers.get(name).copied()
    }

    /// The value, if it is one stored float, or a cast of one.
    pub fn float(&self, name: &str) -> Option<f64> {
        let cast = self.producer(name).filter(|node| is_among(&node.op, "Cast CastLike"));
        let name = cast.and_then(|node| node.input(0)).unwrap_or(name);
        let Some(tensor) = self.constant(name) else {
            return Some(self.producer(name)?.attribute("value_float")?.float.into());
        };
        let dtype = tensor.dtype().filter(|&dtype| is_float(dtype))?;
        let is_one = tensor.dims.iter().all(|&length| length == 1);
        match tensor.raw_data.as_ref().filter(|_| is_one) {
            Some(raw) => decode(dtype, raw).first().copied(),
            None => tensor.float_data.first().filter(|_| is_one).map(|&it| it.into()),
        }
    }

    /// Those of all graphs and functions.
    pub fn nodes(&self) -> &[&'a Node] {
        &self.graph.nodes
    }

    pub fn is_output(&self, name: &str) -> bool {
        self.graph.main.outputs.iter().any(|output| output.name == name)
    }

    /// Whether the file itself defines the node's operator.
    pub fn is_function(&self, node: &Node) -> bool {
        self.graph.functions.iter().any(|it| it.name == node.op && it.domain == node.domain)
    }

    /// Whether any value is known to be of this type.
    pub fn has(&self, dtype: DType) -> bool {
        self.types.values().any(|&known| known == Some(dtype))
    }

    fn follow(&mut self, graph: &proto::Graph) {
        let noted = graph.value_info.iter().filter_map(|it| wire::decode(it.clone()).ok());
        for value in noted.chain(graph.inputs.iter().chain(&graph.outputs).cloned()) {
            let value: proto::Value = value;
            self.note(&value.name, value.dtype());
        }
        graph.initializers.iter().for_each(|tensor| self.note(&tensor.name, tensor.dtype()));
        for node in &graph.nodes {
            node.subgraphs().for_each(|graph| self.follow(graph));
            for (slot, name) in node.outputs.iter().enumerate() {
                self.note(name, self.result(node, slot));
            }
        }
    }

    fn note(&mut self, name: &str, dtype: Option<DType>) {
        if dtype.is_some() {
            let known = self.types.entry(name.into()).or_insert(dtype);
            *known = known.filter(|_| *known == dtype);
        }
    }

    fn result(&self, node: &Node, slot: usize) -> Option<DType> {
        let input = |slot| self.dtype(node.input(slot)?);
        let value = || node.attribute("value").and_then(|it| it.tensor.as_deref());
        match (&*node.op, slot) {
            _ if !node.is_standard() => None,
            ("Cast", _) => node.cast_type(),
            ("Constant", _) => match &*node.attributes.first()?.name {
                "value_float" | "value_floats" => Some(DType::Float32),
                "value_int" | "value_ints" => Some(DType::Int64),
                _ => value()?.dtype(),
            },
            ("ConstantOfShape", _) => value().map_or(Some(DType::Float32), proto::Tensor::dtype),
            ("QuantizeLinear" | "DequantizeLinear", _) if node.int("output_dtype") > Some(0) => {
                dtype_of(node.int("output_dtype")?.try_into().ok()?)
            }
            ("QuantizeLinear", _) if node.input(2).is_none() => Some(DType::UInt8),
            ("OneHot" | "QuantizeLinear", _) => input(2),
            ("CastLike" | "DequantizeLinear" | "Where", _) => input(1),
            ("ConvInteger" | "MatMulInteger", _) => Some(DType::Int32),
            ("DynamicQuantizeLinear", 1) => Some(DType::Float32),
            ("DynamicQuantizeLinear", _) => Some(DType::UInt8),
            ("MaxPool" | "TopK", 1) => Some(DType::Int64),
            ("GRU" | "LSTM" | "RNN" | "Split", _) => input(0),
            (op, _) if is_among(op, GIVES_BOOL) => Some(DType::Bool),
            (op, _) if is_among(op, GIVES_INT64) => Some(DType::Int64),
            (op, 0) if is_among(op, KEEPS_TYPE) || is_among(op, ELEMENTWISE) => input(0),
            (op, 0) if op.starts_with("Reduce") => input(0),
            _ => {
                let from_end = node.outputs.len() - 1 - slot;
                self.dtype(&node.subgraphs().next()?.outputs.iter().nth_back(from_end)?.name)
            }
        }
    }
}
