//! Made-up ONNX graphs. Their values share a few names, so their nodes are connected.

use pillion_onnx::proto::{
    Attribute, Dim, Entry, Function, Graph, Kind, Model, Node, Opset, Shape, SparseTensor, Tensor,
    TensorKind, Value,
};
use pillion_protocol::fuzzing::Choices;

/// One or more of each kind that the analyses tell apart.
const OPERATORS: &str = "Add ArgMax BatchNormalization Cast CastLike Compress Concat Constant \
    ConstantOfShape Conv CumSum DeformConv Div DynamicQuantizeLinear Equal Gather GatherElements \
    Identity If Loop MatMul MaxPool Mod Mul NonZero OneHot Pad Pow Range ReduceMax ReduceSum \
    Reshape Resize Scan ScatterElements Shape Slice Softmax Split TopK Where function";
const ATTRIBUTES: &str = "axis to value axes value_int value_ints reduction training_mode \
    noop_with_empty_axes";
/// ONNX's numbers for int64, int32, float32, bool, uint8, uint32, uint64, float64 and strings.
const TYPES: [i32; 9] = [7, 6, 1, 9, 2, 12, 13, 11, 8];
const DEEPEST: usize = 2;

pub fn model(choices: &mut Choices<'_>) -> Model {
    let function = |choices: &mut Choices<'_>| Function {
        name: "function".into(),
        inputs: choices.list(2, name),
        outputs: choices.list(2, name),
        nodes: choices.list(2, |choices| node(choices, DEEPEST)),
        defaults: choices.list(1, |choices| attribute(choices, DEEPEST)),
        domain: "other".into(),
        ..Function::default()
    };
    let opsets = vec![Opset { domain: String::new(), version: 17 }];
    let (graph, functions) = (Some(graph(choices, 0)), choices.list(1, function));
    Model { graph, functions, opsets, ..Model::default() }
}

fn graph(choices: &mut Choices<'_>, depth: usize) -> Graph {
    let sparse =
        |choices: &mut Choices<'_>| SparseTensor { values: Some(tensor(choices)), indices: None };
    Graph {
        inputs: choices.list(3, value),
        outputs: choices.list(3, value),
        initializers: choices.list(2, tensor),
        nodes: choices.list(8, |choices| node(choices, depth)),
        sparse_initializers: rarely(choices, sparse).into_iter().collect(),
        ..Graph::default()
    }
}

fn node(choices: &mut Choices<'_>, depth: usize) -> Node {
    let optional = |choices: &mut Choices<'_>| choices.pick(&["a", "b", "c", "d", "e", ""]).into();
    Node {
        op: word(choices, OPERATORS),
        inputs: choices.list(4, optional),
        outputs: choices.list(2, optional),
        attributes: choices.list(2, |choices| attribute(choices, depth)),
        domain: rarely(choices, |_| "other".into()).unwrap_or_default(),
        ..Node::default()
    }
}

fn attribute(choices: &mut Choices<'_>, depth: usize) -> Attribute {
    let name = word(choices, ATTRIBUTES);
    Attribute {
        int: Some(if name == "to" { choices.pick(&TYPES).into() } else { choices.number() }),
        ints: choices.list(2, Choices::number),
        tensor: (name == "value").then(|| tensor(choices).into()),
        graph: rarely(choices, |it| (depth < DEEPEST).then(|| graph(it, depth + 1).into()))
            .flatten(),
        name,
        ..Attribute::default()
    }
}

fn tensor(choices: &mut Choices<'_>) -> Tensor {
    let entry = |choices: &mut Choices<'_>| match choices.pick(&["location", "offset", "length"]) {
        key @ "location" => Entry { key: key.into(), value: word(choices, "w ./w ../w /w w/..") },
        key => Entry { key: key.into(), value: (choices.number() as u64).to_string() },
    };
    let raw = |choices: &mut Choices<'_>| {
        choices.list(4, Choices::number).into_iter().flat_map(i64::to_le_bytes).collect()
    };
    Tensor {
        name: name(choices),
        data_type: choices.pick(&TYPES),
        dims: choices.list(2, Choices::number),
        int64_data: choices.list(2, Choices::number),
        raw_data: rarely(choices, raw),
        external_data: rarely(choices, |choices| choices.list(3, entry)).unwrap_or_default(),
        ..Tensor::default()
    }
}

fn value(choices: &mut Choices<'_>) -> Value {
    let dim = |choices: &mut Choices<'_>| Dim { length: Some(choices.number()), name: None };
    let shape = choices.flag().then(|| Shape { dims: choices.list(3, dim) });
    let tensor = Some(TensorKind { data_type: choices.pick(&TYPES), shape });
    Value { name: name(choices), kind: (choices.below(8) < 7).then_some(Kind { tensor }) }
}

fn name(choices: &mut Choices<'_>) -> String {
    word(choices, "a b c d e")
}

fn word(choices: &mut Choices<'_>, words: &str) -> String {
    choices.pick(&words.split(' ').collect::<Vec<_>>()).to_owned()
}

fn rarely<'a, T>(choices: &mut Choices<'a>, make: impl FnOnce(&mut Choices<'a>) -> T) -> Option<T> {
    (choices.below(8) == 7).then(|| make(choices))
}
