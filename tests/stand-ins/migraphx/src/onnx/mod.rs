//! Reads as much of an ONNX file as the stand-in needs. The numbers are fields of onnx.proto.

mod external;
mod operators;
mod wire;

use std::collections::HashSet;

use crate::element::Element;
use crate::error::Result;
use wire::{Message, write_bytes};

pub use external::fold_external_data;
pub use operators::check_operator;

const MODEL_GRAPH: u64 = 7;
const GRAPH_NODE: u64 = 1;
const GRAPH_INITIALIZER: u64 = 5;
const GRAPH_INPUT: u64 = 11;
const GRAPH_OUTPUT: u64 = 12;
const NODE_INPUT: u64 = 1;
const NODE_OUTPUT: u64 = 2;
const NODE_OPERATOR: u64 = 4;
const NODE_ATTRIBUTE: u64 = 5;
const ATTRIBUTE_NAME: u64 = 1;
const ATTRIBUTE_TENSOR: u64 = 5;
const ATTRIBUTE_GRAPH: u64 = 6;
const ATTRIBUTE_INTEGERS: u64 = 8;
const TENSOR_NAME: u64 = 8;
const VALUE_NAME: u64 = 1;
const VALUE_TYPE: u64 = 2;
const TYPE_TENSOR: u64 = 1;
const TENSOR_TYPE_ELEMENT: u64 = 1;
const TENSOR_TYPE_SHAPE: u64 = 2;
const SHAPE_DIMENSION: u64 = 1;
const DIMENSION_VALUE: u64 = 1;

pub struct Graph {
    pub inputs: Vec<Input>,
    pub outputs: Vec<String>,
    pub nodes: Vec<Node>,
    /// Those of subgraphs too.
    pub operators: Vec<String>,
}

pub struct Input {
    pub name: String,
    pub element: Element,
    /// `None` where an axis is symbolic.
    pub dims: Vec<Option<usize>>,
}

pub struct Node {
    pub operator: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub permutation: Option<Vec<usize>>,
    pub has_subgraph: bool,
}

impl Graph {
    pub fn read(model: &[u8]) -> Result<Graph> {
        let graph = Message::read(model)?.message(MODEL_GRAPH)?;
        let names = |field, name| -> Result<Vec<String>> {
            Ok(graph.messages(field)?.iter().map(|value| value.text(name)).collect())
        };
        let weights: HashSet<_> = names(GRAPH_INITIALIZER, TENSOR_NAME)?.into_iter().collect();
        let mut inputs = graph.messages(GRAPH_INPUT)?;
        inputs.retain(|input| !weights.contains(&input.text(VALUE_NAME)));
        let mut operators = Vec::new();
        Ok(Graph {
            inputs: inputs.iter().map(read_input).collect::<Result<_>>()?,
            outputs: names(GRAPH_OUTPUT, VALUE_NAME)?,
            nodes: read_nodes(&graph, &mut operators)?,
            operators,
        })
    }

    pub fn producer(&self, value: &str) -> Option<&Node> {
        self.nodes.iter().find(|node| node.outputs.iter().any(|output| output == value))
    }

    /// The name that a value has once the nodes that do nothing are gone.
    pub fn root<'a>(&'a self, value: &'a str) -> &'a str {
        let mut root = value;
        // Going backwards ends even if the graph has a cycle.
        for node in self.nodes.iter().rev() {
            if matches!(node.operator.as_str(), "Identity" | "Dropout")
                && let ([input, ..], [output, ..]) = (&node.inputs[..], &node.outputs[..])
                && output == root
            {
                root = input;
            }
        }
        root
    }

    pub fn input_index(&self, value: &str) -> Option<usize> {
        self.inputs.iter().position(|input| input.name == value)
    }

    /// The values that the compiler cannot fold, though it knows every shape.
    pub fn variables(&self) -> HashSet<&str> {
        let mut variables: HashSet<_> = self.inputs.iter().map(|input| &*input.name).collect();
        for node in &self.nodes {
            let reads_values = !matches!(node.operator.as_str(), "Shape" | "Size");
            if node.has_subgraph
                || reads_values && node.inputs.iter().any(|input| variables.contains(&**input))
            {
                variables.extend(node.outputs.iter().map(String::as_str));
            }
        }
        variables
    }
}

/// Makes a value inside the graph an output too: a field that comes twice is merged.
pub fn expose(model: &mut Vec<u8>, value: &str) {
    let (mut output, mut graph) = (Vec::new(), Vec::new());
    write_bytes(&mut output, VALUE_NAME, value.as_bytes());
    write_bytes(&mut graph, GRAPH_OUTPUT, &output);
    write_bytes(model, MODEL_GRAPH, &graph);
}

fn read_input(input: &Message) -> Result<Input> {
    let tensor = input.message(VALUE_TYPE)?.message(TYPE_TENSOR)?;
    let mut dims = Vec::new();
    for dimension in tensor.message(TENSOR_TYPE_SHAPE)?.messages(SHAPE_DIMENSION)? {
        let length = dimension.integer(DIMENSION_VALUE)?;
        dims.push((length as i32 > 0).then_some(length as usize));
    }
    let element = Element::from_onnx(tensor.integer(TENSOR_TYPE_ELEMENT)?)?;
    Ok(Input { name: input.text(VALUE_NAME), element, dims })
}

fn read_nodes(graph: &Message, operators: &mut Vec<String>) -> Result<Vec<Node>> {
    let mut nodes = Vec::new();
    for message in graph.messages(GRAPH_NODE)? {
        let mut node = Node {
            operator: message.text(NODE_OPERATOR),
            inputs: message.texts(NODE_INPUT),
            outputs: message.texts(NODE_OUTPUT),
            permutation: None,
            has_subgraph: false,
        };
        operators.push(node.operator.clone());
        for attribute in message.messages(NODE_ATTRIBUTE)? {
            if attribute.text(ATTRIBUTE_NAME) == "perm" {
                let axes = attribute.integers(ATTRIBUTE_INTEGERS)?;
                node.permutation = Some(axes.into_iter().map(|axis| axis as usize).collect());
            }
            for subgraph in attribute.messages(ATTRIBUTE_GRAPH)? {
                node.has_subgraph = true;
                read_nodes(&subgraph, operators)?;
            }
        }
        nodes.push(node);
    }
    Ok(nodes)
}
