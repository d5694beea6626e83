//! The two-dimensional copies that put a strided tensor in row-major order.

use pillion_memory::Runs;

/// Each is a launch, or a node of a graph.
const MOST_COPIES: usize = 1024;

#[derive(Clone, Copy)]
struct Axis {
    length: usize,
    /// In bytes.
    to_step: usize,
    from_step: usize,
}

/// `strides` count elements of `element` bytes. `None` if it would take too many copies.
pub fn copies(lengths: &[usize], strides: &[usize], element: usize) -> Option<Vec<Runs>> {
    let (mut len, mut to_step, mut axes) = (element, element, Vec::<Axis>::new());
    for (&length, &stride) in lengths.iter().zip(strides).rev().filter(|axis| *axis.0 != 1) {
        let from_step = stride * element;
        match axes.last_mut() {
            None if from_step == len => len *= length,
            Some(inner) if from_step == inner.from_step * inner.length => inner.length *= length,
            _ => axes.push(Axis { length, to_step, from_step }),
        }
        to_step *= length;
    }
    // A driver takes no rows that overlap, as those of a broadcast do.
    let apart = (0..axes.len()).filter(|&at| axes[at].from_step >= len);
    let mut first = Runs::one(0, 0, len);
    if let Some(longest) = apart.max_by_key(|&at| axes[at].length) {
        let Axis { length: count, to_step, from_step } = axes.remove(longest);
        first = Runs { count, to_step, from_step, ..first };
    }
    let repeat = |copies: Vec<Runs>, axis: &Axis| {
        let shifted = |index: usize| {
            let (to, from) = (index * axis.to_step, index * axis.from_step);
            copies.iter().map(move |runs| Runs {
                to: runs.to + to,
                from: runs.from + from,
                ..*runs
            })
        };
        (0..axis.length).flat_map(shifted).collect()
    };
    let count: usize = axes.iter().map(|axis| axis.length).product();
    (count <= MOST_COPIES).then(|| axes.iter().fold(vec![first], repeat))
}

#[cfg(test)]
mod tests {
    use pillion_tensor::copy::pack;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn channels_last_takes_a_copy_for_each_channel_of_each_row() {
        let count = |rows| {
            let strides = [64 * 48 * 3, 1, 48 * 3, 3];
            copies(&[rows, 3, 64, 48], &strides, 4).map(|copies| copies.len())
        };
        assert_eq!([1, 8, 400].map(count), [Some(3), Some(24), None]);
    }

    proptest! {
        #[test]
        fn the_copies_give_what_the_host_would(axes in prop::collection::vec((1..4_usize, 0..7_usize), 0..5)) {
            let (lengths, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
            let source: Vec<u8> = (1..=255).collect();
            let expected = pack(&source, &lengths, &strides, 2).unwrap();
            let mut gathered = vec![0; expected.len()];
            for runs in copies(&lengths, &strides, 2).unwrap() {
                prop_assert!(runs.len <= runs.from_step.min(runs.to_step));
                for row in 0..runs.count {
                    let (to, from) = (runs.to + row * runs.to_step, runs.from + row * runs.from_step);
                    gathered[to..][..runs.len].copy_from_slice(&source[from..][..runs.len]);
                }
            }
            prop_assert_eq!(gathered, expected);
        }
    }
}
