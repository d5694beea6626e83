//! Compares a compiled program's answers with those of ONNX Runtime on the CPU, on made-up inputs.
//! Either engine may crash or hang on those, so this is for child processes.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use pillion_engine::{Context, OnnxModel, Options, samples};
use pillion_engine_migraphx::Precision;
use pillion_onnx::{Values, is_among};
use pillion_protocol::{DType, ErrorKind, Result, error};
use pillion_tensor::signature::Signature;
use pillion_tensor::{Layout, Tensor, values};
use serde::{Deserialize, Serialize};

use crate::backends::Engine;
use crate::files::Source;

/// Once a sample has agreed, further ones are tried only within this time.
const TIME_FOR_MORE: Duration = Duration::from_secs(5);
/// For one run of a graph with a `Loop`.
const TIME_TO_LOOP: Duration = Duration::from_secs(60);
/// A rounding error in their inputs can change their results outright.
const STEPS: &str = "ArgMax ArgMin Ceil DynamicQuantizeLinear Equal Floor Greater GreaterOrEqual \
    Hardmax Less LessOrEqual QuantizeLinear Round Sign TopK";
/// A graph with steps may have one value in so many beyond the tolerance.
const STRAYS: usize = 100;
/// And any graph so many times those that rounding its inputs puts there.
const SENSITIVITY: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
pub enum Verdict {
    /// With a line for each output.
    Agrees(Vec<String>),
    Differs(String),
    /// The CPU could run none of the made-up inputs.
    Inconclusive(String),
    /// There is nothing to compare with.
    Unchecked(String),
}

/// The model on the CPU.
pub struct Reference {
    context: Box<dyn Context>,
    signature: Signature,
    tolerance: Tolerance,
    has_steps: bool,
    has_loop: bool,
}

#[derive(Clone, Copy)]
struct Tolerance {
    /// Of one number.
    rounding: f64,
    relative: f64,
    absolute: f64,
    /// `relative` is of an output's largest value, and not of each value or their root mean square.
    is_of_largest: bool,
}

/// How far one output is from what it should be.
#[derive(Default)]
struct Gap {
    beyond: usize,
    count: usize,
    /// The pair that is furthest apart, the right one first.
    widest: (f64, f64),
    largest: f64,
}

impl Verdict {
    pub fn unrelated() -> Self {
        Self::Unchecked("the ONNX file beside it has other inputs or outputs".into())
    }

    /// Why the program may not serve.
    pub fn objection(&self) -> Option<String> {
        match self {
            Self::Differs(how) => {
                Some(format!("MIGraphX answers differently from ONNX Runtime: {how}"))
            }
            Self::Inconclusive(why) => Some(format!("its answers cannot be checked: {why}")),
            Self::Agrees(_) | Self::Unchecked(_) => None,
        }
    }
}

impl Reference {
    /// `precision` is the one that the program was compiled with.
    pub fn open(
        source: &Source,
        precision: Precision,
    ) -> Result<std::result::Result<Self, Verdict>> {
        let (Source::Onnx(model) | Source::Mxr { twin: Some(model), .. }) = source else {
            return Ok(Err(Verdict::Unchecked("there is no ONNX file to compare with".into())));
        };
        let opened = Engine::CPU.load(&Source::Onnx(model.clone()), None, Options::default());
        let context = match opened.and_then(|opened| opened.context()) {
            Ok(context) => context,
            Err(error) if error.kind() == ErrorKind::Overloaded => return Err(error),
            Err(error) => return Ok(Err(Verdict::Unchecked(error.message().into()))),
        };
        let operators = &model.facts.operators;
        Ok(Ok(Self {
            context,
            signature: model.facts.signature.clone(),
            tolerance: Tolerance::new(model, precision),
            has_steps: operators.iter().any(|op| is_among(op, STEPS)) || gives_integers(model),
            has_loop: operators.contains("Loop"),
        }))
    }

    /// Whether a program has the model's inputs and outputs, in their order.
    pub fn fits(&self, program: &Signature) -> bool {
        let names = |it: &Signature| -> Vec<_> {
            it.inputs.iter().chain(&it.outputs).map(|port| port.name.clone()).collect()
        };
        names(&self.signature) == names(program)
    }

    /// A program warms up on zeros, and nothing could stop a GPU that loops on them for ever.
    pub fn check_zeros(&mut self, layouts: &[Layout]) -> Result<Option<Verdict>> {
        if !self.has_loop {
            return Ok(None);
        }
        let zeros: Vec<_> = layouts.iter().cloned().map(Tensor::zeros).collect::<Result<_>>()?;
        let endless = self.run(&zeros).err().filter(|it| it.kind() == ErrorKind::DeadlineExceeded);
        Ok(endless.map(|error| Verdict::Inconclusive(error.message().into())))
    }

    /// `program` takes `layouts`, and [fits](Reference::fits).
    pub fn judge(&mut self, program: &mut dyn Context, layouts: &[Layout]) -> Result<Verdict> {
        let (started, mut random) = (Instant::now(), fastrand::Rng::with_seed(1));
        let (mut agreed, mut differed, mut failure) = (Vec::new(), Vec::new(), None);
        for distribution in samples::for_answers(layouts) {
            if !agreed.is_empty() && differed.is_empty() && started.elapsed() > TIME_FOR_MORE {
                break;
            }
            let inputs = samples::make(&self.signature, layouts, distribution, &mut random)?;
            // The CPU goes first, since it refuses an index at which a GPU would fault.
            let expected = match self.run(&inputs) {
                Ok(expected) => expected,
                Err(error) if error.kind() == ErrorKind::Overloaded => return Err(error),
                Err(error) => {
                    match failure.insert(error).kind() {
                        ErrorKind::DeadlineExceeded => break,
                        _ => continue,
                    };
                }
            };
            // Engines may differ in what they make of a NaN on the way.
            let is_finite = |it: &Tensor| numbers(it).iter().all(|value| value.is_finite());
            if !agreed.is_empty() && !expected.iter().all(is_finite) {
                continue;
            }
            let actual = program.run_from_host(&inputs, &Vec::from_iter(0..expected.len()))?;
            match self.compare(&inputs, &expected, &actual, &mut random) {
                Ok(lines) => agreed.push(lines),
                Err(how) => differed.push(how),
            }
        }
        // Rounding that tips a step does so for some inputs only.
        let is_outvoted = self.has_steps && agreed.len() > differed.len();
        Ok(match (agreed.into_iter().next(), differed.into_iter().next()) {
            (_, Some(how)) if !is_outvoted => Verdict::Differs(how),
            (Some(lines), _) => Verdict::Agrees(lines),
            (None, _) => Verdict::Inconclusive(format!(
                "made-up inputs fail on the CPU: {}",
                failure.as_ref().map_or("", |error| error.message())
            )),
        })
    }

    fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let outputs = Vec::from_iter(0..self.signature.outputs.len());
        let interrupt = self.context.interrupt().filter(|_| self.has_loop);
        let (running, ended) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                if let Some(interrupt) = interrupt
                    && ended.recv_timeout(TIME_TO_LOOP) == Err(RecvTimeoutError::Timeout)
                {
                    let time = humantime::format_duration(TIME_TO_LOOP);
                    interrupt.set(Some(error!(DeadlineExceeded, "its Loop ran for over {time}")));
                }
            });
            let _running = running;
            self.context.run_from_host(inputs, &outputs)
        })
    }

    /// A line for each output, or else one for the first that differs.
    fn compare(
        &mut self,
        inputs: &[Tensor],
        expected: &[Tensor],
        actual: &[Tensor],
        random: &mut fastrand::Rng,
    ) -> std::result::Result<Vec<String>, String> {
        let (tolerance, mut lines, mut disturbed) = (self.tolerance, Vec::new(), None);
        for (at, (right, given)) in expected.iter().zip(actual).enumerate() {
            let name = self.signature.outputs[at].name.clone();
            if right.layout != given.layout {
                return Err(format!(
                    "output {name:?} is {}, and not {}",
                    given.layout, right.layout
                ));
            }
            let gap = tolerance.gap(right, given);
            let strays = if self.has_steps { gap.count / STRAYS } else { 0 };
            if gap.beyond > strays {
                let disturbed = disturbed.get_or_insert_with(|| {
                    let inputs = inputs.iter().map(|input| tolerance.disturb(input, random));
                    inputs.collect::<Result<Vec<_>>>().and_then(|inputs| self.run(&inputs))
                });
                let natural =
                    disturbed.as_ref().map_or(0, |it| tolerance.gap(right, &it[at]).beyond);
                if gap.beyond > strays + SENSITIVITY * natural {
                    return Err(gap.describe(&name));
                }
            }
            lines.push(gap.describe(&name));
        }
        Ok(lines)
    }
}

impl Tolerance {
    fn new(model: &OnnxModel, precision: Precision) -> Self {
        let values = Values::new(&model.facts);
        let is_quantized = |op: &String| op.contains("Quantize") || op.starts_with("QLinear");
        let (rounding, relative, absolute, is_of_largest) =
            if precision == Precision::Bf16 || values.has(DType::BFloat16) {
                (8e-3, 0.2, 1e-2, true)
            } else if precision == Precision::Fp16
                || values.has(DType::Float16)
                || model.facts.operators.iter().any(is_quantized)
            {
                (1e-3, 0.05, 1e-3, true)
            } else {
                (1e-5, 0.005, 1e-5, false)
            };
        Self { rounding, relative, absolute, is_of_largest }
    }

    /// Over the places where `expected` is finite. Integers must be equal.
    fn gap(self, expected: &Tensor, actual: &Tensor) -> Gap {
        let pairs = numbers(expected).into_iter().zip(numbers(actual));
        let pairs: Vec<_> = pairs.filter(|(expected, _)| expected.is_finite()).collect();
        let largest = pairs.iter().map(|pair| pair.0.abs()).fold(0.0, f64::max);
        let mean_square =
            pairs.iter().map(|pair| pair.0 * pair.0).sum::<f64>() / pairs.len() as f64;
        let typical = if self.is_of_largest { largest } else { mean_square.sqrt() };
        let is_float = values::is_float(expected.layout.dtype);
        let allowed = |value: f64| match is_float {
            true => self.absolute + self.relative * value.abs().max(typical),
            false => 0.0,
        };
        let distance = |pair: &(f64, f64)| (pair.0 - pair.1).abs();
        let within = pairs.iter().filter(|pair| distance(pair) <= allowed(pair.0)).count();
        let widest = pairs.iter().copied().max_by(|a, b| distance(a).total_cmp(&distance(b)));
        let (count, widest) = (pairs.len(), widest.unwrap_or_default());
        Gap { beyond: count - within, count, widest, largest }
    }

    /// As if it had been rounded.
    fn disturb(self, input: &Tensor, random: &mut fastrand::Rng) -> Result<Tensor> {
        let dtype = input.layout.dtype;
        if !values::is_float(dtype) {
            return Ok(input.clone());
        }
        let disturbed = |it: f64| it * (1.0 + self.rounding * (2.0 * random.f64() - 1.0));
        let all = numbers(input).into_iter().map(disturbed);
        let bytes: Vec<_> = all.flat_map(|value| values::encode(dtype, value)).collect();
        Tensor::from_bytes(input.layout.clone(), &bytes)
    }
}

impl Gap {
    fn describe(&self, name: &str) -> String {
        let &Self { beyond, count, widest: (expected, actual), largest } = self;
        let by = (expected - actual).abs();
        match beyond {
            0 if by == 0.0 => format!("output {name:?} is equal"),
            0 => format!("output {name:?} is within {by:.1e}, and its values reach {largest:.1e}"),
            _ => format!(
                "output {name:?} differs in {beyond} of {count} values, by up to {by:.1e} \
                 ({actual:.4e} for {expected:.4e})"
            ),
        }
    }
}

/// From floats, and so by some step.
fn gives_integers(model: &OnnxModel) -> bool {
    let Signature { inputs, outputs } = &model.facts.signature;
    inputs.iter().filter_map(|port| port.dtype).any(values::is_float)
        && !outputs.iter().filter_map(|port| port.dtype).all(values::is_float)
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    values::decode(tensor.layout.dtype, &tensor.data.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn floats(values: &[f32]) -> Tensor {
        let bytes: Vec<_> = values.iter().flat_map(|it| it.to_le_bytes()).collect();
        Tensor::from_bytes(Layout::new(DType::Float32, &[values.len()]), &bytes).unwrap()
    }

    #[test]
    fn rounding_passes_and_a_wrong_or_missing_number_does_not() {
        let tolerance =
            Tolerance { rounding: 1e-5, relative: 0.005, absolute: 1e-5, is_of_largest: false };
        let expected = floats(&[1.0, -2.0, 0.0, f32::NAN]);
        let beyond = |actual| tolerance.gap(&expected, &floats(actual)).beyond;
        assert_eq!(beyond(&[1.001, -2.001, 0.001, 7.0]), 0);
        assert_eq!(beyond(&[1.1, -2.0, 0.0, 7.0]), 1);
        assert_eq!(beyond(&[f32::NAN, f32::INFINITY, 0.0, 7.0]), 2);
    }
}
