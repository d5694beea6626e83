//! Takes one batch through an engine, and keeps one request's failure from the others.

use std::sync::Arc;
use std::time::Duration;

use pillion_engine::replay::Candidate;
use pillion_engine::{Context, Fault};
use pillion_memory::device::Gpu;
use pillion_protocol::{BatchReason, Error, ErrorKind, Fallback, Replay, Result};
use pillion_tensor::Tensor;
use pillion_tensor::signature::Signature;

use super::callers::Interrupts;
use super::chain::{Chain, Report, Workspace};
use super::fetch::Fetch;
use super::instance::{FallbackEngines, Instance};
use super::launch::{Batch, Launched, Launcher};
use super::plan::Plan;
use super::route::{self, Dispatch, Route};
use super::worker::{Part, Worker, finish_all};
use crate::completions::Completions;
use crate::request::Request;

pub struct Executor {
    plan: Arc<Plan>,
    fallbacks: FallbackEngines,
    engine: Box<dyn Context>,
    gpu: Option<Gpu>,
    cpu: Option<Box<dyn Context>>,
    interrupts: Option<Interrupts>,
    workspace: Workspace,
    /// Present on a GPU.
    launcher: Option<Arc<Launcher>>,
    /// The runs that are still on the GPU when [`Worker::run`] returns.
    pub(super) chains: Vec<Chain>,
    to_capture: Option<Candidate>,
    has_failed: bool,
}

#[derive(Clone, Copy)]
struct Attempt<'a> {
    reason: BatchReason,
    /// That of a larger batch, which this is a piece of.
    fallback: Option<Fallback>,
    on_cpu: &'a dyn Fn(),
}

impl Executor {
    pub fn new(engine: Box<dyn Context>, plan: &Arc<Plan>) -> Self {
        let (fallbacks, cpu, workspace, launcher, chains, to_capture) = Default::default();
        let (plan, gpu) = (plan.clone(), engine.memory());
        Self {
            plan,
            fallbacks,
            engine,
            gpu,
            cpu,
            interrupts: None,
            workspace,
            launcher,
            chains,
            to_capture,
            has_failed: false,
        }
    }

    pub(super) fn of(
        instance: &Instance,
        plan: &Arc<Plan>,
        fallbacks: &FallbackEngines,
        launcher: Option<Arc<Launcher>>,
    ) -> Result<Self> {
        let own = Self::new(instance.model.clone().context()?, plan);
        let cpu = fallbacks.cpu.clone().map(|model| model.context()).transpose()?;
        let all = std::iter::once(&own.engine).chain(&cpu).filter_map(|it| it.interrupt());
        let interrupts = Some(Interrupts::from_iter(all)).filter(|all| !all.is_empty());
        Ok(Self {
            fallbacks: fallbacks.clone(),
            gpu: instance.gpu,
            cpu,
            interrupts,
            launcher,
            ..own
        })
    }

    /// Gives what a run takes once the first is over.
    pub(super) fn warm_up(&mut self, sample: &[Tensor]) -> Option<Duration> {
        let outputs = self.plan.signature.outputs.len();
        self.engine.warm_up(sample, outputs)?;
        self.engine.warm_up(sample, outputs)
    }

    /// What is left to do once the last batch has been passed on: a capture, if one is due.
    pub(super) fn take_capture(&mut self) -> Option<impl FnOnce()> {
        let (launcher, candidate) = self.launcher.as_ref().zip(self.to_capture.take())?;
        let engine = &mut *self.engine;
        Some(move || launcher.capture(engine, &candidate))
    }

    /// Takes all of `parts`.
    fn run_parts(&mut self, parts: &mut Vec<Part>, attempt: Attempt<'_>, done: &mut Completions) {
        // An earlier piece of a split request may have failed.
        for part in parts.extract_if(.., |part| part.request.has_failed()) {
            self.has_failed = true;
            part.request.finish(done);
        }
        // Neither those nor the answers of earlier pieces wait for this run.
        done.deliver();
        if parts.is_empty() {
            return;
        }
        let (fault, error) = match route::choose(&self.plan, &self.fallbacks, parts, self.gpu) {
            Ok(Route::Split(rows)) => {
                let attempt = Attempt { fallback: Some(Fallback::Bucket), ..attempt };
                let pieces = route::split(parts, rows);
                finish_all(parts, done);
                return pieces
                    .into_iter()
                    .for_each(|mut it| self.run_parts(&mut it, attempt, done));
            }
            Ok(Route::Run(dispatch)) => {
                if dispatch.fallback == Some(Fallback::Cpu) && self.gpu.is_some() {
                    (attempt.on_cpu)();
                }
                let dispatch =
                    Dispatch { fallback: dispatch.fallback.or(attempt.fallback), ..dispatch };
                let outcome = self.start(parts, dispatch, attempt.reason);
                match (self.engine.conclude(), outcome) {
                    (_, Ok(())) => return finish_all(parts, done),
                    (fault, Err(error)) => (fault, error),
                }
            }
            Err(error) => (Fault::Rows, error),
        };
        match (fault, &mut parts[..]) {
            (Fault::Nobody, _) => {}
            (Fault::Engine, all) => all.iter().for_each(|part| part.request.fail(error.clone())),
            (_, [part]) if self.may_make_up_a_row(part) => {
                (self.has_failed, part.rows) = (true, Some(0..0));
            }
            (_, [part]) => part.request.fail(self.explain(&part.request, error)),
            // Nothing tells whose values were at fault.
            _ => {
                let attempt = Attempt { reason: BatchReason::Retried, ..attempt };
                return parts.drain(..).for_each(|it| self.run_parts(&mut vec![it], attempt, done));
            }
        }
        self.run_parts(parts, attempt, done);
    }

    /// An unbatched model gets zero rows as they are, and a made-up row only if it fails on them.
    fn may_make_up_a_row(&self, part: &Part) -> bool {
        let Signature { inputs, outputs } = &*self.plan.signature;
        let is_empty = inputs.iter().zip(&part.request.inputs).all(|(port, input)| {
            port.batch_axis.get().is_none() || port.rows(&input.layout) == Some(0)
        });
        let has_rows = outputs.iter().all(|it| it.batch_axis.get().is_none_or(|at| it.is_free(at)));
        part.rows.is_none() && is_empty && has_rows && !self.plan.is_provided
    }

    fn explain(&self, request: &Request, error: Error) -> Error {
        let layouts = request.inputs.iter().map(|input| &input.layout);
        match self.plan.signature.check_named_axes(layouts) {
            Err(mismatch) => Error::new(
                ErrorKind::InvalidRequest,
                format!("{} ({})", mismatch.message(), error.message()),
            ),
            Ok(()) => error,
        }
    }

    /// On a GPU, it takes the parts of a run that it has started.
    fn start(
        &mut self,
        parts: &mut Vec<Part>,
        dispatch: Dispatch,
        reason: BatchReason,
    ) -> Result<()> {
        let Self { plan, workspace, .. } = self;
        let (engine, gpu) =
            match self.cpu.as_mut().filter(|_| dispatch.fallback == Some(Fallback::Cpu)) {
                Some(cpu) => (&mut **cpu, None),
                None => (&mut *self.engine, self.gpu),
            };
        let is_last = |part: &&Part| {
            part.rows.as_ref().is_none_or(|rows| Some(rows.end) == part.request.rows())
        };
        let fallen_back =
            dispatch.fallback.map(|fallback| (fallback, parts.iter().filter(is_last).count()));
        let report = Report { reason, fallback: dispatch.fallback, gpu, replay: None };
        match self.launcher.as_ref().zip(engine.stream().cloned()) {
            Some((launcher, stream)) => loop {
                let batch = Batch { parts, dispatch: &dispatch, report };
                if let Launched::Chain(chain, due) =
                    launcher.launch(workspace, batch, engine, &stream)?
                {
                    self.chains.push(chain);
                    self.to_capture = due;
                    break;
                }
            },
            None => {
                let run = workspace
                    .start(plan, engine, parts, &dispatch)
                    .inspect_err(|_| workspace.clear())?;
                let replay = self.launcher.as_ref().and(gpu).map(|_| Replay::Unsupported);
                workspace.finish(parts, Report { replay, ..report }, run);
            }
        }
        if let Some((programs, (fallback, requests))) =
            self.fallbacks.programs.as_ref().zip(fallen_back)
        {
            programs.count(fallback, requests);
        }
        Ok(())
    }
}

impl Worker for Executor {
    fn run(
        &mut self,
        parts: &mut Vec<Part>,
        reason: BatchReason,
        on_cpu: &dyn Fn(),
        done: &mut Completions,
    ) {
        if Fetch::is_needed(parts) {
            let fetch = Fetch::start(parts, &mut self.workspace.copier);
            fetch.check(parts, &self.workspace.copier.finish());
        }
        if let [part @ Part { rows: None, .. }] = &mut parts[..]
            && self.plan.has_fixed_rows
        {
            part.rows = self.plan.own_rows(&part.request);
        }
        let apart: Vec<_> =
            parts.extract_if(.., |part| part.request.too_large().is_some()).collect();
        let attempt = Attempt { reason, fallback: None, on_cpu };
        self.run_parts(parts, attempt, done);
        apart.into_iter().for_each(|part| self.run_parts(&mut vec![part], attempt, done));
    }

    fn set_threads(&mut self, threads: usize) {
        self.engine.set_threads(threads);
    }

    fn interrupts(&self) -> Option<&Interrupts> {
        self.interrupts.as_ref()
    }

    fn take_failure(&mut self) -> bool {
        std::mem::take(&mut self.has_failed)
    }

    fn recover(&mut self) {
        self.has_failed = true;
        self.workspace.clear();
        let _ = self.engine.stream().map(|stream| stream.wait());
        self.engine.conclude();
    }
}
