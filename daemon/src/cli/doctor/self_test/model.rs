//! The self-test's model, `y = relu(x · weights) + x`: a GEMM, and a kernel that has to be compiled.

use pillion_onnx::proto::{Dim, Graph, Kind, Node, Shape, Tensor, TensorKind, Value};
use prost::Message;

pub const INPUT: &str = "x";
pub const OUTPUT: &str = "y";
pub const WIDTH: usize = 256;
pub const ROW_BYTES: usize = WIDTH * size_of::<f32>();
const ONNX_FLOAT: i32 = 1;

/// The fields that a writer must set, which our reader skips.
#[derive(Message)]
struct File {
    #[prost(int64, tag = "1")]
    ir_version: i64,
    #[prost(message, optional, tag = "7")]
    graph: Option<Graph>,
    #[prost(message, optional, tag = "8")]
    operator_set: Option<OperatorSet>,
}

#[derive(Message)]
struct OperatorSet {
    #[prost(int64, tag = "2")]
    version: i64,
}

pub fn encode() -> Vec<u8> {
    let weights = Tensor {
        name: "weights".into(),
        dims: vec![WIDTH as i64; 2],
        data_type: ONNX_FLOAT,
        raw_data: Some(random_floats(WIDTH * WIDTH).into()),
        ..Tensor::default()
    };
    let graph = Graph {
        nodes: vec![
            node("MatMul", &[INPUT, "weights"], "product"),
            node("Relu", &["product"], "positive"),
            node("Add", &["positive", INPUT], OUTPUT),
        ],
        initializers: vec![weights],
        inputs: vec![rows(INPUT)],
        outputs: vec![rows(OUTPUT)],
        ..Graph::default()
    };
    let operator_set = Some(OperatorSet { version: 14 });
    File { ir_version: 8, graph: Some(graph), operator_set }.encode_to_vec()
}

/// A new one each time, so that an answer left over from an earlier call is a wrong one.
pub fn random_row() -> Vec<u8> {
    random_floats(WIDTH)
}

/// Eighths from -1 to 1, whose sums of products are exact in any order.
fn random_floats(count: usize) -> Vec<u8> {
    (0..count).flat_map(|_| (f32::from(fastrand::i8(-8..=8)) / 8.0).to_le_bytes()).collect()
}

fn node(op: &str, inputs: &[&str], output: &str) -> Node {
    let inputs = inputs.iter().map(|&name| name.into()).collect();
    Node { op: op.into(), inputs, outputs: vec![output.into()], ..Node::default() }
}

fn rows(name: &str) -> Value {
    let dims = vec![
        Dim { length: None, name: Some("batch".into()) },
        Dim { length: Some(WIDTH as i64), name: None },
    ];
    let tensor = TensorKind { data_type: ONNX_FLOAT, shape: Some(Shape { dims }) };
    Value { name: name.into(), kind: Some(Kind { tensor: Some(tensor) }) }
}
