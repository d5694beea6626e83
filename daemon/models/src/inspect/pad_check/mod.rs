//! Finds out by running a model whether padding would change its answers, and how to trim them back.

#[cfg(test)]
mod tests;
mod trims;

use std::iter::zip;

use pillion_engine::samples::{DISTRIBUTIONS, Distribution, FOR_MASKS};
use pillion_engine::{difference, looks_the_same};
use pillion_protocol::Error;
use pillion_tensor::signature::{BatchAxis, Port};
use pillion_tensor::{Layout, Lengths, PaddedAxis, Padding, Tensor, memory_error};

use self::trims::{Pair, Run};
use super::batch_check::{BatchCheck, Checked, Row, cannot_tell, fails_on};

/// How the reason starts where an answer was seen to change.
pub const PADDING_CHANGES: &str = "padding changes output ";

struct PadCheck<'a, 'engine> {
    model: &'a mut BatchCheck<'engine>,
    padding: Padding,
    distributions: Vec<Distribution>,
    /// All whose values have been compared.
    pairs: Vec<Pair>,
    /// For each output, whether two rows have differed in it.
    has_varied: Vec<bool>,
}

/// Gives `padding` with its trims, and with the lengths that it holds for.
pub fn check(model: &mut BatchCheck<'_>, mut padding: Padding) -> Checked<Padding> {
    leave_rows_alone(&mut padding, &model.signature.inputs)?;
    let outputs = model.signature.outputs.len();
    let distributions = if padding.mask.is_some() { &FOR_MASKS[..] } else { &DISTRIBUTIONS };
    padding.trims = vec![Vec::new(); outputs];
    let (distributions, has_varied) = (distributions.to_vec(), vec![false; outputs]);
    PadCheck { model, padding, distributions, pairs: Vec::new(), has_varied }.run()
}

/// Neither a batch axis is padded, nor an input that has none.
fn leave_rows_alone(
    Padding { axes, fills, mask, .. }: &mut Padding,
    ports: &[Port],
) -> Checked<()> {
    for PaddedAxis { axis, inputs, .. } in axes.iter_mut() {
        inputs.retain(|&input| ports[input].batch_axis.get().is_some_and(|rows| rows != *axis));
        if inputs.is_empty() {
            return Err(format!(
                "axis {axis} is free only where it has the rows, or in inputs that have none"
            ));
        }
    }
    for (input, fill) in fills.iter_mut().enumerate() {
        fill.take_if(|_| !axes.iter().any(|axis| axis.inputs.contains(&input)));
    }
    mask.take_if(|mask| ports[*mask].batch_axis != BatchAxis::FIRST);
    Ok(())
}

impl PadCheck<'_, '_> {
    fn run(mut self) -> Checked<Padding> {
        let (usual, buckets) = self.try_each_bucket()?;
        for at in 0..self.padding.axes.len() {
            self.follow_axis(at, usual)?;
        }
        let is_scaled = self.padding.trims.iter().flatten().any(|trim| trim.times != trim.per);
        if is_scaled {
            self.vary_other_axes(usual, buckets)?;
        }
        trims::fit(&mut self.padding, &self.pairs).map_err(|it| self.cannot_trim(it))?;
        // A model for pictures may find nothing in made-up ones, padded or not.
        let blank = self.has_varied.iter().position(|has_varied| !has_varied);
        if let Some(output) = blank.filter(|_| is_scaled || self.padding.axes.len() > 1) {
            let name = &self.model.signature.outputs[output].name;
            return Err(format!("the probe cannot tell, as output {name:?} never changed"));
        }
        Ok(self.padding)
    }

    /// Pads all axes at once, to their first buckets, their second and so on. Gives the first
    /// lengths that ran, and their buckets.
    fn try_each_bucket(&mut self) -> Checked<(Lengths, Lengths)> {
        let each_axis: Vec<_> = self.padding.axes.iter().map(lengths_to_try).collect();
        let rounds = each_axis.iter().map(Vec::len);
        let rounds = rounds.clone().max().filter(|_| rounds.min() > Some(0));
        let mut first = None;
        for round in 0..rounds.unwrap_or(0) {
            let (mut buckets, mut candidates) = (Lengths::default(), vec![Lengths::default(); 4]);
            for (at, tries) in each_axis.iter().enumerate() {
                let (bucket, lengths) = tries[round.min(tries.len() - 1)];
                buckets[at] = bucket;
                zip(&mut candidates, lengths).for_each(|(all, own)| all[at] = own);
            }
            candidates.dedup();
            // The first round gets two, of which one is just short of the buckets.
            let (mut wanted, mut outcome) = (if round == 0 { 2 } else { 1 }, Err(String::new()));
            for lengths in candidates {
                match self.rows(lengths) {
                    Ok(rows) => {
                        self.compare(&rows, lengths, buckets)?;
                        first.get_or_insert((lengths, buckets));
                        (wanted, outcome) = (wanted - 1, Ok(()));
                    }
                    Err(reason) => outcome = outcome.map_err(|_| reason),
                }
                if wanted == 0 {
                    break;
                }
            }
            outcome.map_err(|why| format!("in the bucket {}, {why}", self.show(buckets)))?;
        }
        first.ok_or("no length is shorter than its bucket".into())
    }

    /// Pads one axis from the least that runs to its last bucket, as a fallback may. That shows
    /// every axis that follows it, even one that stays the same within a bucket.
    fn follow_axis(&mut self, at: usize, usual: Lengths) -> Checked<()> {
        let last = self.padding.axes[at].last_bucket();
        let mut powers = (0..usual[at].next_power_of_two().ilog2()).map(|power| 1 << power);
        let (least, rows) = match powers
            .find_map(|length| Some((length, self.rows(with(usual, at, length)).ok()?)))
        {
            Some(found) => found,
            None => (usual[at], self.rows(usual)?),
        };
        let (short, long) = (with(usual, at, least), with(usual, at, last));
        let (pair, _) = self.pad(&rows[0], short, long)?;
        let stride =
            trims::find(&mut self.padding, at, &pair).map_err(|it| self.cannot_trim(it))?;
        if stride == 1 {
            return self.compare(&rows, short, long);
        }
        // Each of the many lengths to come gets two rows.
        self.distributions = rows.iter().take(2).map(|row| row.distribution).collect();
        // Engines disagree on a window that is longer than its input.
        let shortest = least.next_multiple_of(stride);
        let rows = self.rows(with(usual, at, shortest))?;
        self.compare(&rows, with(usual, at, shortest), long)?;
        let takes_all = self.try_each_remainder(at, usual, shortest, stride)?;
        let axis = &mut self.padding.axes[at];
        (axis.shortest, axis.step) = (shortest, if takes_all { 1 } else { stride });
        Ok(())
    }

    /// How a length is rounded depends on its remainder. Both ends are tried, since a last bucket of
    /// 330 makes a stride of 32 look like 33 at either one. Gives whether the model took them all.
    fn try_each_remainder(
        &mut self,
        at: usize,
        usual: Lengths,
        shortest: usize,
        stride: usize,
    ) -> Checked<bool> {
        let axis = self.padding.axes[at].clone();
        let (last, mut takes_all) = (axis.last_bucket(), true);
        let low = shortest..last.min(shortest + stride);
        for length in low.clone().chain(low.end.max(last - stride)..last) {
            let (short, bucket) = (with(usual, at, length), axis.bucket(length).unwrap_or(last));
            match self.rows(short) {
                Ok(rows) => self.compare(&rows, short, with(usual, at, bucket))?,
                Err(_) => takes_all = false,
            }
        }
        Ok(takes_all)
    }

    /// An output of height times width looks like a multiple of the height, until the width changes.
    fn vary_other_axes(&mut self, lengths: Lengths, buckets: Lengths) -> Checked<()> {
        let ports = self.model.signature.inputs.clone();
        let Self { model, padding, distributions, .. } = self;
        let vary = |(input, layout): (usize, &Layout)| {
            let mut varied = layout.clone();
            let is_other =
                |&axis: &usize| ports[input].batch_axis.get().is_some_and(|it| it != axis);
            for axis in
                (0..layout.shape.len()).filter(is_other).filter(|&it| ports[input].is_free(it))
            {
                varied.shape[axis] *= 3;
            }
            padding.lengthen(input, &varied, lengths)
        };
        let adjust = |layouts: Vec<Layout>| layouts.iter().enumerate().map(vary).collect();
        match model.rows_that_run(distributions, adjust) {
            Ok((_, rows)) => self.compare(&rows, lengths, buckets),
            Err(_) => Ok(()),
        }
    }

    fn rows(&mut self, lengths: Lengths) -> Checked<Vec<Row>> {
        let Self { model, padding, distributions, .. } = self;
        let lengthen = |(input, layout): (usize, &Layout)| padding.lengthen(input, layout, lengths);
        let adjust = |layouts: Vec<Layout>| layouts.iter().enumerate().map(lengthen).collect();
        Ok(model.rows_that_run(distributions, adjust)?.1)
    }

    /// Runs a row of `lengths` padded to `buckets`, and gives its outputs too.
    fn pad(
        &mut self,
        row: &Row,
        lengths: Lengths,
        buckets: Lengths,
    ) -> Checked<(Pair, Vec<Tensor>)> {
        let pad = |(index, input): (usize, &Tensor)| {
            let padded = Tensor::zeros(self.padding.lengthen(index, &input.layout, buckets))?;
            let mut fills = self.padding.fills[index].iter();
            fills.try_for_each(|fill| padded.data.fill(fill)).map_err(memory_error)?;
            padded.copy_from(input).map(|_| padded)
        };
        let inputs: Result<Vec<_>, Error> = row.inputs.iter().enumerate().map(pad).collect();
        let outputs = inputs.and_then(|inputs| self.model.run(&inputs));
        let outputs = outputs.map_err(fails_on(format!("length {}", self.show(buckets))))?;
        let pair =
            Pair { plain: Run::of(lengths, &row.outputs), padded: Run::of(buckets, &outputs) };
        pair.check_nested(&self.model.signature.outputs).map_err(|it| self.cannot_trim(it))?;
        Ok((pair, outputs))
    }

    /// Each plain answer must be the start of the padded one, along every axis.
    fn compare(&mut self, rows: &[Row], lengths: Lengths, buckets: Lengths) -> Checked<()> {
        for row in rows {
            let (pair, outputs) = self.pad(row, lengths, buckets)?;
            self.pairs.push(pair);
            for (index, (plain, padded)) in zip(&row.outputs, &outputs).enumerate() {
                let cut = Tensor::zeros(plain.layout.clone())
                    .and_then(|cut| cut.copy_from(padded).map(|_| cut));
                if let Some(difference) = difference(plain, &cut.map_err(cannot_tell)?, 1.0) {
                    let Port { name, .. } = &self.model.signature.outputs[index];
                    return Err(format!(
                        "{PADDING_CHANGES}{name:?} {difference}, in the bucket {}; resize the \
                         inputs to a few sizes, unless another `fill` or a mask hides the padding",
                        self.show(buckets)
                    ));
                }
                self.has_varied[index] =
                    self.has_varied[index] || !looks_the_same(plain, &rows[0].outputs[index]);
            }
        }
        Ok(())
    }

    fn cannot_trim(&self, (output, Pair { plain, padded }): (usize, &Pair)) -> String {
        format!(
            "output {:?} cannot be trimmed back: it is {:?} at length {} and {:?} at {}; each of \
             its axes must be a fixed fraction of one that is padded, and the last bucket a \
             multiple of the stride",
            self.model.signature.outputs[output].name,
            plain.outputs[output].shape,
            self.show(plain.lengths),
            padded.outputs[output].shape,
            self.show(padded.lengths),
        )
    }

    fn show(&self, lengths: Lengths) -> String {
        let own = lengths[..self.padding.axes.len()].iter();
        own.map(usize::to_string).collect::<Vec<_>>().join("x")
    }
}

/// Each bucket that has shorter lengths, with four of those. The last is for a model that takes
/// only round ones.
fn lengths_to_try(axis: &PaddedAxis) -> Vec<(usize, [usize; 4])> {
    let tries = |(&below, &bucket): (&usize, &usize)| {
        let round = below.max(bucket.next_power_of_two() / 2);
        (bucket, [(below + bucket) / 2, bucket - 1, (below + 1).min(bucket - 1), round])
    };
    let steps = zip([&0].into_iter().chain(&axis.buckets), &axis.buckets);
    steps.filter(|&(_, &bucket)| bucket > 1).map(tries).collect()
}

fn with(mut lengths: Lengths, at: usize, length: usize) -> Lengths {
    lengths[at] = length;
    lengths
}
