//! How the lengths of a model's outputs follow the padded ones, from the shapes of its runs.

use std::iter::zip;

use pillion_tensor::signature::Port;
use pillion_tensor::{Layout, Lengths, Padding, Tensor, Trim};

/// Each remainder of a stride costs runs.
const LONGEST_STRIDE: usize = 128;

pub struct Run {
    pub lengths: Lengths,
    pub outputs: Vec<Layout>,
}

/// One row, as it is and padded.
pub struct Pair {
    pub plain: Run,
    pub padded: Run,
}

/// The error has an output that cannot be trimmed back, and a pair that shows it.
type Fitted<'a, T> = Result<T, (usize, &'a Pair)>;

impl Run {
    pub fn of(lengths: Lengths, outputs: &[Tensor]) -> Self {
        Self { lengths, outputs: outputs.iter().map(|output| output.layout.clone()).collect() }
    }
}

impl Pair {
    /// Each plain output must fit in the padded one, with the same rows.
    pub fn check_nested(&self, ports: &[Port]) -> Fitted<'_, ()> {
        let fits = |(port, (short, long)): (&Port, (&Layout, &Layout))| {
            (short.shape.len(), port.rows(short)) == (long.shape.len(), port.rows(long))
                && zip(&short.shape, &long.shape).all(|(short, long)| short <= long)
        };
        zip(ports, self.outputs())
            .position(|pair| !fits(pair))
            .map_or(Ok(()), |output| Err((output, self)))
    }

    fn outputs(&self) -> impl Iterator<Item = (&Layout, &Layout)> {
        zip(&self.plain.outputs, &self.padded.outputs)
    }
}

/// Adds a trim for each axis that grew in `pair`, where only the padded axis `follows` did. Gives
/// the stride: the least length of which they are all a whole fraction.
pub fn find<'a>(padding: &mut Padding, follows: usize, pair: &'a Pair) -> Fitted<'a, usize> {
    let (bucket, mut stride) = (pair.padded.lengths[follows], 1);
    for (output, (short, long)) in pair.outputs().enumerate() {
        let trims = &mut padding.trims[output];
        for axis in (0..long.shape.len()).filter(|&axis| short.shape[axis] != long.shape[axis]) {
            let length = long.shape[axis];
            let mut strides = (stride..=LONGEST_STRIDE.min(bucket / 2)).step_by(stride);
            let is_free = trims.iter().all(|trim| trim.axis != axis);
            stride = (strides.find(|stride| is_free && (length * stride).is_multiple_of(bucket)))
                .ok_or((output, pair))?;
            let times = length * stride / bucket;
            trims.push(Trim { axis, follows, times, per: stride, offset: 0 });
        }
    }
    Ok(stride)
}

/// Settles how each trim rounds. All of them together must then give every shape that was seen.
pub fn fit<'a>(padding: &mut Padding, pairs: &'a [Pair]) -> Fitted<'a, ()> {
    for (output, trims) in padding.trims.iter_mut().enumerate() {
        for trim in trims {
            let least_offset = |run: &Run| {
                let length = run.outputs[output].shape.get(trim.axis)?;
                (length * trim.per).checked_sub(run.lengths[trim.follows] * trim.times)
            };
            let runs = pairs.iter().flat_map(|pair| [&pair.plain, &pair.padded]);
            trim.offset = runs.filter_map(least_offset).max().unwrap_or(0).min(trim.per - 1);
        }
    }
    for pair in pairs {
        for (output, (short, long)) in pair.outputs().enumerate() {
            let trimmed = padding.trim(output, long, pair.padded.lengths, pair.plain.lengths);
            if trimmed.ok().as_ref() != Some(short) {
                return Err((output, pair));
            }
        }
    }
    Ok(())
}
