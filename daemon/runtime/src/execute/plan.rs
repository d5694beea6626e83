use std::iter::zip;
use std::ops::Range;
use std::sync::Arc;

use pillion_memory::Span;
use pillion_onnx::rows::Conditions;
use pillion_protocol::DType;
use pillion_scheduler::{Class, Split, Work};
use pillion_tensor::signature::{BatchAxis, Port, Signature};
use pillion_tensor::{Layout, Lengths, Padding, Tensor};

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
        for (index, (port, input)) in zip(&self.signature.inputs, &request.inputs).enumerate() {
            let own = port.with_rows(&input.layout, 1);
            let padded = bucket.map(|(padding, bucket)| padding.lengthen(index, &own, bucket));
            let row = padded.as_ref().unwrap_or(&own);
            add_layout(&mut class, port, row);
            match (port.batch_axis, own.dtype) {
                (BatchAxis::Absent, _) => add_values(&mut class, port, &input.data)?,
                (_, DType::Bytes) => bytes_each += own.elements() * STRING_BYTES,
                _ => bytes_each += if fills_bucket { row } else { &own }.size().ok()?,
            }
        }
        // Rows of nothing cost their sender nothing, so there could be billions to split.
        (bytes_each > 0).then_some(Work::Rows { count, bytes_each, class })
    }

    /// Those of a request that runs alone on a model with fixed rows, and is filled up with its own.
    pub(super) fn own_rows(&self, request: &Request) -> Option<Range<usize>> {
        Some(0..self.common_rows(request).filter(|&count| Some(count) <= self.max_batch)?)
    }

    /// `None` unless all inputs with a batch axis have as many, and can be cut between them.
    fn common_rows(&self, request: &Request) -> Option<usize> {
        let rows = request.rows()?;
        let fits = |(port, Tensor { layout, .. }): (&Port, &Tensor)| {
            (port.batch_axis == BatchAxis::Absent || port.rows(layout) == Some(rows))
                && (layout.dtype != DType::Bytes || self.is_provided)
        };
        zip(&self.signature.inputs, &request.inputs).all(fits).then_some(rows)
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
                    _ if port.batch_axis == BatchAxis::At(axis) => {
                        (self.max_batch.is_some() || port.shape.as_ref()?.len() > 1).then_some(1)
                    }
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
            requests.iter().map(move |inputs| {
                let inputs = zip(&self.signature.inputs, inputs);
                inputs.map(|(port, layout)| port.with_rows(layout, rows)).collect()
            })
        };
        rows.into_iter().flat_map(with_rows).collect()
    }
}

/// Only what the port leaves open, so that the class of a model with dozens of states stays short.
fn add_layout(class: &mut Class, port: &Port, layout: &Layout) {
    class.extend(port.left_out.as_ref().map(|_| usize::from(layout.is_absent())));
    class.extend(port.dtype.is_none().then_some(layout.dtype as usize));
    class.extend(port.shape.is_none().then_some(layout.shape.len()));
    for (axis, &length) in layout.shape.iter().enumerate() {
        if port.batch_axis != BatchAxis::At(axis) && (port.shape.is_none() || port.is_free(axis)) {
            class.push(length);
        }
    }
}

/// `None` unless they lie in a private copy, which they do on the host if they are few enough.
fn add_values(class: &mut Class, port: &Port, values: &Span) -> Option<()> {
    const WORD: usize = size_of::<usize>();
    let (len, mut digest) = (values.len(), [0; blake3::OUT_LEN]);
    (port.is_compared(len) && values.gpu().is_none()).then_some(())?;
    match digest.get_mut(..len) {
        Some(room) => values.read(0, room).ok()?,
        None => digest = blake3::hash(&values.to_vec()).into(),
    }
    let words = digest.as_chunks::<WORD>().0.iter().take(len.div_ceil(WORD));
    class.extend(words.map(|&word| usize::from_le_bytes(word)));
    Some(())
}

/// Whether two requests of equal layouts agree in all the inputs that have no batch axis.
pub(super) fn have_equal_values(one: &Request, other: &Request) -> bool {
    let values = |request: &Request| {
        let (mut class, mut inputs) = (Class::new(), request.signature.unbatched(&request.inputs));
        inputs.try_for_each(|(port, it)| add_values(&mut class, port, &it.data)).map(|()| class)
    };
    values(one).is_some_and(|own| Some(own) == values(other))
}
