//! Finds out by running a model whether batching would change its answers. It is the second line,
//! behind the proof.

use std::fmt::Display;
use std::iter::zip;

use pillion_engine::samples::{self, DISTRIBUTIONS, Distribution, NOT_A_NUMBER};
use pillion_engine::{Context, difference, looks_the_same};
use pillion_protocol::{DType, Error};
use pillion_tensor::signature::{Axis, Port, Signature};
use pillion_tensor::{Layout, Tensor};

/// The error says why not, for people.
pub type Checked<T> = Result<T, String>;

pub const EXPORT_AGAIN: &str = "export the model with a free batch axis, as `dynamic_shapes` or \
    `dynamic_axes` does in PyTorch's torch.onnx.export";

/// The rows of each batch that it tries.
const ROWS: usize = 4;
/// A batch of another size gets other kernels, whose rounding some graphs magnify: Magika's, which
/// takes a variance as a difference of two sums, by over 100 times.
const SLACK_WITH_A_PROOF: f64 = 500.0;

pub struct BatchCheck<'a> {
    engine: &'a mut dyn Context,
    pub(super) signature: Signature,
    /// Present if the engine takes just so many rows, though `signature` leaves them free.
    fixed_rows: Option<usize>,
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
        Self { engine, signature, fixed_rows, random: fastrand::Rng::with_seed(1) }
    }

    /// Fails if the signature alone rules batching out.
    pub fn signature(&self) -> Checked<()> {
        let Signature { inputs, outputs } = &self.signature;
        let check = |role: &str, port: &Port| {
            let fault = match (port.dtype, port.shape.as_deref()) {
                (Some(DType::Bytes), _) => "holds strings, which the probe cannot make up",
                (_, Some([])) => "is a scalar, so it has no batch axis",
                (_, Some([Axis::Fixed(rows), ..])) => {
                    &format!("has a fixed first axis of {rows}; {EXPORT_AGAIN}")
                }
                (None, _) | (_, None) if role == "input" => "has no declared type or shape",
                _ => return Ok(()),
            };
            Err(format!("{role} {:?} {fault}", port.name))
        };
        inputs.iter().try_for_each(|port| check("input", port))?;
        outputs.iter().try_for_each(|port| check("output", port))?;
        if inputs.is_empty() { Err("the model has no inputs".into()) } else { Ok(()) }
    }

    /// Runs very different rows alone, together, and at the same places among other neighbours.
    pub fn batching(&mut self, is_proven: bool) -> Checked<()> {
        let (layouts, rows) = self.rows_that_run(&DISTRIBUTIONS, |layouts| layouts)?;
        for (index, Port { name, .. }) in self.signature.outputs.iter().enumerate() {
            if rows.iter().any(|row| row.outputs[index].layout.rows() != Some(1)) {
                return Err(format!("output {name:?} has no batch axis"));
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
        for (index, Port { name, .. }) in self.signature.outputs.iter().enumerate() {
            if rows.iter().all(|row| looks_the_same(&row.outputs[index], &rows[0].outputs[index])) {
                return Err(format!("the probe cannot tell, as output {name:?} never changed"));
            }
        }
        Ok(())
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
        let mut failure =
            "the probe cannot tell, as it cannot make inputs of this type and size".into();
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
        let inputs = samples::make(&self.signature, layouts, distribution, &mut self.random)?;
        Ok(Row { outputs: self.run(&inputs)?, inputs, distribution })
    }

    pub(super) fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        let outputs: Vec<_> = (0..self.signature.outputs.len()).collect();
        let (Some(all), Some(own)) = (self.fixed_rows, inputs[0].layout.rows()) else {
            return self.engine.run_from_host(inputs, &outputs);
        };
        let filled = |input: &Tensor| {
            stack((0..all).map(|at| input.rows(at % own..at % own + 1)).collect::<Result<_, _>>()?)
        };
        let inputs: Vec<_> = inputs.iter().map(filled).collect::<Result<_, _>>()?;
        self.engine.run_from_host(&inputs, &outputs)?.iter().map(|it| it.rows(0..own)).collect()
    }

    /// Gives each row's outputs.
    fn run_together(&mut self, rows: &[&Row]) -> Checked<Vec<Vec<Tensor>>> {
        let count = rows.len();
        let input =
            |index: usize| stack(rows.iter().map(|row| row.inputs[index].clone()).collect());
        let inputs: Result<Vec<_>, Error> = (0..self.signature.inputs.len()).map(input).collect();
        let outputs = inputs.and_then(|inputs| self.run(&inputs));
        let outputs = outputs.map_err(fails_on(format!("{count} rows")))?;
        for (index, Port { name, .. }) in self.signature.outputs.iter().enumerate() {
            let (one, all) = (&rows[0].outputs[index].layout, &outputs[index].layout);
            if *all != one.with_axis(0, count) {
                return Err(format!("output {name:?} is {one} for one row and {all} for {count}"));
            }
        }
        let of_row = |at| outputs.iter().map(|output| output.rows(at..at + 1)).collect();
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
fn stack(rows: Vec<Tensor>) -> Result<Tensor, Error> {
    let block = Tensor::zeros(rows[0].layout.with_axis(0, rows.len()))?;
    for (at, row) in rows.iter().enumerate() {
        block.rows(at..at + 1)?.copy_from(row)?;
    }
    Ok(block)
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
    format!("the probe cannot tell, as its inputs failed: {}", error.message())
}
