//! Lengthens one axis of a request's inputs, and trims its outputs back.

use pillion_protocol::{Result, fail};
use serde::{Deserialize, Serialize};

use super::{Layout, Tensor, values};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Padding {
    pub axis: usize,
    /// In rising order.
    pub buckets: Vec<usize>,
    /// For each input, the bytes of the element that it is padded with, if it is padded.
    pub fills: Vec<Option<Vec<u8>>>,
    /// For each output, the axes whose length follows the padded one. The batch check finds them.
    pub trimmed: Vec<Vec<usize>>,
    /// The input whose zeros hide places, if the graph shows one. It has rows and the padded axis.
    pub mask: Option<usize>,
}

impl Padding {
    /// The inputs' length along the axis, and its bucket. `None` if they differ in length, are
    /// empty along it, or are longer than every bucket: then they run as they are.
    pub fn measure(&self, inputs: &[Tensor]) -> Option<(usize, usize)> {
        self.measure_layouts(inputs.iter().map(|input| &input.layout))
    }

    pub fn measure_layouts<'a>(
        &self,
        inputs: impl Iterator<Item = &'a Layout>,
    ) -> Option<(usize, usize)> {
        let padded = inputs.zip(&self.fills).filter(|(_, fill)| fill.is_some());
        let mut lengths = padded.map(|(layout, _)| layout.shape[self.axis]);
        let length =
            lengths.next().filter(|&first| first > 0 && lengths.all(|other| other == first))?;
        Some((length, *self.buckets.iter().find(|&&bucket| bucket >= length)?))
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

    /// The length along the axis of a program with these inputs.
    pub fn length_in(&self, inputs: &[Layout]) -> Option<usize> {
        let (layout, _) = inputs.iter().zip(&self.fills).find(|(_, fill)| fill.is_some())?;
        layout.shape.get(self.axis).copied()
    }

    pub fn lengthen(&self, input: usize, layout: &Layout, length: usize) -> Layout {
        match self.fills[input] {
            Some(_) => layout.with_axis(self.axis, length),
            None => layout.clone(),
        }
    }

    /// The layout of an output for inputs of `length`, from that for inputs padded to `padded`.
    pub fn trim(
        &self,
        output: usize,
        layout: &Layout,
        padded: usize,
        length: usize,
    ) -> Result<Layout> {
        let mut trimmed = layout.clone();
        for &axis in &self.trimmed[output] {
            if layout.shape.get(axis) != Some(&padded) {
                fail!(
                    ModelError,
                    "axis {axis} of {layout} does not follow the padded length {padded}; remove `pad`"
                );
            }
            trimmed.shape[axis] = length;
        }
        Ok(trimmed)
    }
}
