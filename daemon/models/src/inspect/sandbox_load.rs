//! Opens and checks a model in a short-lived child process, where a damaged file or a made-up
//! input can crash or hang an engine without harm.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use itertools::Itertools;
use pillion_engine::{Context, Optimization, Options, SessionOptions, samples};
use pillion_engine_migraphx::Precision;
use pillion_onnx::Edits;
use pillion_onnx::rows::{self, Conditions, Doubt};
use pillion_onnx::{convolutions, scalars};
use pillion_protocol::device::Address;
use pillion_protocol::{Result, fail};
use pillion_tensor::signature::{BatchAxis, Port, Signature};
use pillion_tensor::{Layout, Padding, check_memory, working_memory};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::batch_check::{self, BatchCheck, Checked};
use super::pad_check;
use crate::answers::Reference;
use crate::backends::Engine;
use crate::child;
use crate::files::Source;
use crate::gpus;

/// Of CPU time, once the model is open.
const TIME_TO_PROBE: Duration = Duration::from_secs(5 * 60);
const CLOCK_POLL: Duration = Duration::from_millis(20);
/// Made-up inputs can ask for any amount. They get a quarter of what is free, and at least this.
const PROBE_BYTES: usize = 1 << 30;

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
    /// Nobody asked for it, and it is of no use without batches.
    pub is_padding_optional: bool,
    /// Whether the settings let requests share a batch.
    pub may_batch: bool,
    pub session: SessionOptions,
}

/// The child's argument. Its standard input is the model file.
#[derive(Clone, Serialize, Deserialize)]
pub struct Task {
    pub engine: String,
    /// The address of the GPU to open it on.
    pub pci: Option<String>,
    pub edits: Option<Edits>,
    /// Whether it is the model's body that is checked.
    pub is_cut: bool,
    /// For a program that came compiled.
    pub checks_answers: bool,
    pub checks: Checks,
    /// After so much CPU time, nobody waits for it. Opening the original does not count, unless this is 0.
    pub haste: Duration,
}

/// The lines of the child's standard output: the first six in their order, the rest at any time.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Opened(Checked<()>),
    RunsOnCpu(bool),
    Batching(Checked<Conditions>),
    Padding(Checked<Padding>),
    /// It is left out unless that graph has passed the probe.
    HasGraphForBatches,
    Sample(Option<Sample>),
    /// It has used up its `haste`, and goes on at a low priority.
    Slow,
    TimedOut(Duration),
}

/// A made-up input that ran without harm.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    /// For [`samples::nth`].
    pub at: usize,
    pub took: Duration,
}

/// The child's side.
pub fn serve(task: &str, path: &Path) -> anyhow::Result<()> {
    let (file, task): (_, Task) = (child::begin()?, serde_json::from_str(task)?);
    let (checks, is_variant) = (&task.checks, task.checks.frees_first_axis);
    let mut engine = Engine::named(&task.engine).context("there is no such engine")?;
    // Further threads would spin.
    pillion_engine_ort::set_threads(1);
    let starts_at_once = is_variant || task.haste.is_zero();
    starts_at_once.then(|| watch_cpu_time(task.haste)).transpose()?;
    let opened = Source::read(path, Some(file)).and_then(|read| {
        let whole = task.edits.clone().map_or(Ok(read.clone()), |edits| read.with_edits(edits))?;
        let original = if task.is_cut { task.open_tail(&whole)? } else { whole };
        let source = if is_variant { original.with_first_axis_freed()? } else { original.clone() };
        // A variant must not cost the model its engine, which might compile it for one row only.
        let (mut context, signature) =
            task.open(engine, &source, if is_variant { 2 } else { 1 })?;
        if task.checks_answers {
            check_answers(&source, &mut *context, &signature)?;
        }
        Ok(((context, signature), source, original))
    });
    let refusal = opened.as_ref().map(drop).map_err(|error| error.message().to_owned());
    child::report(&Report::Opened(refusal))?;
    let Ok(((mut context, mut signature), source, original)) = opened else { return Ok(()) };

    // A compiled program warms up on zeros, and `ref` is too slow to be worth it.
    let needs_sample = engine.name != Engine::MIGRAPHX_REF.name;
    // What rows do to each other is the graph's doing, so the quickest engine can find it out.
    if engine.name != Engine::CPU.name
        && let Ok((quicker, _)) = task.open(Engine::CPU, &source, 1)
    {
        (context, engine) = (quicker, Engine::CPU);
    }
    child::report(&Report::RunsOnCpu(engine.name == Engine::CPU.name))?;
    (!starts_at_once).then(|| watch_cpu_time(task.haste)).transpose()?;
    working_memory::limit_growth(PROBE_BYTES.max(check_memory(0)? / 4));

    let mut check = BatchCheck::new(&mut *context, &signature, checks.fills_fixed_rows);
    let batching = checks.batching(&source, &mut check).and_then(|conditions| {
        if is_variant {
            let (mut context, _) =
                task.open(engine, &original, 1).map_err(batch_check::cannot_tell)?;
            check.answers_as(&mut *context)?;
        }
        Ok(conditions)
    });
    let conditions = batching.clone().unwrap_or_default();
    conditions.set_batch_axes(&mut check.signature);
    conditions.set_batch_axes(&mut signature);
    let is_batched = batching.is_ok();
    let is_usual = conditions.batch_axes.iter().all(|axis| *axis == BatchAxis::FIRST);
    let skips_padding = checks.is_padding_optional && !(is_batched && is_usual);
    child::report(&Report::Batching(batching))?;
    if let Some(padding) = checks.padding.clone().filter(|_| !skips_padding) {
        child::report(&Report::Padding(pad_check::check(&mut check, padding)))?;
    }
    if is_batched && task.passes_with_graph_for_batches(&source, &mut check) {
        child::report(&Report::HasGraphForBatches)?;
    }
    let samples = (0..).map_while(|at| samples::nth(&signature, at).filter(|_| needs_sample));
    let sample = samples.enumerate().find_map(|(at, inputs)| {
        Some(Sample { at, took: context.warm_up(&inputs, signature.outputs.len())? })
    });
    Ok(child::report(&Report::Sample(sample))?)
}

/// Of a program that someone else has compiled, with any precision.
fn check_answers(source: &Source, program: &mut dyn Context, signature: &Signature) -> Result<()> {
    let layouts: Vec<_> = signature.inputs.iter().filter_map(|it| it.layout(|_, _| None)).collect();
    let reference = Reference::open(source, Precision::Bf16)?.ok().filter(|it| it.fits(signature));
    let verdict = reference.map(|mut it| it.judge(program, &layouts)).transpose()?;
    verdict.and_then(|it| it.objection()).map_or(Ok(()), |objection| {
        fail!(ModelError, "{objection}; load its ONNX file, or set check_answers = false")
    })
}

/// By CPU time, so that a busy machine changes no outcome.
fn watch_cpu_time(haste: Duration) -> std::io::Result<()> {
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    let started = used();
    let wait_for = move |time: Duration| {
        while let Some(left) = time.checked_sub(used() - started) {
            std::thread::sleep(left.max(CLOCK_POLL));
        }
    };
    let watch = move || {
        wait_for(haste.min(TIME_TO_PROBE));
        child::lower_priority();
        child::report(&Report::Slow)?;
        wait_for(TIME_TO_PROBE);
        child::report(&Report::TimedOut(TIME_TO_PROBE))
    };
    std::thread::Builder::new().spawn(watch).map(drop)
}

impl Checks {
    /// By the signature, by a proof, and then by running it.
    fn batching(&self, source: &Source, check: &mut BatchCheck<'_>) -> Checked<Conditions> {
        if self.batch == Some(false) {
            return Err(BATCH_IS_OFF.into());
        }
        check.types()?;
        let on_first_axes = check.batch_axes();
        // A compiled program and a repository's fixed batch have their rows in front.
        let searches = matches!(source, Source::Onnx(_))
            && check.fixed_rows.is_none()
            && !self.frees_first_axis;
        let has_usual_input = check.signature.inputs.iter().any(|port| port.is_free(0));
        let proof = match source.onnx() {
            Some(model) if searches => rows::prove(&model.facts),
            Some(model) => on_first_axes.clone().map(|()| rows::prove_first_axes(&model.facts))?,
            None => {
                Err(Doubt::Unproven("there is no ONNX file in which to follow its rows".into()))
            }
        };
        let is_proven = proof.is_ok();
        let conditions = match (proof, on_first_axes) {
            (Ok(conditions), _) => conditions,
            (Err(_), Err(why)) if !(searches && has_usual_input) => return Err(why),
            // Nobody can vouch for a variant that they have never seen.
            (Err(Doubt::Unproven(why)), _) if !self.frees_first_axis => match self.batch {
                Some(_) => Conditions::by_signature(&check.signature),
                None => {
                    return Err(format!(
                        "{why}; if no row affects another, say so with `batch = true`"
                    ));
                }
            },
            (Err(Doubt::Mixes(why) | Doubt::Unproven(why) | Doubt::Fails(why)), _) => {
                return Err(why);
            }
        };
        conditions.set_batch_axes(&mut check.signature);
        check.batch_axes()?;
        let likely = source.facts().filter(|_| searches).map(scalars::compared_with);
        check.batching(is_proven, &likely.unwrap_or_default()).map(|()| conditions)
    }
}

impl Task {
    fn passes_with_graph_for_batches(&self, source: &Source, check: &mut BatchCheck<'_>) -> bool {
        let SessionOptions { optimization, deterministic, .. } = self.checks.session;
        let is_allowed = self.checks.may_batch
            && self.engine == Engine::CPU.name
            && optimization == Optimization::All
            && !deterministic
            && check.fixed_rows.is_none();
        let model = source.onnx().filter(|it| is_allowed && convolutions::may_gain(&it.facts));
        model.is_some_and(|model| {
            let graph = model.for_batches().map(|graph| Source::Onnx(Arc::new(graph)));
            let opened = graph.and_then(|graph| self.open(Engine::CPU, &graph, 1));
            let likely = scalars::compared_with(&model.facts);
            opened.is_ok_and(|(context, _)| check.batching_on(context, &likely).is_ok())
        })
    }

    /// Gives the body.
    fn open_tail(&self, whole: &Source) -> Result<Source> {
        let (cut, session) = (whole.cut()?, self.checks.session.clone());
        Engine::CPU.load(
            &Source::Onnx(cut.tail),
            None,
            Options { session, ..Options::default() },
        )?;
        Ok(Source::Onnx(cut.body))
    }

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
        let (mut outcome, mut guessed) = (Ok(()), signature.clone());
        Conditions::by_signature(&signature).set_batch_axes(&mut guessed);
        let all = [&signature, &guessed].into_iter().flat_map(samples::one_row_layouts);
        for layouts in all.unique() {
            let layouts: Vec<_> = signature.inputs.iter().zip(layouts).map(with_rows).collect();
            outcome = context.prepare(&layouts);
            if outcome.is_ok() {
                break;
            }
        }
        outcome.map(|()| (context, signature))
    }
}
