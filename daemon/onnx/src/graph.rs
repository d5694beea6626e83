//! A decoded model with look-ups by name.

use std::collections::HashMap;

use pillion_protocol::DType;

use crate::operators::{is_among, is_random};
use crate::proto;

pub struct Graph<'a> {
    pub main: &'a proto::Graph,
    pub functions: &'a [proto::Function],
    /// The main graph, and every subgraph at any depth.
    pub graphs: Vec<&'a proto::Graph>,
    /// Of all those graphs, and of functions.
    pub nodes: Vec<&'a proto::Node>,
    initializers: HashMap<&'a str, &'a proto::Tensor>,
    /// In the main graph.
    pub producers: HashMap<&'a str, &'a proto::Node>,
}

impl<'a> Graph<'a> {
    pub fn new(main: &'a proto::Graph, functions: &'a [proto::Function]) -> Self {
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

    pub fn is_initializer(&self, name: &str) -> bool {
        self.initializers.contains_key(name) || self.main.sparse_values().any(|it| it.name == name)
    }

    /// Those that a request gives.
    pub fn inputs(&self) -> impl Iterator<Item = &'a proto::Value> {
        self.main.inputs.iter().filter(|input| !self.is_initializer(&input.name))
    }

    /// `None` if it draws no random numbers, "seeded" if a node has a seed of its own, and else
    /// "unseeded".
    pub fn draws(&self) -> Option<&'static str> {
        // Without its input `training_mode`, a dropout passes everything on.
        let may_train = |node: &proto::Node| node.inputs.iter().skip(2).any(|it| !it.is_empty());
        let draws = |node: &&&proto::Node| {
            is_random(&node.op) || (node.op.ends_with("Dropout") && may_train(node))
        };
        let seeds = self.nodes.iter().filter(draws).map(|node| node.attribute("seed").is_some());
        Some(if seeds.max()? { "seeded" } else { "unseeded" })
    }

    pub fn has_half_convolutions(&self) -> bool {
        let convolutions =
            self.nodes.iter().filter(|node| is_among(&node.op, "Conv ConvTranspose"));
        let mut weights = convolutions.filter_map(|node| self.constant(node.inputs.get(1)?));
        weights.any(|weights| weights.dtype() == Some(DType::Float16))
    }

    /// Of all its graphs, but for those whose name is given to several values.
    pub fn constants(&self) -> HashMap<&'a str, &'a proto::Tensor> {
        let mut all = HashMap::new();
        let mut add = |name: &'a str, tensor| {
            _ = all.entry(name).and_modify(|it| *it = None).or_insert(tensor)
        };
        for graph in &self.graphs {
            graph.initializers.iter().for_each(|it| add(&it.name, Some(it)));
            graph.sparse_values().for_each(|it| add(&it.name, None));
            graph.inputs.iter().for_each(|it| add(&it.name, None));
        }
        for &node in &self.nodes {
            let value =
                node.attribute("value").filter(|_| node.is_standard() && node.op == "Constant");
            node.outputs.iter().for_each(|it| add(it, value.and_then(|it| it.tensor.as_deref())));
        }
        all.into_iter().filter_map(|(name, tensor)| Some((name, tensor?))).collect()
    }

    pub fn constant(&self, name: &str) -> Option<&'a proto::Tensor> {
        self.initializers.get(name).copied().or_else(|| {
            let node = self.producers.get(name).filter(|node| node.op == "Constant")?;
            node.attribute("value")?.tensor.as_deref()
        })
    }
}
