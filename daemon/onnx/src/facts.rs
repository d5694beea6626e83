//! What an ONNX file says about its model, read without an engine.

use std::cell::LazyCell;
use std::collections::HashSet;

use bytes::Bytes;
use pillion_protocol::{Result, fail, limits};
use pillion_tensor::signature::{Axis, Port, Signature};

use crate::graph::Graph;
use crate::scalars::Readers;
use crate::weights::{self, ExternalData};
use crate::{optional, private_tensors, proto, wire};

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
    pub(crate) bytes: Bytes,
    /// The decoded file, whose graph has been moved to `main`.
    pub(crate) model: proto::Model,
    pub(crate) main: proto::Graph,
}

impl Facts {
    pub(crate) fn graph(&self) -> Graph<'_> {
        Graph::new(&self.main, &self.model.functions)
    }
}

pub fn read(bytes: Bytes) -> Result<Facts> {
    if bytes.starts_with(b"version https://git-lfs") {
        fail!(ModelError, "this is a Git LFS pointer, not a model; run `git lfs pull`");
    }
    let mut model: proto::Model = wire::decode(bytes.clone())?;
    let Some(mut main) = model.graph.take() else {
        fail!(ModelError, "not an ONNX file: it has no graph")
    };
    weights::drop_long_lists(&mut main.initializers, &mut main.nodes);
    model.functions.iter_mut().for_each(|it| weights::drop_long_lists(&mut [], &mut it.nodes));
    let graph = Graph::new(&main, &model.functions);

    let (inputs, outputs) =
        (ports(graph.inputs(), "input")?, ports(main.outputs.iter(), "output")?);
    let mut signature = Signature { inputs, outputs };
    let is_passed = |&at: &usize| !graph.producers.contains_key(&*signature.outputs[at].name);
    let passed_through = (0..signature.outputs.len()).filter(is_passed).collect();
    private_tensors::mark(&graph, &mut signature, &passed_through);
    let readers = LazyCell::new(|| Readers::new(&graph));
    for port in signature.inputs.iter_mut().filter(|port| port.shape.as_deref() == Some(&[])) {
        port.may_have_an_axis = readers.only_decides(&port.name);
    }
    optional::mark(&graph, &mut signature)?;
    Ok(Facts {
        signature,
        passed_through,
        operators: graph.nodes.iter().map(|node| node.op.clone()).collect(),
        has_half_convolutions: graph.has_half_convolutions(),
        draws: graph.draws(),
        external: weights::check(&graph)?,
        bytes,
        model,
        main,
    })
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
    let dtype = proto::dtype_of(tensor.data_type);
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
