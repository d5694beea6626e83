//! What parsing finds out: the fixed shape of each input and output, and where an output comes from.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stand_in_machine::Event;

use crate::element::Element;
use crate::error::{Error, Result, pass};
use crate::onnx::{self, Graph, Node};
use crate::runtime::{Model, Tensor};
use crate::shape::Shape;

#[derive(Clone, Default)]
pub struct OnnxOptions {
    pub input_dims: BTreeMap<String, Vec<usize>>,
    /// 0 stands for 1.
    pub default_dim: usize,
    pub external_data_folder: Option<PathBuf>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Signature {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Output>,
    pub operators: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub element: Element,
    pub dims: Vec<usize>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Output {
    pub port: Port,
    pub origin: Origin,
    /// A `layout` operator asks for it to be row-major.
    pub is_laid_out: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Origin {
    Input(usize),
    Constant(Vec<u8>),
    /// Outputs with the same root are one value.
    Computed {
        root: String,
        view: Option<(View, Port)>,
    },
}

/// A last operator that needs no memory of its own. It comes with its operand.
#[derive(Clone, Serialize, Deserialize)]
pub enum View {
    Reshape,
    Transpose(Option<Vec<usize>>),
    Slice,
    Expand,
    /// Holds the name of the node's first result.
    TopK(String),
}

impl Port {
    pub fn shape(&self) -> Shape {
        Shape::standard(self.element, &self.dims)
    }

    pub fn holding(&self, bytes: Vec<u8>) -> (&str, Tensor) {
        (&self.name, Tensor { element: self.element, dims: self.dims.clone(), bytes })
    }

    fn new(name: &str, element: Element, dims: &[usize]) -> Result<Port> {
        if dims.contains(&0) {
            return Err(Error::new("shape.cpp", "shape", format!("{name} has no elements")));
        }
        Ok(Port { name: name.to_owned(), element, dims: dims.into() })
    }
}

impl Output {
    /// It becomes a value of its own.
    pub fn lay_out(&mut self) {
        self.origin = Origin::Computed { root: format!("layout {}", self.port.name), view: None };
        self.is_laid_out = true;
    }
}

impl Signature {
    pub fn uses(&self, operators: &[&str]) -> bool {
        self.operators.iter().any(|operator| operators.contains(&operator.as_str()))
    }

    /// Whether compiling leaves any kernel.
    pub fn computes(&self) -> bool {
        self.outputs.iter().any(|output| matches!(output.origin, Origin::Computed { .. }))
    }
}

pub fn describe(inputs: &[Port]) -> String {
    let each = inputs.iter().map(|input| format!("{}={:?}", input.name, input.dims));
    each.collect::<Vec<_>>().join(" ")
}

pub fn parse(file: &[u8], options: &OnnxOptions) -> Result<(Signature, Arc<Model>)> {
    let graph = Graph::read(file)?;
    let inputs = graph.inputs.iter().map(|input| fix_shape(input, options));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    pass(Event::new("parse").detail(describe(&inputs)))?;
    graph.operators.iter().try_for_each(|operator| onnx::check_operator(operator))?;

    let folder = options.external_data_folder.as_deref().unwrap_or(".".as_ref());
    let mut bytes = onnx::fold_external_data(file, folder)?;
    let mut wanted: Vec<&str> = graph.outputs.iter().map(String::as_str).collect();
    for output in &graph.outputs {
        if let Some((_, operand)) = view(&graph, output)
            && !wanted.contains(&operand)
        {
            onnx::expose(&mut bytes, operand);
            wanted.push(operand);
        }
    }
    wanted.sort();
    wanted.dedup();
    let model = Model::share(bytes);
    let samples: BTreeMap<_, _> =
        wanted.iter().copied().zip(sample(&model, &inputs, &wanted)?).collect();

    let port = |name: &str| Port::new(name, samples[name].element, &samples[name].dims);
    let variables = graph.variables();
    let mut outputs = Vec::new();
    for name in &graph.outputs {
        let root = graph.root(name);
        let origin = if let Some(index) = graph.input_index(root) {
            Origin::Input(index)
        } else if !variables.contains(root) {
            Origin::Constant(samples[name.as_str()].bytes.clone())
        } else if let Some((view, operand)) = view(&graph, name) {
            Origin::Computed { root: root.to_owned(), view: Some((view, port(operand)?)) }
        } else {
            Origin::Computed { root: root.to_owned(), view: None }
        };
        outputs.push(Output { port: port(name)?, origin, is_laid_out: false });
    }
    let mut operators = graph.operators.clone();
    operators.sort();
    operators.dedup();
    Ok((Signature { inputs, outputs, operators }, model))
}

fn fix_shape(input: &onnx::Input, options: &OnnxOptions) -> Result<Port> {
    let declared = input.dims.iter().map(|dim| dim.unwrap_or(options.default_dim.max(1)));
    let dims = options.input_dims.get(&input.name).cloned().unwrap_or_else(|| declared.collect());
    Port::new(&input.name, input.element, &dims)
}

fn view<'a>(graph: &'a Graph, output: &'a str) -> Option<(View, &'a str)> {
    let Node { operator, inputs, outputs, permutation, .. } = graph.producer(graph.root(output))?;
    let view = match operator.as_str() {
        "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" => View::Reshape,
        "Transpose" => View::Transpose(permutation.clone()),
        "Slice" => View::Slice,
        "Expand" => View::Expand,
        "TopK" => View::TopK(outputs[0].clone()),
        _ => return None,
    };
    Some((view, graph.root(inputs.first()?)))
}

/// One run gives the shapes. Ones suit divisors and masks; zeros suit a table with a single row.
fn sample(model: &Model, inputs: &[Port], outputs: &[&str]) -> Result<Vec<Tensor>> {
    let run = |value: fn(Element) -> Vec<u8>| {
        let filled = |input: &Port| value(input.element).repeat(input.shape().elements());
        let feeds: Vec<_> = inputs.iter().map(|input| input.holding(filled(input))).collect();
        model.run(&feeds, outputs)
    };
    run(Element::one).or_else(|_| run(|element| vec![0; element.size()]))
}
