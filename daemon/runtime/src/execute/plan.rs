use std::ops::Range;
use std::sync::Arc;

use pillion_onnx::rows::Conditions;
use pillion_protocol::DType;
use pillion_scheduler::{Class, Split, Work};
use pillion_tensor::signature::{Port, Signature};
use pillion_tensor::{Layout, Lengths, Padding};

use crate::request::Request;

/// Further buckets are compiled when their shapes recur.
const PLANNED_PROGRAMS: usize = 256;
/// What a byte string counts as. Its true length would be taken for padding, and keep rows apart.
const STRING_BYTES: usize = 64;

/// How a model's requests may be combined, as decided at its load.
pub struct Plan {
    pub signature: Arc<Signature>,
    /// `None` if the engine gets each request as it is.
    pub max_batch: Option<usize>,
    /// What a request must meet to share a batch or be split. `None` if none may.
    pub conditions: Option<Conditions>,
    pub split: Split,
    /// The engine takes just `max_batch` rows, so every batch is filled up.
    pub has_fixed_rows: bool,
    pub padding: Option<Padding>,
    /// A provider gets byte strings in batches too.
    pub is_provided: bool,
}

impl Plan {
    pub(super) fn work(&self, request: &Request, fills_bucket: bool) -> Work {
        let whole =
            || Work::Whole { bytes: request.inputs.iter().map(|input| input.data.len()).sum() };
        self.rows(request, fills_bucket).unwrap_or_else(whole)
    }

    fn rows(&self, request: &Request, fills_bucket: bool) -> Option<Work> {
        let length = |&(input, axis): &(usize, usize)| request.inputs[input].layout.shape.get(axis);
        let is_equal = |axes: &Vec<_>| axes.iter().all(|axis| length(axis) == length(&axes[0]));
        self.conditions.as_ref().filter(|it| it.equal_axes.iter().all(is_equal))?;
        let count = self.max_batch.and_then(|_| self.common_rows(request))?;
        let bucket = (self.padding.as_ref())
            .filter(|padding| padding.hides_padded_places(&request.inputs))
            .and_then(|padding| Some((padding, padding.measure(&request.inputs)?.1)));
        // A tall row and a wide one make a batch whose rows are larger than either.
        let fills_bucket = fills_bucket || bucket.is_some_and(|(it, _)| it.axes.len() > 1);
        let (mut class, mut bytes_each) = (Class::new(), 0);
        class.push(usize::from(bucket.is_some()));
        for (index, input) in request.inputs.iter().enumerate() {
            let layout = &input.layout;
            let is_strings = layout.dtype == DType::Bytes;
            let own = layout.with_axis(0, 1);
            let padded = bucket.map(|(padding, bucket)| padding.lengthen(index, &own, bucket));
            let row = padded.as_ref().unwrap_or(&own);
            bytes_each += match is_strings {
                true => own.elements() * STRING_BYTES,
                false => if fills_bucket { row } else { &own }.size().ok()?,
            };
            class.extend([row.dtype as usize, row.shape.len()]);
            class.extend_from_slice(&row.shape[1..]);
        }
        // Rows of nothing cost their sender nothing, so there could be billions to split.
        (bytes_each > 0).then_some(Work::Rows { count, bytes_each, class })
    }

    /// Those of a request that runs alone on a model with fixed rows, and is filled up with its own.
    pub(super) fn own_rows(&self, request: &Request) -> Option<Range<usize>> {
        Some(0..self.common_rows(request).filter(|&count| Some(count) <= self.max_batch)?)
    }

    /// `None` unless all inputs have as many, and can be cut between them.
    fn common_rows(&self, request: &Request) -> Option<usize> {
        let fits = |layout: &Layout| {
            layout.rows() == request.rows() && (layout.dtype != DType::Bytes || self.is_provided)
        };
        request.rows().filter(|_| request.inputs.iter().all(|input| fits(&input.layout)))
    }

    /// The rows of the program that a batch of `rows` runs on.
    pub(super) fn row_bucket(&self, rows: usize) -> usize {
        let most = self.max_batch.unwrap_or(1);
        match self.split {
            Split::ByTimeInBuckets if rows > most => rows.next_power_of_two(),
            _ => rows.next_power_of_two().clamp(self.fewest_rows(), most),
        }
    }

    pub(super) fn fewest_rows(&self) -> usize {
        self.max_batch.filter(|_| self.has_fixed_rows).unwrap_or(1)
    }

    /// The inputs of the programs that cover every request, the most useful first. Empty if the
    /// model has a free axis that no bucket covers.
    pub fn programs(&self) -> Vec<Vec<Layout>> {
        let padding = self.padding.as_ref();
        let buckets = padding.map_or(vec![Lengths::default()], Padding::all_buckets);
        let with_lengths = |lengths: &Lengths| {
            let layout = |(index, port): (usize, &Port)| {
                port.layout(|axis, _| match axis {
                    // Unbatched, a request usually has one row too, unless that is its only axis.
                    0 => (self.max_batch.is_some() || port.shape.as_ref()?.len() > 1).then_some(1),
                    _ => Some(lengths[padding?.position(index, axis)?]),
                })
            };
            self.signature.inputs.iter().enumerate().map(layout).collect()
        };
        let rows: Option<Vec<Vec<Layout>>> = buckets.iter().map(with_lengths).collect();
        let mut programs = self.for_all_rows(rows.unwrap_or_default());
        programs.truncate(PLANNED_PROGRAMS);
        programs
    }

    /// A request's inputs, lengthened to their buckets if they have any.
    pub fn padded(&self, inputs: Vec<Layout>) -> Vec<Layout> {
        let Some((padding, (_, bucket))) = self
            .padding
            .as_ref()
            .and_then(|padding| Some((padding, padding.measure_layouts(&inputs)?)))
        else {
            return inputs;
        };
        inputs
            .iter()
            .enumerate()
            .map(|(index, layout)| padding.lengthen(index, layout, bucket))
            .collect()
    }

    /// The inputs of the programs for requests of these shapes, the longest last, in batches of
    /// any size.
    pub fn for_all_rows(&self, mut requests: Vec<Vec<Layout>>) -> Vec<Vec<Layout>> {
        // The longest serves every request, one row at a time if need be.
        let last = requests.len().min(1);
        requests.rotate_right(last);
        let Some(most) = self.max_batch else { return requests };
        let mut rows: Vec<_> =
            (1..most.next_power_of_two().ilog2()).map(|power| 1 << power).collect();
        rows.splice(..0, std::iter::once(1).chain((most > 1).then_some(most)));
        rows.retain(|&rows| rows >= self.fewest_rows());
        let with_rows = |rows: usize| {
            requests
                .iter()
                .map(move |inputs| inputs.iter().map(|layout| layout.with_axis(0, rows)).collect())
        };
        rows.into_iter().flat_map(with_rows).collect()
    }
}
