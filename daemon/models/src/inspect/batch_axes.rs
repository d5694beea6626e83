//! Tells people of the tensors that do not have their rows on the first axis.

use itertools::Itertools;
use pillion_tensor::signature::{BatchAxis, COMPARED_BYTES, Port, Signature};

/// A streaming model has dozens of states.
const NAMED: usize = 4;

pub fn notes(Signature { inputs, outputs }: &Signature) -> Vec<String> {
    let ports = || inputs.iter().chain(outputs);
    let axes = ports().filter_map(|port| port.batch_axis.get()).filter(|&axis| axis > 0);
    let along = |axis| {
        let own = ports().filter(|port| port.batch_axis == BatchAxis::At(axis));
        format!("axis {axis} of {}", names(own))
    };
    let elsewhere = axes.sorted().dedup().map(along).join(", and on ");
    let mut notes =
        Vec::from_iter((!elsewhere.is_empty()).then(|| format!("its rows lie on {elsewhere}")));

    let unbatched = || inputs.iter().filter(|port| port.batch_axis == BatchAxis::Absent);
    if unbatched().next().is_some() {
        notes
            .push(format!("requests share a batch where they are equal in {}", names(unbatched())));
    }
    let is_small = |port: &Port| {
        let size = port.layout(|_, _| None).and_then(|layout| layout.size().ok());
        size.is_some_and(|size| port.is_compared(size))
    };
    let large = names(unbatched().filter(|port| !is_small(port)));
    let limit = COMPARED_BYTES >> 10;
    notes.extend(
        (!large.is_empty())
            .then(|| format!("a request with over {limit} KiB in {large} runs alone")),
    );
    notes
}

fn names<'a>(mut ports: impl Iterator<Item = &'a Port>) -> String {
    let named = ports.by_ref().take(NAMED).map(|port| format!("{:?}", port.name)).join(", ");
    match ports.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
