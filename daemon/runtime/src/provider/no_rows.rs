//! The answer to a request of no rows, which many functions would fail on.

use pillion_protocol::{BatchReason, DType, Result, Stats};
use pillion_tensor::signature::Port;
use pillion_tensor::{Layout, Tensor};

use crate::request::{Asked, Request};

pub(super) fn is_empty(request: &Request) -> bool {
    request.rows() == Some(0) && request.inputs.iter().all(|input| input.layout.rows() == Some(0))
}

/// A `model.py` offers outputs of any shape, and its configuration states them.
pub(super) fn answer(request: &Request, stated: &[Port]) -> Result<()> {
    let output = |asked: &Asked| {
        let offered = &request.signature.outputs[asked.index];
        let port = stated.iter().find(|port| port.name == offered.name).unwrap_or(offered);
        let fits = |layout: &Layout| layout.rows() == Some(0) && offered.accepts(layout);
        let expected = asked.expected.clone().filter(fits);
        Tensor::from_bytes(expected.unwrap_or_else(|| layout(port, &request.inputs)), &[])
    };
    let outputs = request.outputs.iter().map(output).collect::<Result<Vec<_>>>()?;
    request.deliver_all(&outputs)?;
    let mut stats = Stats::default();
    stats.batch_reason = BatchReason::Empty;
    request.record_whole(stats, 0.0, Vec::new());
    Ok(())
}

/// Only the function knows its free axes. Those of an input of the same rank are right for any
/// that works element by element, and no length gives the output an element.
fn layout(port: &Port, inputs: &[Tensor]) -> Layout {
    let rank = port.shape.as_ref().map(Vec::len);
    let like = inputs.iter().map(|input| &input.layout.shape).find(|it| Some(it.len()) == rank);
    let of_any_rank =
        || Layout { dtype: port.dtype.unwrap_or(DType::Float32), shape: [0][..].into() };
    port.layout(|axis, _| Some(like.map_or(0, |shape| shape[axis]))).unwrap_or_else(of_any_rank)
}
