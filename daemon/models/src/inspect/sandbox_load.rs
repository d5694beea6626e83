//! Opens and checks a model in a short-lived child process, where a damaged file or a made-up
//! input can crash or hang an engine without harm.

use std::path::Path;
use std::time::Duration;

use anyhow::Context as _;
use pillion_engine::{Context, Options, SessionOptions, samples};
use pillion_onnx::frames::FrameSteps;
use pillion_onnx::rows::{self, Conditions, Doubt};
use pillion_protocol::device::Address;
use pillion_protocol::{Result, error, fail};
use pillion_tensor::signature::{Port, Signature};
use pillion_tensor::{Layout, Padding};
use serde::{Deserialize, Serialize};

use super::batch_check::{self, BatchCheck, Checked};
use super::decision::Decision;
use crate::backends::Engine;
use crate::child::{self, Child};
use crate::files::Source;
use crate::gpus;

const TIME_TO_OPEN: Duration = Duration::from_secs(30 * 60);
const TIME_TO_CHECK: Duration = Duration::from_secs(5 * 60);

pub const BATCH_IS_OFF: &str = "the setting `batch` is false";

/// What a model is checked with.
#[derive(Clone, Serialize, Deserialize)]
pub struct Checks {
    /// Whether it is the variant whose first axis is free that is checked.
    pub frees_first_axis: bool,
    /// The setting. If it is true, that stands in for a proof that cannot be had.
    pub batch: Option<bool>,
    /// A fixed number of rows is filled up, as for a repository's model.
    pub fills_fixed_rows: bool,
    pub padding: Option<Padding>,
    pub session: SessionOptions,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CheckResults {
    pub batching: Checked<Conditions>,
    /// `None` if none was asked for.
    pub padding: Option<Checked<Padding>>,
    /// Whether ONNX Runtime could open it on the CPU.
    pub runs_on_cpu: bool,
    /// A made-up input that it ran without harm, for [`samples::nth`].
    pub sample: Option<usize>,
    /// Why the engine of first choice could not open it.
    pub refusal: Option<String>,
    /// They hold for the variant, which is then what must be served.
    pub frees_first_axis: bool,
}

/// The child's argument. Its standard input is the model file.
#[derive(Serialize, Deserialize)]
struct Task {
    engine: String,
    /// The address of the GPU to open it on.
    pci: Option<String>,
    steps: Option<FrameSteps>,
    checks: Checks,
}

/// The lines of the child's standard output, in their order.
#[derive(Serialize, Deserialize)]
enum Report {
    Opened(Checked<()>),
    RunsOnCpu(bool),
    Batching(Checked<Conditions>),
    Padding(Checked<Padding>),
    Sample(usize),
}

pub fn run(
    decision: &Decision,
    checks: &Checks,
    progress: &mut dyn FnMut(&str),
) -> Result<CheckResults> {
    let mut results = CheckResults {
        batching: Ok(Conditions::default()),
        padding: None,
        runs_on_cpu: false,
        sample: None,
        refusal: None,
        frees_first_axis: checks.frees_first_axis,
    };
    // Each row of a built-in model's answer is that row of its input.
    let Some(file) = decision.source.file() else { return Ok(results) };
    // The `ref` target knows the same operators, and compiles in seconds.
    let engine = if decision.is_to_compile() { Engine::MIGRAPHX_REF } else { decision.engine };
    let task = Task {
        engine: engine.name.into(),
        pci: decision.gpus.first().map(|gpu| gpu.description().pci.clone()),
        steps: decision.source.steps().cloned(),
        checks: checks.clone(),
    };
    let name = decision.engine.name;
    progress(&format!("opening it with {name}"));
    let mut child = (file.file.try_clone())
        .and_then(|input| Child::start("sandbox-load", &task, &file.path, input))
        .map_err(|cause| error!(Unavailable, "cannot start a process to try the model: {cause}"))?;
    match child.next(TIME_TO_OPEN) {
        Ok(Report::Opened(Ok(()))) => {}
        Ok(Report::Opened(Err(reason))) => fail!(ModelError, "{reason}{}", child.last_error()),
        Ok(_) => fail!(ModelError, "the check at load went wrong"),
        Err(end) => fail!(ModelError, "{name} {end} while opening the model{}", child.last_error()),
    }
    results.runs_on_cpu = matches!(child.next(TIME_TO_OPEN), Ok(Report::RunsOnCpu(true)));

    let ended = |how: Option<String>| format!("the probe {}", how.unwrap_or("went wrong".into()));
    progress("checking that a batch changes no answer");
    results.batching = match child.next(TIME_TO_CHECK) {
        Ok(Report::Batching(outcome)) => outcome,
        other => Err(ended(other.err())),
    };
    if checks.padding.is_some() {
        progress("checking that padding changes no answer");
        results.padding = Some(match child.next(TIME_TO_CHECK) {
            Ok(Report::Padding(outcome)) => outcome,
            other => Err(ended(other.err())),
        });
    }
    if let Ok(Report::Sample(at)) = child.next(TIME_TO_CHECK) {
        results.sample = Some(at);
    }
    Ok(results)
}

/// The child's side.
pub fn serve(task: &str, path: &Path) -> anyhow::Result<()> {
    let (file, task): (_, Task) = (child::begin()?, serde_json::from_str(task)?);
    let (checks, is_variant) = (&task.checks, task.checks.frees_first_axis);
    let mut engine = Engine::named(&task.engine).context("there is no such engine")?;
    let opened = Source::read(path, Some(file)).and_then(|read| {
        let original =
            task.steps.clone().map_or(Ok(read.clone()), |steps| read.with_steps(steps))?;
        let source = if is_variant { original.with_first_axis_freed()? } else { original.clone() };
        // A variant must not cost the model its engine, which might compile it for one row only.
        Ok((task.open(engine, &source, if is_variant { 2 } else { 1 })?, source, original))
    });
    let refusal = opened.as_ref().map(drop).map_err(|error| error.message().to_owned());
    child::report(&Report::Opened(refusal))?;
    let Ok(((mut context, signature), source, original)) = opened else { return Ok(()) };

    // A compiled program warms up on zeros, and `ref` is too slow to be worth it.
    let needs_sample = engine.name != Engine::MIGRAPHX_REF.name;
    // What rows do to each other is the graph's doing, so the quickest engine can find it out.
    if engine.name != Engine::CPU.name
        && let Ok((quicker, _)) = task.open(Engine::CPU, &source, 1)
    {
        (context, engine) = (quicker, Engine::CPU);
    }
    child::report(&Report::RunsOnCpu(engine.name == Engine::CPU.name))?;

    let mut check = BatchCheck::new(&mut *context, &signature, checks.fills_fixed_rows);
    let batching = checks.batching(&source, &mut check).and_then(|conditions| {
        if is_variant {
            let (mut context, _) =
                task.open(engine, &original, 1).map_err(batch_check::cannot_tell)?;
            check.answers_as(&mut *context)?;
        }
        Ok(conditions)
    });
    child::report(&Report::Batching(batching))?;
    if let Some(padding) = checks.padding.clone() {
        child::report(&Report::Padding(check.padding(padding)))?;
    }
    let mut samples = (0..).map_while(|at| samples::nth(&signature, at).filter(|_| needs_sample));
    let sample = samples.position(|it| context.warm_up(&it, signature.outputs.len()).is_some());
    Ok(sample.map_or(Ok(()), |at| child::report(&Report::Sample(at)))?)
}

impl Checks {
    /// By the signature, by a proof, and then by running it.
    fn batching(&self, source: &Source, check: &mut BatchCheck<'_>) -> Checked<Conditions> {
        if self.batch == Some(false) {
            return Err(BATCH_IS_OFF.into());
        }
        check.signature()?;
        let no_graph = Doubt::Unproven("there is no ONNX file in which to follow its rows".into());
        match source.onnx().map_or(Err(no_graph), |model| rows::prove(&model.facts)) {
            Ok(conditions) => check.batching(true).map(|()| conditions),
            // Nobody can vouch for a variant that they have never seen.
            Err(Doubt::Unproven(why)) if !self.frees_first_axis => match self.batch {
                Some(_) => check.batching(false).map(|()| Conditions::default()),
                None => {
                    Err(format!("{why}; if no row affects another, say so with `batch = true`"))
                }
            },
            Err(Doubt::Mixes(why) | Doubt::Unproven(why)) => Err(why),
        }
    }
}

impl Task {
    /// Fails if the engine can take no input of any size that we try, with `rows` on a free first axis.
    fn open(&self, on: Engine, of: &Source, rows: usize) -> Result<(Box<dyn Context>, Signature)> {
        let address = on.api.zip(self.pci.clone()).map(|(api, pci)| Address { api, pci });
        // With TF32, an answer would depend on which kernel its batch's size selects.
        let session = self.checks.session.clone();
        let options = Options { allows_tf32: false, session, ..Options::default() };
        let opened = on.load(of, address.as_ref().map(gpus::find).transpose()?, options)?;
        let (signature, mut context) = (opened.signature().clone(), opened.context()?);
        let with_rows = |(port, layout): (&Port, Layout)| match port.is_free(0) {
            true => layout.with_axis(0, rows),
            false => layout,
        };
        let mut outcome = Ok(());
        for layouts in samples::one_row_layouts(&signature) {
            let layouts: Vec<_> = signature.inputs.iter().zip(layouts).map(with_rows).collect();
            outcome = context.prepare(&layouts);
            if outcome.is_ok() {
                break;
            }
        }
        outcome.map(|()| (context, signature))
    }
}
