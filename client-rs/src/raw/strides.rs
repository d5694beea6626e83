//! The copies that make a strided tensor dense, where a driver can only copy evenly spaced runs.

use pillion_memory::Runs;
use pillion_protocol::{Result, fail};

const MOST_COPIES: usize = 4096;
/// The longest step between two runs that a driver takes.
const LONGEST_STEP: usize = i32::MAX as usize;

#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    step: isize,
    dense_step: usize,
}

/// From addresses to offsets in the dense tensor, which must not be empty. `steps` are in bytes.
pub(super) fn plan(
    start: usize,
    element: usize,
    shape: &[usize],
    steps: &[isize],
) -> Result<Vec<Runs>> {
    if steps.len() != shape.len() {
        fail!(InvalidRequest, "expected a stride for each axis of {shape:?}, got {steps:?}");
    }
    // From the innermost, which is the bytes of a run. Axes that continue each other are joined.
    let (mut axes, mut dense_step) = (vec![Axis { len: element, step: 1, dense_step: 1 }], element);
    for (&len, &step) in shape.iter().zip(steps).rev().filter(|&(&len, _)| len > 1) {
        match axes.last_mut() {
            Some(inner) if inner.step.checked_mul(inner.len as isize) == Some(step) => {
                inner.len *= len
            }
            _ => axes.push(Axis { len, step, dense_step }),
        }
        dense_step *= len;
    }
    let mut first = Runs::one(0, start, axes.remove(0).len);
    let suits_a_driver = |axis: &Axis| {
        (first.len as isize..=LONGEST_STEP as isize).contains(&axis.step)
            && axis.dense_step <= LONGEST_STEP
    };
    let longest =
        (0..axes.len()).filter(|&at| suits_a_driver(&axes[at])).max_by_key(|&at| axes[at].len);
    if let Some(Axis { len, step, dense_step }) = longest.map(|at| axes.remove(at)) {
        first = Runs { count: len, from_step: step as usize, to_step: dense_step, ..first };
    }
    if axes.iter().map(|axis| axis.len).product::<usize>() > MOST_COPIES {
        fail!(
            InvalidRequest,
            "shape {shape:?} with strides of {steps:?} bytes takes over {MOST_COPIES} copies; \
             make it contiguous"
        );
    }
    Ok(axes.iter().fold(vec![first], |copies, axis| {
        let moved = |runs: Runs, at: usize| Runs {
            to: runs.to + at * axis.dense_step,
            from: runs.from.wrapping_add_signed(axis.step.wrapping_mul(at as isize)),
            ..runs
        };
        (0..axis.len).flat_map(|at| copies.iter().map(move |&runs| moved(runs, at))).collect()
    }))
}
