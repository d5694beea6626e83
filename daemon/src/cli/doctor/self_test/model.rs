//! The self-test's model, `y = relu(x · weights) + x`: a GEMM, and a kernel that has to be compiled.

use pillion_onnx::proto::{Dim, Graph, Model, Node, Opset, Tensor, Value};
use pillion_protocol::DType;
use prost::Message;

pub const INPUT: &str = "x";
pub const OUTPUT: &str = "y";
pub const WIDTH: usize = 256;
pub const ROW_BYTES: usize = WIDTH * size_of::<f32>();

pub fn encode() -> Vec<u8> {
    let weights = Tensor::new(DType::Float32, vec![WIDTH as i64; 2], random_floats(WIDTH * WIDTH));
    let graph = Graph {
        nodes: vec![
            Node::new("MatMul", &[INPUT, "weights"], "product"),
            Node::new("Relu", &["product"], "positive"),
            Node::new("Add", &["positive", INPUT], OUTPUT),
        ],
        initializers: vec![Tensor { name: "weights".into(), ..weights }],
        inputs: vec![rows(INPUT)],
        outputs: vec![rows(OUTPUT)],
        ..Graph::default()
    };
    let opsets = vec![Opset { version: 14, ..Opset::default() }];
    Model { ir_version: 8, graph: Some(graph), opsets, ..Model::default() }.encode_to_vec()
}

/// A new one each time, so that an answer left over from an earlier call is a wrong one.
pub fn random_row() -> Vec<u8> {
    random_floats(WIDTH)
}

/// Eighths from -1 to 1, whose sums of products are exact in any order.
fn random_floats(count: usize) -> Vec<u8> {
    (0..count).flat_map(|_| (f32::from(fastrand::i8(-8..=8)) / 8.0).to_le_bytes()).collect()
}

fn rows(name: &str) -> Value {
    let dims = vec![
        Dim { length: None, name: Some("batch".into()) },
        Dim { length: Some(WIDTH as i64), name: None },
    ];
    Value::of_tensor(name, DType::Float32, dims)
}
