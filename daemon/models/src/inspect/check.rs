//! The check at load, from the side that waits for it: which children it takes, and what they found.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pillion_config::{Pad, Settings};
use pillion_onnx::rows::Conditions;
use pillion_onnx::{first_axis, mask};
use pillion_protocol::{Error, ErrorKind, Result, error, fail, printable};
use pillion_repository::{Dialect, Listing};
use pillion_tensor::{PaddedAxis, Padding, about};
use serde::{Deserialize, Serialize};

use super::batch_check::{Checked, EXPORT_AGAIN};
use super::decision::Decision;
use super::pad_check::PADDING_CHANGES;
use super::sandbox_load::{BATCH_IS_OFF, Checks, Report, Sample, Task};
use crate::backends::Engine;
use crate::child::Child;

/// For each report. A child that computes ends its probe itself, and far sooner.
const PATIENCE: Duration = Duration::from_secs(60 * 60);
const STILL_CHECKING: &str = "its check is still running";
/// The one note that is no warning.
pub const FREED_NOTE: &str = "its first axis of 1 was freed, so requests of one row share batches";

#[derive(Clone, Serialize, Deserialize)]
pub struct CheckResults {
    pub batching: Checked<Conditions>,
    /// `None` if none was asked for.
    pub padding: Option<Checked<Padding>>,
    /// Whether ONNX Runtime could open it on the CPU.
    pub runs_on_cpu: bool,
    pub sample: Option<Sample>,
    /// Why the engine of first choice could not open it.
    pub refusal: Option<String>,
    /// They hold for the variant, which is then what must be served.
    pub frees_first_axis: bool,
    /// Whether its batches may run on a rewritten graph.
    pub has_graph_for_batches: bool,
    /// If not, the model has been opened without harm, and may be served by these meanwhile.
    pub is_complete: bool,
    /// No child was lost, so another check would find the same.
    pub is_repeatable: bool,
}

/// It holds none of the model's bytes, since it may go on for minutes.
pub struct Check {
    /// `None` for a built-in model.
    file: Option<(Arc<File>, PathBuf)>,
    task: Task,
    engine: &'static str,
    /// Present if the CPU may take the model, should its engine refuse it.
    on_cpu: Option<Box<Check>>,
    may_free_first_axis: bool,
    /// How it came to this engine.
    notes: Vec<String>,
}

impl CheckResults {
    /// Whether requests run the same way by both.
    pub fn plans_as(&self, other: &Self) -> bool {
        let plan = |it: &Self| {
            let is_padded = matches!(it.padding, Some(Ok(_)));
            (it.batching.is_ok(), is_padded, it.frees_first_axis, it.has_graph_for_batches)
        };
        plan(self) == plan(other)
    }

    /// For whoever loads or uses the model.
    pub fn notes(&self, asked_for_padding: bool) -> Vec<String> {
        let unbatched = self.batching.as_ref().err().map(|reason| format!("not batched: {reason}"));
        let unpadded =
            self.padding.iter().filter(|_| asked_for_padding).filter_map(|it| it.as_ref().err());
        let notes = self.frees_first_axis.then(|| FREED_NOTE.into()).into_iter().chain(unbatched);
        let axes = self.padding.iter().flatten().flat_map(|padding| &padding.axes);
        notes
            .chain(unpadded.map(|reason| format!("not padded: {reason}")))
            .chain(axes.filter_map(stride_note))
            .map(|it| printable(&it))
            .collect()
    }

    /// For a compiled model whose requests have too many shapes.
    pub fn advice_on_shapes(&self) -> &'static str {
        match &self.padding {
            None => "set `pad`, or resize the inputs to a few sizes",
            Some(Ok(_)) => {
                "`pad` does not cover them, so add buckets or axes, or resize the inputs"
            }
            Some(Err(reason)) if reason.starts_with(PADDING_CHANGES) => {
                "padding would change its answers, so resize the inputs to a few sizes"
            }
            Some(Err(_)) => "`pad` has not passed its check, so resize the inputs to a few sizes",
        }
    }
}

pub trait Observer {
    fn progress(&mut self, text: &str);

    /// What it may be served by from now on.
    fn interim(&mut self, _results: CheckResults) {}

    /// Gives whether a check that has outlasted its haste may go on. If not, it is `Cancelled`.
    fn may_be_slow(&mut self) -> bool {
        true
    }

    fn is_wanted(&self) -> bool {
        true
    }
}

impl<F: FnMut(&str)> Observer for F {
    fn progress(&mut self, text: &str) {
        self(text);
    }
}

impl Check {
    pub fn new(
        decision: &Decision,
        settings: &Settings,
        listing: Option<&Listing>,
    ) -> Result<Self> {
        let Decision { source, engine, .. } = decision;
        let declared = source.facts().map(|it| it.signature.clone()).unwrap_or_default();
        let may_batch = settings.batch != Some(false) && settings.max_batch() > 1;
        // On a GPU a lone request is padded too, and nothing measures what that costs.
        let mask = source.facts().filter(|_| engine.name == Engine::CPU.name).and_then(mask::find);
        let is_tuned = may_batch && settings.max_wait.is_none() && mask.is_some();
        let padding = match &settings.pad {
            Some(pad) => Some(pad.resolve(&declared)?),
            None => is_tuned.then(|| Pad::automatic().resolve(&declared).ok()).flatten(),
        };
        let checks = Checks {
            frees_first_axis: false,
            batch: settings.batch,
            fills_fixed_rows: fills_fixed_rows(listing),
            padding: padding.map(|it| Padding { mask, ..it }),
            is_padding_optional: settings.pad.is_none(),
            may_batch,
            session: settings.onnxruntime.clone(),
        };
        // The `ref` target knows the same operators, and compiles in seconds.
        let opened_on = if decision.is_to_compile() { Engine::MIGRAPHX_REF } else { *engine };
        let task = Task {
            engine: opened_on.name.into(),
            pci: decision.gpus.first().map(|gpu| gpu.description().pci.clone()),
            edits: source.edits().cloned(),
            is_cut: decision.cut.is_some(),
            checks_answers: settings.check_answers
                && engine.has_programs
                && !decision.is_to_compile(),
            checks,
            haste: Duration::MAX,
        };
        let on_cpu = || Self::new(&decision.clone().onto_cpu(""), settings, listing).map(Box::new);
        Ok(Self {
            file: source.file().map(|it| (it.file.clone(), it.path.clone())),
            task,
            engine: engine.name,
            on_cpu: decision.is_automatic.then(on_cpu).transpose()?,
            may_free_first_axis: may_batch && first_axis::is_fixed_at_one(&declared),
            notes: decision.notes.clone(),
        })
    }

    /// All that decides its results, but for the model's content and the programs' versions.
    pub fn describe(&self) -> String {
        let parts = (&self.task, self.engine, self.may_free_first_axis);
        serde_json::to_string(&parts).expect("its keys are all strings")
    }

    /// After `haste` of a probe's CPU time, the observer is asked whether it may be slow.
    pub fn run(&self, haste: Duration, observer: &mut dyn Observer) -> Result<CheckResults> {
        let (mut check, mut notes) = (self, self.notes.clone());
        let task_of = |check: &Self| Task { haste, ..check.task.clone() };
        let mut outcome = self.run_child(&task_of(self), None, observer);
        if let (Err(refusal), Some(on_cpu)) = (&outcome, &self.on_cpu)
            && refusal.kind() != ErrorKind::Cancelled
        {
            notes.push(format!("kept on the CPU: {}", refusal.message()));
            check = on_cpu;
            outcome = check.run_child(&task_of(check), Some(refusal.message()), observer);
        }
        let task = task_of(check);
        let explain = |error| notes.iter().rfold(error, |error, note| about(note, error));
        let mut results = outcome.map_err(explain)?;
        if task.checks.batch == Some(false) {
            results.batching = Err(BATCH_IS_OFF.into());
        } else if check.may_free_first_axis {
            results = check.free_first_axis(task, results, observer)?;
        }
        Ok(CheckResults { is_complete: true, ..results })
    }

    /// The variant has a child of its own, as it may crash an engine.
    fn free_first_axis(
        &self,
        mut task: Task,
        original: CheckResults,
        observer: &mut dyn Observer,
    ) -> Result<CheckResults> {
        observer.progress("freeing its first axis");
        task.checks.frees_first_axis = true;
        let (reason, is_repeatable) =
            match self.run_child(&task, original.refusal.as_deref(), observer) {
                Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
                Err(error) => (error.message().to_owned(), false),
                Ok(CheckResults { batching: Err(reason), is_repeatable, .. }) => {
                    (reason, is_repeatable)
                }
                Ok(results) if original.runs_on_cpu && !results.runs_on_cpu => {
                    ("ONNX Runtime would no longer open it".into(), false)
                }
                Ok(results) => return Ok(results),
            };
        // Its rows lie on other axes.
        if original.batching.is_ok() {
            return Ok(CheckResults {
                is_repeatable: is_repeatable && original.is_repeatable,
                ..original
            });
        }
        let batching = Err(format!(
            "its first axis is fixed at 1, and cannot be freed ({}); {EXPORT_AGAIN}",
            reason.trim_end()
        ));
        Ok(CheckResults {
            batching,
            is_repeatable: is_repeatable && original.is_repeatable,
            ..original
        })
    }

    fn run_child(
        &self,
        task: &Task,
        refusal: Option<&str>,
        observer: &mut dyn Observer,
    ) -> Result<CheckResults> {
        let Checks { frees_first_axis, ref padding, is_padding_optional, .. } = task.checks;
        let mut results = CheckResults {
            batching: Ok(Conditions::default()),
            padding: None,
            runs_on_cpu: false,
            sample: None,
            refusal: refusal.map(str::to_owned),
            frees_first_axis,
            has_graph_for_batches: false,
            is_complete: false,
            is_repeatable: true,
        };
        // Each row of a built-in model's answer is that row of its input.
        let Some((file, path)) = &self.file else { return Ok(results) };
        let name = self.engine;
        observer.progress(&format!("opening it with {name}"));
        let mut child = (file.try_clone())
            .and_then(|input| Child::start("sandbox-load", task, path, input))
            .map_err(|it| error!(Unavailable, "cannot start a process to try the model: {it}"))?;
        let (mut is_open, mut has_batching) = (false, false);
        results.batching = Err(STILL_CHECKING.into());
        let end = loop {
            match child.next_while(PATIENCE, &|| observer.is_wanted()) {
                _ if !observer.is_wanted() => return Err(cancelled()),
                Ok(Report::Slow) if !observer.may_be_slow() => return Err(cancelled()),
                Ok(Report::Slow) => continue,
                Ok(Report::Opened(Err(why))) => fail!(ModelError, "{why}{}", child.last_error()),
                Ok(Report::Opened(Ok(()))) => {
                    is_open = true;
                    continue;
                }
                Ok(Report::RunsOnCpu(runs)) => {
                    results.runs_on_cpu = runs;
                    observer.progress("checking that a batch changes no answer");
                }
                Ok(Report::Batching(outcome)) => {
                    if padding.is_some() && (outcome.is_ok() || !is_padding_optional) {
                        results.padding = Some(Err(STILL_CHECKING.into()));
                        observer.progress("checking that padding changes no answer");
                    }
                    (results.batching, has_batching) = (outcome, true);
                }
                Ok(Report::Padding(outcome)) => results.padding = Some(outcome),
                Ok(Report::HasGraphForBatches) => results.has_graph_for_batches = true,
                Ok(Report::Sample(sample)) => {
                    let padding = results.padding.filter(|it| !is_pending(it));
                    return Ok(CheckResults { sample, padding, ..results });
                }
                Ok(Report::TimedOut(time)) => {
                    break format!("took more than {}", humantime::format_duration(time));
                }
                Err(end) => {
                    results.is_repeatable = false;
                    break end;
                }
            }
            if !frees_first_axis {
                observer.interim(self.interim(&results));
            }
        };
        if !is_open {
            fail!(ModelError, "{name} {end} while opening the model{}", child.last_error());
        } else if !has_batching {
            results.batching = Err(format!("the probe {end}"));
        }
        if padding.is_some() && !matches!(&results.padding, Some(it) if !is_pending(it)) {
            results.padding = Some(Err(format!("the probe {end}")));
        }
        Ok(results)
    }

    /// A first axis of 1 is not the last word yet.
    fn interim(&self, results: &CheckResults) -> CheckResults {
        let mut results = results.clone();
        if self.may_free_first_axis {
            results.batching = Err(STILL_CHECKING.into());
        }
        results
    }
}

fn stride_note(PaddedAxis { axis, shortest, step, .. }: &PaddedAxis) -> Option<String> {
    let multiples = if *step > 1 { format!(", in steps of {step}") } else { String::new() };
    (*shortest > 1).then(|| format!("axis {axis} is padded from a length of {shortest}{multiples}"))
}

fn is_pending<T>(outcome: &Checked<T>) -> bool {
    outcome.as_ref().is_err_and(|reason| reason == STILL_CHECKING)
}

fn cancelled() -> Error {
    error!(Cancelled, "the check was ended")
}

pub(super) fn fills_fixed_rows(listing: Option<&Listing>) -> bool {
    listing.is_some_and(|it| it.dialect == Dialect::Amd || it.config.max_batch_size > 0)
}
