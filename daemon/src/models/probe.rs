//! Finds out by running a model whether batching or padding would change its answers.

use pillion_engine::samples::{self, FLAVOURS, Flavour, NOT_A_NUMBER};
use pillion_engine::{Context, agrees, looks_the_same};
use pillion_protocol::{DType, Error};
use pillion_tensor::signature::{Axis, Port, Signature};
use pillion_tensor::{Layout, Padding, Tensor, memory_error};

/// Why not, for people.
type Verdict<T> = Result<T, String>;

pub const EXPORT_AGAIN: &str = "export the model with a free batch axis, as `dynamic_shapes` or \
    `dynamic_axes` does in PyTorch's torch.onnx.export";

pub struct Probe<'a> {
    engine: &'a mut (dyn Context + 'static),
    signature: &'a Signature,
    random: fastrand::Rng,
}

/// Inputs, and the model's answer to them alone.
struct Row {
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

/// What in the signature alone rules batching out.
pub fn obstacle(signature: &Signature) -> Option<String> {
    let check = |role: &str, port: &Port| {
        let name = &port.name;
        let fault = match (port.dtype, port.shape.as_deref()) {
            (Some(DType::Bytes), _) => "holds strings, which the probe cannot make up".into(),
            (_, Some([])) => "is a scalar, so it has no batch axis".into(),
            (_, Some([Axis::Fixed(rows), ..])) => {
                format!("has a fixed first axis of {rows}; {EXPORT_AGAIN}")
            }
            (None, _) | (_, None) if role == "input" => "has no declared type or shape".into(),
            _ => return None,
        };
        Some(format!("{role} {name:?} {fault}"))
    };
    let inputs = signature.inputs.iter().filter_map(|port| check("input", port));
    let outputs = signature.outputs.iter().filter_map(|port| check("output", port));
    inputs
        .chain(outputs)
        .next()
        .or(signature.inputs.is_empty().then(|| "the model has no inputs".into()))
}

impl<'a> Probe<'a> {
    pub fn new(engine: &'a mut (dyn Context + 'static), signature: &'a Signature) -> Self {
        Self { engine, signature, random: fastrand::Rng::with_seed(1) }
    }

    /// Runs very different rows alone, and then together in two orders.
    pub fn batching(&mut self) -> Verdict<()> {
        let (layouts, rows) = self.rows_that_run(|layouts| layouts)?;
        for (index, port) in self.signature.outputs.iter().enumerate() {
            let name = &port.name;
            if rows.iter().any(|row| row.outputs[index].layout.rows() != Some(1)) {
                return Err(format!("output {name:?} has no batch axis"));
            }
        }
        let forwards: Vec<&Row> = rows.iter().collect();
        self.compare_batch(&forwards, &[])?;
        self.compare_batch(&[&rows[1], &rows[0]], &[])?;
        // Multiplying by zero hides a neighbour's numbers, but not its NaNs.
        let poison = samples::make(self.signature, &layouts, NOT_A_NUMBER, &mut self.random)
            .map_err(cannot_tell)?;
        if self.run(&poison).is_ok() {
            self.compare_batch(&forwards[..2], &poison)?;
        }
        for (index, Port { name, .. }) in self.signature.outputs.iter().enumerate() {
            if rows.iter().all(|row| looks_the_same(&row.outputs[index], &rows[0].outputs[index])) {
                return Err(format!("the probe cannot tell, as output {name:?} never changed"));
            }
        }
        Ok(())
    }

    /// Runs rows that `original` accepts, one at a time, on both.
    pub fn answers_as(&mut self, original: &mut (dyn Context + 'static)) -> Verdict<()> {
        let (_, rows) = Probe::new(original, self.signature).rows_that_run(|layouts| layouts)?;
        for row in rows {
            let outputs = self
                .run(&row.inputs)
                .map_err(|error| format!("the model fails on one row: {}", error.message()))?;
            let answers = row.outputs.iter().zip(&outputs);
            for (Port { name, .. }, (expected, actual)) in
                self.signature.outputs.iter().zip(answers)
            {
                if expected.layout != actual.layout || !agrees(expected, actual) {
                    return Err(format!("output {name:?} is no longer the original's"));
                }
            }
        }
        Ok(())
    }

    /// Runs rows as they are and padded to a bucket, and finds the outputs' axes to trim.
    pub fn padding(&mut self, mut padding: Padding) -> Verdict<Padding> {
        let buckets = &padding.buckets;
        let bucket = buckets
            .iter()
            .copied()
            .find(|&bucket| bucket >= 8)
            .unwrap_or(buckets[buckets.len() - 1]);
        let mut trimmed: Option<Vec<Vec<usize>>> = None;
        let mut failure = format!("no length is shorter than the bucket {bucket}");
        for length in [bucket / 2, bucket - 1].into_iter().filter(|&length| length > 0) {
            let shorten = |layouts: Vec<Layout>| {
                layouts
                    .iter()
                    .enumerate()
                    .map(|(at, layout)| padding.lengthen(at, layout, length))
                    .collect()
            };
            let rows = self.rows_that_run(shorten).map(|(_, rows)| rows);
            for row in rows.map_err(|reason| failure = reason).unwrap_or_default() {
                let axes = self.compare_padded(&row, &padding, length, bucket)?;
                if *trimmed.get_or_insert_with(|| axes.clone()) != axes {
                    return Err("the outputs' shapes do not follow the padded axis".into());
                }
            }
        }
        padding.trimmed = trimmed.ok_or(failure)?;
        Ok(padding)
    }

    /// At least two rows, of the first shape that the model accepts.
    fn rows_that_run(
        &mut self,
        adjust: impl Fn(Vec<Layout>) -> Vec<Layout>,
    ) -> Verdict<(Vec<Layout>, Vec<Row>)> {
        let mut failure =
            "the probe cannot tell, as it cannot make inputs of this type and size".into();
        for layouts in samples::one_row_layouts(self.signature).into_iter().map(adjust) {
            let rows = FLAVOURS.iter().map(|&flavour| self.row(&layouts, flavour));
            let rows: Vec<Row> = rows
                .filter_map(|row| row.map_err(|error| failure = cannot_tell(error)).ok())
                .collect();
            if rows.len() >= 2 {
                return Ok((layouts, rows));
            }
        }
        Err(failure)
    }

    fn row(&mut self, layouts: &[Layout], flavour: Flavour) -> Result<Row, Error> {
        let inputs = samples::make(self.signature, layouts, flavour, &mut self.random)?;
        Ok(Row { outputs: self.run(&inputs)?, inputs })
    }

    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        let outputs: Vec<_> = (0..self.signature.outputs.len()).collect();
        self.engine.run_from_host(inputs, &outputs)
    }

    /// `extra`, unless empty, is a last row whose answer does not matter.
    fn compare_batch(&mut self, rows: &[&Row], extra: &[Tensor]) -> Verdict<()> {
        let count = rows.len() + usize::from(!extra.is_empty());
        let stack = |index: usize| {
            let block = Tensor::zeros(rows[0].inputs[index].layout.with_axis(0, count))?;
            let sources = rows.iter().map(|row| &row.inputs[index]).chain(extra.get(index));
            for (at, source) in sources.enumerate() {
                block.rows(at..at + 1)?.copy_from(source)?;
            }
            Ok(block)
        };
        let inputs: Result<Vec<_>, Error> = (0..self.signature.inputs.len()).map(stack).collect();
        let outputs = inputs.and_then(|inputs| self.run(&inputs));
        let outputs = outputs
            .map_err(|error| format!("the model fails on {count} rows: {}", error.message()))?;
        for (index, (port, together)) in self.signature.outputs.iter().zip(&outputs).enumerate() {
            let name = &port.name;
            for (at, row) in rows.iter().enumerate() {
                let alone = &row.outputs[index];
                if together.layout != alone.layout.with_axis(0, count) {
                    return Err(format!(
                        "output {name:?} is {} for one row and {} for {count}",
                        alone.layout, together.layout
                    ));
                }
                if !agrees(alone, &together.rows(at..at + 1).map_err(cannot_tell)?) {
                    return Err(format!(
                        "a row of output {name:?} changes with the other rows of its batch"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Gives each output's axes that grew from `length` to `bucket`.
    fn compare_padded(
        &mut self,
        row: &Row,
        padding: &Padding,
        length: usize,
        bucket: usize,
    ) -> Verdict<Vec<Vec<usize>>> {
        let pad = |(index, input): (usize, &Tensor)| {
            let padded = Tensor::zeros(padding.lengthen(index, &input.layout, bucket))?;
            padding.fills[index]
                .iter()
                .try_for_each(|fill| padded.data.fill(fill))
                .map_err(memory_error)?;
            padded.copy_from(input).map(|_| padded)
        };
        let inputs: Result<Vec<_>, Error> = row.inputs.iter().enumerate().map(pad).collect();
        let outputs = inputs.and_then(|inputs| self.run(&inputs));
        let outputs = outputs
            .map_err(|error| format!("the model fails on length {bucket}: {}", error.message()))?;

        let mut trimmed = Vec::new();
        for ((port, plain), padded) in self.signature.outputs.iter().zip(&row.outputs).zip(&outputs)
        {
            let (name, short, long) = (&port.name, &plain.layout.shape, &padded.layout.shape);
            let axes: Vec<usize> =
                (0..long.len()).filter(|&axis| short.get(axis) != Some(&long[axis])).collect();
            let follows = |&axis: &usize| axis > 0 && (short[axis], long[axis]) == (length, bucket);
            if short.len() != long.len() || !axes.iter().all(follows) {
                return Err(format!(
                    "output {name:?} cannot be trimmed back: it is {short:?} at length {length} and {long:?} at {bucket}"
                ));
            }
            let cut = Tensor::zeros(plain.layout.clone())
                .and_then(|cut| cut.copy_from(padded).map(|_| cut));
            if !agrees(plain, &cut.map_err(cannot_tell)?) {
                return Err(format!(
                    "padding changes output {name:?}; the model may need another `fill`, or a mask"
                ));
            }
            trimmed.push(axes);
        }
        Ok(trimmed)
    }
}

pub fn cannot_tell(error: Error) -> String {
    format!("the probe cannot tell, as its inputs failed: {}", error.message())
}
