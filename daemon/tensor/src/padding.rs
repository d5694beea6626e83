//! Lengthens some axes of a request's inputs, and trims its outputs back.

use std::iter::zip;

use pillion_protocol::{Result, fail};
use serde::{Deserialize, Serialize};

use super::{Layout, Tensor, values};

/// The most that one model pads.
pub const PADDED_AXES: usize = 4;

/// One for each of [`Padding::axes`], and then zeros.
pub type Lengths = [usize; PADDED_AXES];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Padding {
    /// In rising order.
    pub axes: Vec<PaddedAxis>,
    /// For each input, the bytes of the element that it is padded with, if it is padded.
    pub fills: Vec<Option<Vec<u8>>>,
    /// For each output, the axes whose length follows a padded one. The check at load finds them.
    pub trims: Vec<Vec<Trim>>,
    /// The input whose zeros hide places, if the graph shows one. It has rows and the padded axis.
    pub mask: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PaddedAxis {
    pub axis: usize,
    /// In rising order.
    pub buckets: Vec<usize>,
    /// Those in which it is free. There is at least one.
    pub inputs: Vec<usize>,
    /// No shorter length is padded. The check at load raises it for a model with a stride.
    pub shortest: usize,
    /// Only its multiples are padded. It is the stride of a model that takes no other lengths.
    pub step: usize,
}

/// An output's axis whose length is `(length * times + offset) / per`, rounded down.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Trim {
    pub axis: usize,
    /// Into [`Padding::axes`].
    pub follows: usize,
    pub times: usize,
    pub per: usize,
    pub offset: usize,
}

impl Padding {
    /// The inputs' lengths, and their buckets. `None` if along any axis they differ in length, or
    /// have one that is not padded: then they run as they are.
    pub fn measure(&self, inputs: &[Tensor]) -> Option<(Lengths, Lengths)> {
        self.measure_by(|input| &inputs[input].layout)
    }

    pub fn measure_layouts(&self, inputs: &[Layout]) -> Option<(Lengths, Lengths)> {
        self.measure_by(|input| &inputs[input])
    }

    fn measure_by<'a>(&self, layout: impl Fn(usize) -> &'a Layout) -> Option<(Lengths, Lengths)> {
        let (mut lengths, mut buckets) = (Lengths::default(), Lengths::default());
        for (at, padded) in self.axes.iter().enumerate() {
            let mut own = padded.inputs.iter().map(|&input| layout(input).shape.get(padded.axis));
            lengths[at] = *own.next().filter(|&first| own.all(|other| other == first))??;
            buckets[at] = padded.bucket(lengths[at])?;
        }
        Some((lengths, buckets))
    }

    /// Attention spreads over all places, the padded ones too, where a mask hides all that it may
    /// see. For a model that only looks back, that is so unless the first place shows.
    pub fn hides_padded_places(&self, inputs: &[Tensor]) -> bool {
        let Some(Tensor { layout, data }) = self.mask.map(|mask| &inputs[mask]) else {
            return true;
        };
        let (rows, one) = (layout.rows().unwrap_or(0), values::encode(layout.dtype, 1.0));
        let mut first = one.clone();
        (0..rows)
            .all(|row| data.read(row * (data.len() / rows), &mut first).is_ok() && first == one)
    }

    /// The lengths of a program with these inputs, if they are all buckets. The check at load has
    /// padded to no others.
    pub fn buckets_of(&self, inputs: &[Layout]) -> Option<Lengths> {
        let mut lengths = Lengths::default();
        for (length, PaddedAxis { axis, buckets, inputs: own, .. }) in zip(&mut lengths, &self.axes)
        {
            *length = *inputs[own[0]].shape.get(*axis).filter(|it| buckets.contains(it))?;
        }
        Some(lengths)
    }

    /// Each combination of one bucket for every axis. The last is the longest in all of them.
    pub fn all_buckets(&self) -> Vec<Lengths> {
        self.axes.iter().enumerate().fold(vec![Lengths::default()], |so_far, (at, padded)| {
            let with = |mut lengths: Lengths, bucket| {
                lengths[at] = bucket;
                lengths
            };
            let each = |lengths| padded.buckets.iter().map(move |&bucket| with(lengths, bucket));
            so_far.into_iter().flat_map(each).collect()
        })
    }

    /// Which of the padded axes this axis of an input is.
    pub fn position(&self, input: usize, axis: usize) -> Option<usize> {
        self.axes.iter().position(|padded| padded.axis == axis && padded.inputs.contains(&input))
    }

    pub fn lengthen(&self, input: usize, layout: &Layout, lengths: Lengths) -> Layout {
        let mut longer = layout.clone();
        for (padded, length) in zip(&self.axes, lengths) {
            if padded.inputs.contains(&input) {
                longer.shape[padded.axis] = length;
            }
        }
        longer
    }

    /// The layout of an output for inputs of `lengths`, from that for inputs padded to `padded`.
    pub fn trim(
        &self,
        output: usize,
        layout: &Layout,
        padded: Lengths,
        lengths: Lengths,
    ) -> Result<Layout> {
        let mut trimmed = layout.clone();
        for trim in &self.trims[output] {
            let (axis, padded) = (trim.axis, padded[trim.follows]);
            if layout.shape.get(axis) != Some(&trim.length(padded)) {
                fail!(
                    ModelError,
                    "axis {axis} of {layout} does not follow the padded length {padded}; remove `pad`"
                );
            }
            trimmed.shape[axis] = trim.length(lengths[trim.follows]);
        }
        Ok(trimmed)
    }
}

impl PaddedAxis {
    /// `None` for a length that is not padded.
    pub fn bucket(&self, length: usize) -> Option<usize> {
        let is_padded = length >= self.shortest && length.is_multiple_of(self.step);
        self.buckets.iter().copied().find(|&bucket| is_padded && bucket >= length)
    }

    pub fn last_bucket(&self) -> usize {
        self.buckets[self.buckets.len() - 1]
    }
}

impl Trim {
    fn length(&self, followed: usize) -> usize {
        (followed * self.times + self.offset) / self.per
    }
}
