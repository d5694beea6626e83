//! A model whose weights have become further inputs. It has the model's types, shapes and metadata,
//! takes little memory, and cannot be run by mistake.

use std::collections::BTreeSet;

use prost::encoding::{WireType, decode_varint};

use super::proto::*;

/// Smaller tensors stay, since shapes are inferred from their values.
const WEIGHT_BYTES: usize = 4096;
const DEEPEST_SUBGRAPH: usize = 32;
/// Before this IR version, initializers had to be listed as inputs, and could not be overridden.
const OVERRIDABLE_SINCE: u64 = 4;

#[derive(Default)]
pub struct Skeleton {
    pub model: Vec<u8>,
    /// How many inputs it has after the model's own.
    pub weights: usize,
    /// Whether the model lets a run override any of those.
    pub lacks_overridable_weights: bool,
    /// Those inputs, as fields of the main graph.
    inputs: Vec<u8>,
}

impl Skeleton {
    /// `None` unless it is an ONNX model.
    pub fn of(model: &[u8]) -> Option<Self> {
        let (mut skeleton, mut ir_version, mut graphs) = (Self::default(), 0, 0);
        for field in fields(model) {
            let field = field?;
            if field.number == MODEL_GRAPH {
                let graph = [skeleton.graph(field.bytes, 0)?, skeleton.inputs.clone()].concat();
                skeleton.model.extend(message(MODEL_GRAPH, &graph));
                graphs += 1;
            } else {
                ir_version =
                    if field.number == MODEL_IR_VERSION { field.value } else { ir_version };
                skeleton.model.extend(field.encoded);
            }
        }
        skeleton.lacks_overridable_weights &= ir_version >= OVERRIDABLE_SINCE;
        (graphs == 1).then_some(skeleton)
    }

    fn graph(&mut self, graph: &[u8], depth: usize) -> Option<Vec<u8>> {
        let all =
            fields(graph).collect::<Option<Vec<_>>>().filter(|_| depth <= DEEPEST_SUBGRAPH)?;
        let (mut kept, mut moved) = (Vec::new(), BTreeSet::new());
        // First, so that the nodes which take their place come before their users.
        for field in all.iter().filter(|field| field.number == GRAPH_INITIALIZER) {
            if is_weight(field.bytes) {
                let name = find(field.bytes, TENSOR_NAME)?;
                kept.extend(self.move_out(name, field.bytes, depth)?);
                moved.insert(name);
            } else {
                kept.extend(field.encoded);
            }
        }
        for field in &all {
            match field.number {
                GRAPH_INITIALIZER => {}
                GRAPH_INPUT if moved.contains(find(field.bytes, VALUE_NAME)?) => {
                    self.lacks_overridable_weights |= depth == 0;
                }
                GRAPH_NODE => kept.extend(self.node(field.bytes, depth)?),
                _ => kept.extend(field.encoded),
            }
        }
        Some(kept)
    }

    /// Gives what takes its place in its graph.
    fn node(&mut self, node: &[u8], depth: usize) -> Option<Vec<u8>> {
        let is_constant = find(node, NODE_OP_TYPE) == Some(b"Constant");
        let value = find(node, NODE_ATTRIBUTE).and_then(|value| find(value, ATTRIBUTE_TENSOR));
        if let Some(weight) = value.filter(|value| is_constant && is_weight(value)) {
            return self.move_out(find(node, NODE_OUTPUT)?, weight, depth);
        }
        let node = rewrite(node, NODE_ATTRIBUTE, |attribute| {
            rewrite(attribute, ATTRIBUTE_GRAPH, |subgraph| self.graph(subgraph, depth + 1))
        });
        Some(message(GRAPH_NODE, &node?))
    }

    /// Makes a weight an input of the main graph. A subgraph's gets a new name there, as another
    /// may have the same, and this gives the node that renames it.
    fn move_out(&mut self, name: &[u8], weight: &[u8], depth: usize) -> Option<Vec<u8>> {
        let (mut shape, mut element) = (Vec::new(), 0);
        let mut add_axis = |length| shape.extend(message(SHAPE_DIM, &number(DIM_VALUE, length)));
        for field in fields(weight) {
            let Field { number, wire_type, value, mut bytes, .. } = field?;
            match (number, wire_type) {
                (TENSOR_DATA_TYPE, _) => element = value,
                (TENSOR_DIMS, WireType::Varint) => add_axis(value),
                (TENSOR_DIMS, _) => {
                    while !bytes.is_empty() {
                        add_axis(decode_varint(&mut bytes).ok()?);
                    }
                }
                _ => {}
            }
        }
        let tensor = [number(TYPE_ELEMENT, element), message(TYPE_SHAPE, &shape)].concat();
        self.weights += 1;
        if depth == 0 {
            self.inputs.extend(port(GRAPH_INPUT, name, &tensor));
            return Some(Vec::new());
        }
        let outer = format!("pillion/weight/{}", self.weights);
        self.inputs.extend(port(GRAPH_INPUT, outer.as_bytes(), &tensor));
        Some(identity(outer.as_bytes(), name))
    }
}

/// A model of one `Identity`.
pub fn empty_model() -> Vec<u8> {
    let (floats, opset) = (number(TYPE_ELEMENT, 1), number(OPSET_VERSION, 13));
    let ports = [port(GRAPH_INPUT, b"x", &floats), port(GRAPH_OUTPUT, b"y", &floats)];
    let graph = [identity(b"x", b"y"), ports.concat()].concat();
    [number(MODEL_IR_VERSION, 7), message(MODEL_OPSET, &opset), message(MODEL_GRAPH, &graph)]
        .concat()
}

fn is_weight(tensor: &[u8]) -> bool {
    tensor.len() > WEIGHT_BYTES || find(tensor, TENSOR_EXTERNAL_DATA).is_some()
}

fn port(field: u32, name: &[u8], tensor_type: &[u8]) -> Vec<u8> {
    let kind = message(VALUE_TYPE, &message(TYPE_TENSOR, tensor_type));
    message(field, &[message(VALUE_NAME, name), kind].concat())
}

fn identity(input: &[u8], output: &[u8]) -> Vec<u8> {
    let parts = [(NODE_INPUT, input), (NODE_OUTPUT, output), (NODE_OP_TYPE, b"Identity")];
    message(GRAPH_NODE, &parts.map(|(field, text)| message(field, text)).concat())
}
