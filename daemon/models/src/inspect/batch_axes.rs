//! Tells people of the tensors that do not have their rows on the first axis.

use itertools::Itertools;
use pillion_tensor::signature::{BatchAxis, COMPARED_BYTES, Port, Signature};

/// A streaming model has dozens of states.
const NAMED: usize = 4;

pub fn describe(signature: &Signature) -> Vec<String> {
    let ports = || signature.inputs.iter().chain(&signature.outputs);
    let axes = ports().filter_map(|port| port.batch_axis.get()).filter(|&axis| axis > 0);
    let along = |axis| {
        let own = names(ports().filter(|port| port.batch_axis == BatchAxis::At(axis)))?;
        Some(format!("its rows lie on axis {axis} of {own}"))
    };
    let equal = names(unbatched(signature))
        .map(|inputs| format!("requests share a batch where they are equal in {inputs}"));
    axes.sorted().dedup().filter_map(along).chain(equal).collect()
}

/// Present if some requests may be too large to compare.
pub fn note(signature: &Signature) -> Option<String> {
    let is_small = |port: &Port| {
        let size = port.layout(|_, _| None).and_then(|layout| layout.size().ok());
        size.is_some_and(|size| port.is_compared(size))
    };
    let large = names(unbatched(signature).filter(|port| !is_small(port)))?;
    Some(format!("a request with over {} KiB in {large} runs alone", COMPARED_BYTES >> 10))
}

fn unbatched(signature: &Signature) -> impl Iterator<Item = &Port> {
    signature.inputs.iter().filter(|port| port.batch_axis == BatchAxis::Absent)
}

fn names<'a>(mut ports: impl Iterator<Item = &'a Port>) -> Option<String> {
    let named = ports.by_ref().take(NAMED).map(|port| format!("{:?}", port.name)).join(", ");
    match ports.count() {
        0 => Some(named).filter(|named| !named.is_empty()),
        more => Some(format!("{named} and {more} more")),
    }
}
