//! Finds out by running a model whether batching would change its answers. It is the second line,
//! behind the proof.

use std::fmt::Display;
use std::iter::zip;

use pillion_engine::samples::{self, DISTRIBUTIONS, Distribution, FOR_MASKS, NOT_A_NUMBER};
use pillion_engine::{Context, difference, looks_the_same};
use pillion_protocol::{DType, Error};
use pillion_tensor::copy::Rows;
use pillion_tensor::signature::{Axis, BatchAxis, Port, Signature};
use pillion_tensor::{Layout, Tensor, memory_error, values};

/// The error says why not, for people.
pub type Checked<T> = Result<T, String>;

pub const EXPORT_AGAIN: &str = "export the model with a free batch axis, as `dynamic_shapes` or \
    `dynamic_axes` does in PyTorch's torch.onnx.export";

const CANNOT_TELL: &str = "the probe cannot tell";
/// The rows of each batch that it tries.
const ROWS: usize = 4;
/// How many of the numbers that the graph compares an input with are tried.
const LIKELY_VALUES: usize = 4;
/// A batch of another size gets other kernels, whose rounding some graphs magnify: Magika's, which
/// takes a variance as a difference of two sums, by over 100 times.
const SLACK_WITH_A_PROOF: f64 = 500.0;

pub struct BatchCheck<'a> {
    engine: &'a mut dyn Context,
    /// Present if it runs the batches, and `engine` only rows alone.
    for_batches: Option<Box<dyn Context>>,
    pub(super) signature: Signature,
    /// Present if the engine takes just so many rows, though `signature` leaves them free.
    pub(super) fixed_rows: Option<usize>,
    /// For each input with no batch axis, any number to fill it with in place of made-up ones.
    fills: Vec<Option<f64>>,
    /// The made-up values of those inputs.
    of_unbatched: Distribution,
    random: fastrand::Rng,
}

/// Inputs, and the model's answer to them alone.
pub(super) struct Row {
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    pub distribution: Distribution,
}

impl<'a> BatchCheck<'a> {
    pub fn new(engine: &'a mut dyn Context, signature: &Signature, fills_rows: bool) -> Self {
        let mut signature = signature.clone();
        let fixed_rows = fills_rows.then(|| free_fixed_rows(&mut signature)).flatten();
        let (fills, random) = (vec![None; signature.inputs.len()], fastrand::Rng::with_seed(1));
        let (for_batches, of_unbatched) = (None, DISTRIBUTIONS[0]);
        Self { engine, for_batches, signature, fixed_rows, fills, of_unbatched, random }
    }

    /// Fails if the signature alone rules batching out, wherever the rows lie.
    pub fn types(&self) -> Checked<()> {
        self.each_port(|port, is_input| match (port.dtype, &port.shape) {
            (Some(DType::Bytes), _) => Some("holds strings, which the probe cannot make up".into()),
            (None, _) | (_, None) if is_input => Some("has no declared type or shape".into()),
            _ => None,
        })?;
        if self.signature.inputs.is_empty() {
            Err("the model has no inputs".into())
        } else {
            Ok(())
        }
    }

    /// Fails unless each batch axis is declared free.
    pub fn batch_axes(&self) -> Checked<()> {
        self.each_port(|port, _| {
            let at = port.batch_axis.get()?;
            match (at, port.shape.as_ref()?.get(at)) {
                (0, None) => Some("is a scalar, so it has no batch axis".into()),
                (0, Some(Axis::Fixed(rows))) => {
                    Some(format!("has a fixed first axis of {rows}; {EXPORT_AGAIN}"))
                }
                (_, Some(Axis::Fixed(rows))) => Some(format!(
                    "has its rows on axis {at}, which is fixed at {rows}; {EXPORT_AGAIN}"
                )),
                _ => None,
            }
        })
    }

    fn each_port(&self, fault: impl Fn(&Port, bool) -> Option<String>) -> Checked<()> {
        let Signature { inputs, outputs } = &self.signature;
        let find = |role, ports: &[Port]| {
            let is_input = role == "input";
            ports
                .iter()
                .find_map(|it| Some(format!("{role} {:?} {}", it.name, fault(it, is_input)?)))
        };
        find("input", inputs).or_else(|| find("output", outputs)).map_or(Ok(()), Err)
    }

    /// Probes once for each choice of the inputs that have no batch axis: of the `likely` numbers of
    /// each input, and of made-up ones. A choice of which it cannot tell is left to the others.
    pub fn batching(&mut self, is_proven: bool, likely: &[Vec<f64>]) -> Checked<()> {
        let is_unbatched = |port: &Port| port.batch_axis == BatchAxis::Absent;
        let likely: Vec<_> = (self.signature.inputs.iter().enumerate())
            .map(|(at, port)| likely.get(at).filter(|_| is_unbatched(port)))
            .collect();
        let given =
            likely.iter().flatten().map(|it| it.len()).max().unwrap_or(0).min(LIKELY_VALUES);
        let made_up = match self.signature.inputs.iter().any(is_unbatched) {
            true => &FOR_MASKS[..],
            false => &DISTRIBUTIONS[..1],
        };
        let choices = (0..given).map(|at| (Some(at), DISTRIBUTIONS[0]));
        let (mut passed, mut first_doubt) = (None, None);
        for (at, distribution) in choices.chain(made_up.iter().map(|&it| (None, it))) {
            let fill = |own: &Option<&Vec<f64>>| (*own)?.get(at?).or((*own)?.first()).copied();
            (self.fills, self.of_unbatched) = (likely.iter().map(fill).collect(), distribution);
            match self.probe(is_proven) {
                Ok(()) => _ = passed.get_or_insert((self.fills.clone(), distribution)),
                Err(why) if why.starts_with(CANNOT_TELL) => _ = first_doubt.get_or_insert(why),
                Err(why) => return Err(why),
            }
        }
        (self.fills, self.of_unbatched) = passed.ok_or(first_doubt.unwrap_or_default())?;
        Ok(())
    }

    /// As [`BatchCheck::batching`] with a proof, where another graph runs the batches.
    pub fn batching_on(&mut self, other: Box<dyn Context>, likely: &[Vec<f64>]) -> Checked<()> {
        self.for_batches = Some(other);
        let outcome = self.batching(true, likely);
        self.for_batches = None;
        outcome
    }

    /// Runs very different rows alone, together, and at the same places among other neighbours.
    fn probe(&mut self, is_proven: bool) -> Checked<()> {
        let (layouts, rows) = self.rows_that_run(&DISTRIBUTIONS, |layouts| layouts)?;
        for (index, port) in self.batched_outputs() {
            if rows.iter().any(|row| port.rows(&row.outputs[index].layout) != Some(1)) {
                return Err(format!("output {:?} has no batch axis", port.name));
            }
        }
        // Multiplying by zero hides a neighbour's numbers, but not its NaNs.
        let poison = self.row(&layouts, NOT_A_NUMBER).ok();
        let count = self.fixed_rows.unwrap_or(ROWS).min(ROWS);
        let first: Vec<_> = rows.iter().cycle().take(count).collect();
        let answers = self.run_together(&first)?;
        for kept in [0, 1] {
            let other = |at: usize| match &poison {
                Some(poison) if at == 1 => poison,
                _ => &rows[(at + (rows.len() - 2).max(1)) % rows.len()],
            };
            let pick = |at: usize| if at % 2 == kept { first[at] } else { other(at) };
            let changed = self.run_together(&(0..count).map(pick).collect::<Vec<_>>())?;
            for (before, after) in answers.iter().zip(&changed).skip(kept).step_by(2) {
                self.compare(before, after, 1.0, "changes with the other rows of its batch")?;
            }
        }
        let slack = if is_proven { SLACK_WITH_A_PROOF } else { 1.0 };
        for (row, answer) in first.iter().zip(&answers) {
            self.compare(&row.outputs, answer, slack, "changes when its row joins a batch")?;
        }
        for (index, Port { name, .. }) in self.batched_outputs() {
            if rows.iter().all(|row| looks_the_same(&row.outputs[index], &rows[0].outputs[index])) {
                return Err(format!("{CANNOT_TELL}, as output {name:?} never changed"));
            }
        }
        Ok(())
    }

    fn batched_outputs(&self) -> impl Iterator<Item = (usize, &Port)> {
        self.signature
            .outputs
            .iter()
            .enumerate()
            .filter(|(_, port)| port.batch_axis.get().is_some())
    }

    /// Runs rows that `original` accepts, one at a time, on both.
    pub fn answers_as(&mut self, original: &mut dyn Context) -> Checked<()> {
        let mut original = BatchCheck::new(original, &self.signature, false);
        for Row { inputs, outputs, .. } in
            original.rows_that_run(&DISTRIBUTIONS, |layouts| layouts)?.1
        {
            let own = self.run(&inputs).map_err(fails_on("one row"))?;
            self.compare(&outputs, &own, SLACK_WITH_A_PROOF, "is no longer the original's")?;
        }
        Ok(())
    }

    /// At least two rows, of the first shape that the model accepts.
    pub(super) fn rows_that_run(
        &mut self,
        distributions: &[Distribution],
        adjust: impl Fn(Vec<Layout>) -> Vec<Layout>,
    ) -> Checked<(Vec<Layout>, Vec<Row>)> {
        let mut failure = format!("{CANNOT_TELL}, as it cannot make inputs of this type and size");
        let mut shapes: Vec<_> =
            samples::one_row_layouts(&self.signature).into_iter().map(adjust).collect();
        shapes.dedup();
        for layouts in shapes {
            let rows = distributions.iter().map(|&distribution| self.row(&layouts, distribution));
            let rows: Vec<Row> = rows
                .filter_map(|row| row.map_err(|error| failure = cannot_tell(error)).ok())
                .collect();
            if rows.len() >= 2 {
                return Ok((layouts, rows));
            }
        }
        Err(failure)
    }

    fn row(&mut self, layouts: &[Layout], distribution: Distribution) -> Result<Row, Error> {
        let mut inputs = samples::make(&self.signature, layouts, distribution, &mut self.random)?;
        if self.signature.unbatched(&inputs).next().is_some() {
            // The same seed gives every row the same.
            let random = &mut fastrand::Rng::with_seed(1);
            let same = samples::make(&self.signature, layouts, self.of_unbatched, random)?;
            for (at, input) in same.into_iter().enumerate() {
                let fill = self.fills[at].map(|fill| values::encode(input.layout.dtype, fill));
                fill.map(|fill| input.data.fill(&fill)).transpose().map_err(memory_error)?;
                if self.signature.inputs[at].batch_axis == BatchAxis::Absent {
                    inputs[at] = input;
                }
            }
        }
        Ok(Row { outputs: self.run(&inputs)?, inputs, distribution })
    }

    pub(super) fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        let outputs: Vec<_> = (0..self.signature.outputs.len()).collect();
        let (Some(all), Some(own)) = (self.fixed_rows, inputs[0].layout.rows()) else {
            return self.engine.run_from_host(inputs, &outputs);
        };
        let filled = |input: &Tensor| {
            let rows = (0..all).map(|at| input.rows(at % own..at % own + 1));
            stack(BatchAxis::FIRST, rows.collect::<Result<_, _>>()?)
        };
        let inputs: Vec<_> = inputs.iter().map(filled).collect::<Result<_, _>>()?;
        self.engine.run_from_host(&inputs, &outputs)?.iter().map(|it| it.rows(0..own)).collect()
    }

    /// Gives each row's outputs.
    fn run_together(&mut self, rows: &[&Row]) -> Checked<Vec<Vec<Tensor>>> {
        let count = rows.len();
        let input = |(index, port): (usize, &Port)| {
            stack(port.batch_axis, rows.iter().map(|row| row.inputs[index].clone()).collect())
        };
        let inputs: Result<Vec<_>, _> =
            self.signature.inputs.iter().enumerate().map(input).collect();
        let all = Vec::from_iter(0..self.signature.outputs.len());
        let outputs = inputs.and_then(|inputs| match &mut self.for_batches {
            Some(other) => other.run_from_host(&inputs, &all),
            None => self.run(&inputs),
        });
        let outputs = outputs.map_err(fails_on(format!("{count} rows")))?;
        for (index, port @ Port { name, .. }) in self.signature.outputs.iter().enumerate() {
            let (one, all) = (&rows[0].outputs[index].layout, &outputs[index].layout);
            if *all != port.with_rows(one, count) {
                return Err(format!("output {name:?} is {one} for one row and {all} for {count}"));
            }
        }
        let of_row = |at| {
            let outputs = zip(&self.signature.outputs, &outputs);
            outputs.map(|(port, output)| row_of(port.batch_axis, output, at)).collect()
        };
        (0..count).map(of_row).collect::<Result<_, _>>().map_err(cannot_tell)
    }

    /// `fault` is what a difference means.
    fn compare(&self, old: &[Tensor], new: &[Tensor], slack: f64, fault: &str) -> Checked<()> {
        for (Port { name, .. }, (old, new)) in zip(&self.signature.outputs, zip(old, new)) {
            let (from, to) = (&old.layout, &new.layout);
            if from != to {
                return Err(format!("output {name:?} {fault}, from {from} to {to}"));
            } else if let Some(difference) = difference(old, new, slack) {
                return Err(format!("output {name:?} {fault}, {difference}"));
            }
        }
        Ok(())
    }
}

/// Of single rows.
fn stack(axis: BatchAxis, mut rows: Vec<Tensor>) -> Result<Tensor, Error> {
    let Some(axis) = axis.get() else { return Ok(rows.swap_remove(0)) };
    let block = Tensor::zeros(rows[0].layout.with_axis(axis, rows.len()))?;
    for (to, row) in rows.iter().enumerate() {
        block.copy_rows_from(row, Some(Rows { axis, to, from: 0, count: 1 }))?;
    }
    Ok(block)
}

fn row_of(axis: BatchAxis, block: &Tensor, from: usize) -> Result<Tensor, Error> {
    let Some(axis) = axis.get() else { return Ok(block.clone()) };
    let row = Tensor::zeros(block.layout.with_axis(axis, 1))?;
    row.copy_rows_from(block, Some(Rows { axis, to: 0, from, count: 1 })).map(|_| row)
}

/// For a model whose every tensor has the same number of rows above 1. Gives that number.
pub fn free_fixed_rows(signature: &mut Signature) -> Option<usize> {
    let ports = signature.inputs.iter_mut().chain(&mut signature.outputs);
    let firsts: Vec<_> =
        ports.map(|port| port.shape.as_mut()?.first_mut()).collect::<Option<_>>()?;
    let &&mut Axis::Fixed(rows @ 2..) = firsts.first()? else { return None };
    firsts.iter().all(|axis| **axis == Axis::Fixed(rows)).then_some(())?;
    firsts.into_iter().for_each(|axis| *axis = Axis::Free(None));
    Some(rows)
}

pub(super) fn fails_on(what: impl Display) -> impl Fn(Error) -> String {
    move |error| format!("the model fails on {what}: {}", error.message())
}

pub fn cannot_tell(error: Error) -> String {
    format!("{CANNOT_TELL}, as its inputs failed: {}", error.message())
}
