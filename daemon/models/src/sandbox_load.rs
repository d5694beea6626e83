//! Opens and probes a model in a short-lived child process, where a damaged file or a made-up
//! input can crash or hang an engine without harm.

use std::path::Path;
use std::time::Duration;

use pillion_engine::{Context, Options, SessionOptions, samples};
use pillion_onnx::frames::FrameSteps;
use pillion_onnx::rows::{self, Conditions, Doubt};
use pillion_protocol::device::Address;
use pillion_protocol::{Result, error, fail};
use pillion_tensor::signature::{Port, Signature};
use pillion_tensor::{Layout, Padding};
use serde::{Deserialize, Serialize};

use super::Decision;
use super::batch_check::{self, Probe};
use crate::backends::{Kind, Source};
use crate::child::{self, Child};
use crate::gpus;

const TIME_TO_OPEN: Duration = Duration::from_secs(30 * 60);
const TIME_TO_PROBE: Duration = Duration::from_secs(5 * 60);

/// Each is allowed, or else has the reason why not.
#[derive(Clone, Serialize, Deserialize)]
pub struct Findings {
    pub batching: Result<Conditions, String>,
    /// `None` if none was asked for.
    pub padding: Option<Result<Padding, String>>,
    /// Whether ONNX Runtime could open it on the CPU.
    pub runs_on_cpu: bool,
    /// A made-up input that it ran without harm, for [`samples::nth`].
    pub sample: Option<usize>,
    /// Why the engine of first choice could not open it.
    pub refusal: Option<String>,
    /// What they were found on, which is what must be served.
    pub form: Form,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    AsExported,
    FirstAxisFreed,
}

impl Form {
    pub fn of(self, source: &Source) -> Result<Source> {
        match self {
            Self::AsExported => Ok(source.clone()),
            Self::FirstAxisFreed => source.with_first_axis_freed(),
        }
    }
}

/// What the user has said of a model's batches.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Batching {
    /// The setting `batch`. If it is true, that stands in for a proof that cannot be had.
    pub setting: Option<bool>,
    /// A fixed number of rows is filled up, as for a repository's model.
    pub fills_fixed_rows: bool,
}

/// The child's argument. Its standard input is the model file.
#[derive(Serialize, Deserialize)]
struct Brief {
    kind: Kind,
    /// The address of the GPU to open it on.
    pci: Option<String>,
    padding: Option<Padding>,
    steps: Option<FrameSteps>,
    session: SessionOptions,
    form: Form,
    batching: Batching,
}

/// A line of the child's standard output.
#[derive(Serialize, Deserialize)]
enum Report {
    Refused(String),
    Opened,
    RunsOnCpu(bool),
    Batching(Result<Conditions, String>),
    Padding(Result<Padding, String>),
    Sample(Option<usize>),
}

pub fn run(
    decision: &Decision,
    form: Form,
    batching: Batching,
    padding: Option<Padding>,
    progress: &mut dyn FnMut(&str),
) -> Result<Findings> {
    let Some(file) = decision.source.file() else {
        // Each row of a built-in model's answer is that row of its input.
        return Ok(Findings {
            batching: Ok(Conditions::default()),
            padding: None,
            runs_on_cpu: false,
            sample: None,
            refusal: None,
            form,
        });
    };
    let (kind, is_padded) = (decision.kind, padding.is_some());
    let (steps, session) = (decision.source.steps().cloned(), decision.session.clone());
    // The `ref` target knows the same operators, and compiles in seconds.
    let brief = match decision.is_to_compile() {
        true => {
            Brief { kind: Kind::MigraphxRef, pci: None, padding, steps, session, form, batching }
        }
        false => Brief {
            kind,
            pci: decision.gpus.first().map(|gpu| gpu.description().pci.clone()),
            padding,
            steps,
            session,
            form,
            batching,
        },
    };
    progress(&format!("opening it with {}", kind.name()));
    let trial =
        file.file.try_clone().and_then(|input| Child::start("trial", &brief, &file.path, input));
    let mut trial = trial
        .map_err(|cause| error!(Unavailable, "cannot start a process to try the model: {cause}"))?;
    match trial.next(TIME_TO_OPEN) {
        Ok(Report::Opened) => {}
        Ok(Report::Refused(reason)) => fail!(ModelError, "{reason}{}", trial.last_words()),
        Ok(_) => fail!(ModelError, "the model's trial went wrong"),
        Err(end) => {
            fail!(ModelError, "{} {end} while opening the model{}", kind.name(), trial.last_words())
        }
    }

    let runs_on_cpu = matches!(trial.next(TIME_TO_OPEN), Ok(Report::RunsOnCpu(true)));
    let cannot_tell =
        |end: Option<String>| format!("the probe {}", end.as_deref().unwrap_or("went wrong"));
    progress("checking that a batch changes no answer");
    let batching = match trial.next(TIME_TO_PROBE) {
        Ok(Report::Batching(verdict)) => verdict,
        other => Err(cannot_tell(other.err())),
    };
    let padding = is_padded.then(|| {
        progress("checking that padding changes no answer");
        match trial.next(TIME_TO_PROBE) {
            Ok(Report::Padding(verdict)) => verdict,
            other => Err(cannot_tell(other.err())),
        }
    });
    let sample = match trial.next(TIME_TO_PROBE) {
        Ok(Report::Sample(sample)) => sample,
        _ => None,
    };
    Ok(Findings { batching, padding, runs_on_cpu, sample, refusal: None, form })
}

/// The child's side.
pub fn serve(brief: &str, path: &Path) -> anyhow::Result<()> {
    let (file, Brief { kind, pci, padding, steps, session, form, batching: asked }) =
        (child::begin()?, serde_json::from_str(brief)?);
    // A variant must not cost the model its engine, which might compile it for one row only.
    let rows = if form == Form::AsExported { 1 } else { 2 };
    let opened = Source::read(path, Some(file)).and_then(|read| {
        let original = steps.map_or(Ok(read.clone()), |steps| read.behind(steps))?;
        let source = form.of(&original)?;
        Ok((open(kind, &source, &session, pci.clone(), rows)?, source, original))
    });
    let ((mut engine, signature), source, original) = match opened {
        Ok(opened) => opened,
        Err(error) => return Ok(child::report(&Report::Refused(error.message().to_owned()))?),
    };
    child::report(&Report::Opened)?;

    let needs_sample = kind != Kind::MigraphxRef;
    // What rows do to each other is the graph's doing, so the quickest engine can find it out.
    let quicker = (kind != Kind::Onnxruntime)
        .then(|| open(Kind::Onnxruntime, &source, &session, None, 1).ok());
    child::report(&Report::RunsOnCpu(!matches!(quicker, Some(None))))?;
    let (mut kind, mut pci) = (kind, pci);
    if let Some((quicker, _)) = quicker.flatten() {
        (engine, kind, pci) = (quicker, Kind::Onnxruntime, None);
    }
    let mut with_free_rows = signature.clone();
    let fixed_rows =
        asked.fills_fixed_rows.then(|| batch_check::free_fixed_rows(&mut with_free_rows)).flatten();
    let mut probe = Probe::new(&mut *engine, &with_free_rows);
    probe.fixed_rows = fixed_rows;
    let mut batching = match (asked.setting, batch_check::obstacle(&with_free_rows)) {
        (Some(false), _) => Err("the setting `batch` is false".into()),
        (_, Some(obstacle)) => Err(obstacle),
        // Nobody can vouch for a variant that they have never seen.
        (setting, None) => match (prove(&source), setting.is_some() && form == Form::AsExported) {
            (Ok(conditions), _) => probe.batching(true).map(|()| conditions),
            (Err(Doubt::Unproven(_)), true) => {
                probe.batching(false).map(|()| Conditions::default())
            }
            (Err(Doubt::Unproven(why)), _) if form == Form::AsExported => {
                Err(format!("{why}; if no row affects another, say so with `batch = true`"))
            }
            (Err(Doubt::Mixes(why) | Doubt::Unproven(why)), _) => Err(why),
        },
    };
    if batching.is_ok() && form != Form::AsExported {
        batching = open(kind, &original, &session, pci, 1)
            .map_err(batch_check::cannot_tell)
            .and_then(|(mut original, _)| probe.answers_as(&mut *original))
            .and(batching);
    }
    child::report(&Report::Batching(batching))?;
    if let Some(padding) = padding {
        child::report(&Report::Padding(probe.padding(padding)))?;
    }
    let outputs: Vec<_> = (0..signature.outputs.len()).collect();
    let mut samples = (0..).map_while(|at| samples::nth(&signature, at).filter(|_| needs_sample));
    let sample = samples.position(|sample| engine.run_from_host(&sample, &outputs).is_ok());
    Ok(child::report(&Report::Sample(sample))?)
}

fn prove(source: &Source) -> Result<Conditions, Doubt> {
    match source {
        Source::Onnx(model) | Source::Mxr { twin: Some(model), .. } => rows::prove(&model.facts),
        _ => Err(Doubt::Unproven("there is no ONNX file in which to follow its rows".into())),
    }
}

/// Fails if the engine can take no input of any size that we try, with `rows` on a free first axis.
fn open(
    kind: Kind,
    source: &Source,
    session: &SessionOptions,
    pci: Option<String>,
    rows: usize,
) -> Result<(Box<dyn Context>, Signature)> {
    let gpu =
        kind.api().zip(pci).map(|(api, pci)| gpus::find(&Address { api, pci })).transpose()?;
    // With TF32, an answer would depend on which kernel its batch's size selects.
    let options = Options { allows_tf32: false, session: session.clone(), ..Options::default() };
    let opened = kind.load(source, gpu, options)?;
    let signature = opened.signature().clone();
    let mut engine = opened.context()?;
    let mut outcome = Ok(());
    for layouts in samples::one_row_layouts(&signature) {
        let with_rows = |(port, layout): (&Port, Layout)| match port.is_free(0) {
            true => layout.with_axis(0, rows),
            false => layout,
        };
        let layouts: Vec<_> = signature.inputs.iter().zip(layouts).map(with_rows).collect();
        outcome = engine.prepare(&layouts);
        if outcome.is_ok() {
            break;
        }
    }
    outcome.map(|()| (engine, signature))
}
