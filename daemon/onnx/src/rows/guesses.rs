//! Where the inputs may have their rows. Any guess that the proof bears out is as right as another.

use itertools::Itertools;
use pillion_tensor::signature::{Axis, BatchAxis, Port};

/// Each costs a walk through the graph.
const MOST_GUESSES: usize = 48;

/// One axis for each input, the likeliest first. In each, some input has rows.
pub fn all(inputs: &[Port]) -> Vec<Vec<BatchAxis>> {
    let likeliest = likeliest(inputs);
    let by_name = |name| {
        let is_it = |axis: &Axis| matches!(axis, Axis::Free(Some(own)) if own == name);
        let named = |port: &Port| Some(BatchAxis::At(port.shape.as_ref()?.iter().position(is_it)?));
        let (own, others) = (inputs.iter().map(named), likeliest.iter().copied());
        [
            own.clone().zip(others).map(|(own, other)| own.unwrap_or(other)).collect(),
            own.map(|own| own.unwrap_or(BatchAxis::Absent)).collect(),
        ]
    };
    let axes = inputs.iter().flat_map(|port| port.shape.iter().flatten());
    let names =
        axes.filter_map(|axis| if let Axis::Free(name) = axis { name.as_ref() } else { None });
    let named = names.unique().take(MOST_GUESSES / 4).flat_map(by_name);

    // A table tends to come after the data.
    let moves = |(at, port)| free_axes(port).skip(1).map(move |axis| (at, axis));
    let with_rows = likeliest.iter().positions(|axis| *axis != BatchAxis::Absent).rev();
    let changes = inputs.iter().enumerate().flat_map(moves);
    let changes = changes.chain(with_rows.map(|at| (at, BatchAxis::Absent)));
    let changes = changes.take(MOST_GUESSES).collect_vec();
    let changed = (1..=3).flat_map(|count| changes.iter().combinations(count)).map(|changes| {
        let mut guess = likeliest.clone();
        changes.into_iter().for_each(|&(at, axis)| guess[at] = axis);
        guess
    });
    let all = std::iter::once(likeliest.clone()).chain(named).chain(changed);
    let has_rows = |guess: &Vec<_>| guess.iter().any(|axis| *axis != BatchAxis::Absent);
    all.filter(has_rows).unique().take(MOST_GUESSES).collect()
}

/// The first free axis of each.
pub fn likeliest(ports: &[Port]) -> Vec<BatchAxis> {
    ports.iter().map(|port| free_axes(port).next().unwrap_or(BatchAxis::Absent)).collect()
}

fn free_axes(port: &Port) -> impl Iterator<Item = BatchAxis> {
    port.shape.iter().flatten().positions(|axis| matches!(axis, Axis::Free(_))).map(BatchAxis::At)
}
