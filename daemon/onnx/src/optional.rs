//! Initializers that a request may override.
//!
//! Each becomes a plain input, so that no analysis and no compiler takes it for a constant. Its
//! value stays in the graph under another name, from where [`crate::read`] gives it to its port.

use bytes::Bytes;
use pillion_protocol::{DType, Result, error, fail, shape};
use pillion_tensor::signature::Signature;
use pillion_tensor::{Layout, LeftOut, Tensor, about};
use prost::Message;

use crate::facts::Facts;
use crate::graph::Graph;
use crate::proto::{self, tags::*};
use crate::wire::{self, Fields};

const PREFIX: &str = "pillion_default_of_";

/// The field of a tensor that nothing else reads.
#[derive(Message)]
struct Doubles {
    #[prost(double, repeated, tag = 10)]
    values: Vec<f64>,
}

pub fn free(facts: &Facts, names: &[String]) -> Result<Bytes> {
    let graph = facts.graph();
    let is_both = |name: &str| {
        graph.constant(name).is_some() && graph.main.inputs.iter().any(|it| it.name == name)
    };
    if let Some(name) = names.iter().find(|name| !is_both(name)) {
        fail!(
            ModelError,
            "input {name:?} can be optional only if the graph has an input and an initializer of \
             that name"
        );
    }
    let mut rename = |tag, body: Option<Bytes>| {
        let Some(body) = body.filter(|_| tag == GRAPH_INITIALIZERS) else { return Ok(None) };
        let tensor: proto::Tensor = wire::decode(body.clone())?;
        if !names.contains(&tensor.name) {
            return Ok(None);
        }
        let raw = raw_values(&tensor, body);
        let raw = raw.map_err(|it| about(format_args!("initializer {:?}", tensor.name), it))?;
        let (name, proto::Tensor { dims, data_type, .. }) =
            (format!("{PREFIX}{}", tensor.name), tensor);
        let kept =
            proto::Tensor { name, dims, data_type, raw_data: Some(raw), ..Default::default() };
        Ok(Some(Fields::nested(tag, kept.encode_to_vec())))
    };
    wire::edit_at(&facts.bytes, &[MODEL_GRAPH], &mut |graph| wire::edit(graph, &mut rename))?.join()
}

/// Gives each input that [`free`] has made its value.
pub fn mark(graph: &Graph<'_>, signature: &mut Signature) -> Result<()> {
    for port in &mut signature.inputs {
        let kept = graph.constant(&format!("{PREFIX}{}", port.name));
        let Some((kept, (dtype, raw))) =
            kept.and_then(|it| Some((it, it.dtype().zip(it.raw_data.as_ref())?)))
        else {
            continue;
        };
        let shape = kept.dims.iter().map(|&axis| shape::to_usize(axis.cast_unsigned())).collect();
        let layout = Layout { dtype, shape };
        let value =
            layout.size().and(port.check(&layout)).and_then(|()| Tensor::from_bytes(layout, raw));
        let unfit = |cause| error!(ModelError, "the initializer of input {:?}: {cause}", port.name);
        port.left_out = Some(LeftOut::Default(value.map_err(|it| unfit(it.message().to_owned()))?));
    }
    Ok(())
}

fn raw_values(tensor: &proto::Tensor, encoded: Bytes) -> Result<Bytes> {
    let size = tensor.dtype().and_then(DType::size).filter(|_| tensor.external_data.is_empty());
    let Some(size) = size else {
        fail!(ModelError, "an optional input's default must be numbers, in the model's own file");
    };
    // At most one of the lists has values, each in the low bytes of its element.
    let floats = tensor.float_data.iter().map(|it| u64::from(it.to_bits()));
    let doubles = wire::decode::<Doubles>(encoded)?.values.into_iter().map(f64::to_bits);
    let narrow = tensor.int32_data.iter().map(|&it| i64::from(it));
    let signed = narrow.chain(tensor.int64_data.iter().copied()).map(i64::cast_unsigned);
    let listed = floats.chain(doubles).chain(signed).chain(tensor.uint64_data.iter().copied());
    let packed = || listed.flat_map(|bits| bits.to_le_bytes().into_iter().take(size)).collect();
    Ok(tensor.raw_data.clone().unwrap_or_else(packed))
}
