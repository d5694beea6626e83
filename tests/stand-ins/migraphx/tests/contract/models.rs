//! The shared models, and tiny ones written here.

use std::fs;

use crate::process::repository;

pub fn path(name: &str) -> String {
    format!("{}/.cache/fixtures/{name}.onnx", repository().display())
}

pub fn fixture(name: &str) -> Vec<u8> {
    fs::read(path(name)).expect("run `make .cache/fixtures/.made`")
}

fn field(number: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let mut field = vec![number << 3 | 2];
    prost::encode_length_delimiter(payload.as_ref().len(), &mut field).unwrap();
    [&field, payload.as_ref()].concat()
}

/// A graph with the float input `x`, and the constants `one` and `three`, each an int64 in a list.
/// A node is written as `Operator inputs > outputs`.
pub fn graph(x_dims: &[u8], nodes: &[&str], outputs: &str) -> Vec<u8> {
    let names = |number, names: &str| -> Vec<u8> {
        names.split(' ').flat_map(|name| field(number, name)).collect()
    };
    let mut graph = field(2, "graph");
    for node in nodes {
        let (operator, values) = node.split_once(' ').unwrap();
        let (inputs, outputs) = values.split_once(" > ").unwrap();
        graph.extend(field(1, [names(1, inputs), names(2, outputs), field(4, operator)].concat()));
    }
    for (name, value) in [("one", 1), ("three", 3)] {
        graph.extend(field(5, [vec![8, 1, 16, 7], field(7, [value]), field(8, name)].concat()));
    }
    let dims: Vec<_> = x_dims.iter().flat_map(|&length| field(1, [8, length])).collect();
    let kind = field(1, [vec![8, 1], field(2, dims)].concat());
    graph.extend(field(11, [field(1, "x"), field(2, kind)].concat()));
    graph.extend(outputs.split(' ').flat_map(|name| field(12, field(1, name))));
    // IR version 8 and opset 17.
    [vec![8, 8], field(8, [16, 17]), field(7, graph)].concat()
}
