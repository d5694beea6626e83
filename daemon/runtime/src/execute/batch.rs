//! Takes one batch through an engine, and keeps one request's failure from the others.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pillion_engine::replay::Candidate;
use pillion_engine::{Context, Fault};
use pillion_memory::device::Gpu;
use pillion_protocol::{BatchReason, Error, ErrorKind, Fallback, Replay, Result};
use pillion_tensor::Tensor;

use super::chain::{Chain, Report, Workspace};
use super::fetch::Fetch;
use super::launch::{Batch, Launched, Launcher};
use super::route::{self, Route, Way};
use super::{Instance, Part, Plan, Reserves, Worker};
use crate::request::{Request, Shared};

pub struct Executor {
    plan: Arc<Plan>,
    reserves: Reserves,
    engine: Box<dyn Context>,
    gpu: Option<Gpu>,
    cpu: Option<Box<dyn Context>>,
    workspace: Workspace,
    /// Those of the last run, which are answered when the next one starts.
    served: Vec<Shared>,
    /// Present on a GPU.
    launcher: Option<Arc<Launcher>>,
    /// The runs that are still on the GPU when [`Worker::run`] returns.
    pub(super) chains: Vec<Chain>,
    to_capture: Option<Candidate>,
    has_failed: bool,
}

#[derive(Clone, Copy)]
struct Occasion<'a> {
    reason: BatchReason,
    /// That of a larger batch, which this is a piece of.
    fallback: Option<Fallback>,
    on_cpu: &'a dyn Fn(),
}

impl Executor {
    pub fn new(engine: Box<dyn Context>, plan: &Arc<Plan>) -> Self {
        let (reserves, cpu, workspace, served, launcher, chains, to_capture) = Default::default();
        let (plan, gpu) = (plan.clone(), engine.memory());
        Self {
            plan,
            reserves,
            engine,
            gpu,
            cpu,
            workspace,
            served,
            launcher,
            chains,
            to_capture,
            has_failed: false,
        }
    }

    pub(super) fn of(
        instance: &Instance,
        plan: &Arc<Plan>,
        reserves: &Reserves,
        launcher: Option<Arc<Launcher>>,
    ) -> Result<Self> {
        let own = Self::new(instance.model.clone().context()?, plan);
        let cpu = reserves.cpu.clone().map(|model| model.context()).transpose()?;
        Ok(Self { reserves: reserves.clone(), gpu: instance.gpu, cpu, launcher, ..own })
    }

    /// Gives what a run takes once the first is over. A failure is left for requests to report.
    pub(super) fn warm_up(&mut self, sample: &[Tensor]) -> Option<Duration> {
        let outputs: Vec<_> = (0..self.plan.signature.outputs.len()).collect();
        self.engine.run_from_host(sample, &outputs).ok()?;
        let started = Instant::now();
        self.engine.run_from_host(sample, &outputs).ok().map(|_| started.elapsed())
    }

    /// What is left to do once the last batch has been passed on: a capture, if one is due.
    pub(super) fn take_capture(&mut self) -> Option<impl FnOnce()> {
        let (launcher, candidate) = self.launcher.as_ref().zip(self.to_capture.take())?;
        let engine = &mut *self.engine;
        Some(move || launcher.capture(engine, &candidate))
    }

    fn run_parts(&mut self, parts: &mut Vec<Part>, occasion: Occasion<'_>) {
        let Occasion { reason, fallback, on_cpu } = occasion;
        self.served.clear();
        // An earlier piece of a split request may have failed.
        self.has_failed |= parts.extract_if(.., |part| part.request.has_failed()).count() > 0;
        if parts.is_empty() {
            return;
        }
        let error = match route::choose(&self.plan, &self.reserves, parts, self.gpu) {
            Ok(Route::Split(rows)) => {
                let pieces = route::split(std::mem::take(parts), rows).into_iter();
                return pieces.for_each(|mut piece| {
                    self.run_parts(
                        &mut piece,
                        Occasion { fallback: Some(Fallback::Bucket), ..occasion },
                    )
                });
            }
            Ok(Route::Run(way)) => {
                if way.fallback == Some(Fallback::Cpu) && self.gpu.is_some() {
                    on_cpu();
                }
                let way = Way { fallback: way.fallback.or(fallback), ..way };
                let outcome = self.attempt(parts, way, reason);
                match (self.engine.conclude(), outcome) {
                    (_, Ok(())) => {
                        return self.served.extend(parts.drain(..).map(|part| part.request));
                    }
                    (Fault::Rows, Err(error)) => error,
                    (Fault::Engine, Err(error)) => {
                        self.has_failed = true;
                        return parts.iter().for_each(|part| part.request.fail(error.clone()));
                    }
                    (Fault::Nobody, Err(_)) => return self.run_parts(parts, occasion),
                }
            }
            Err(error) => error,
        };
        self.has_failed |= parts.len() == 1;
        match &mut parts[..] {
            [part] if self.may_make_up_a_row(part) => {
                part.rows = Some(0..0);
                self.run_parts(parts, occasion);
            }
            [part] => part.request.fail(self.explain(&part.request, error)),
            // Nothing tells whose values were at fault.
            _ => parts.drain(..).for_each(|part| {
                self.run_parts(
                    &mut vec![part],
                    Occasion { reason: BatchReason::Retried, ..occasion },
                )
            }),
        }
    }

    /// An unbatched model gets zero rows as they are, and a made-up row only if it fails on them.
    fn may_make_up_a_row(&self, part: &Part) -> bool {
        let is_empty = part.request.inputs.iter().all(|input| input.layout.rows() == Some(0));
        let has_rows = self.plan.signature.outputs.iter().all(|port| port.is_free(0));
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
    fn attempt(&mut self, parts: &mut Vec<Part>, way: Way, reason: BatchReason) -> Result<()> {
        let Self { plan, workspace, .. } = self;
        let (engine, gpu) = match self.cpu.as_mut().filter(|_| way.fallback == Some(Fallback::Cpu))
        {
            Some(cpu) => (&mut **cpu, None),
            None => (&mut *self.engine, self.gpu),
        };
        let is_last = |part: &&Part| {
            part.rows.as_ref().is_none_or(|rows| Some(rows.end) == part.request.rows())
        };
        let fallen_back =
            way.fallback.map(|fallback| (fallback, parts.iter().filter(is_last).count()));
        let report = Report { reason, fallback: way.fallback, gpu, replay: None };
        match self.launcher.as_ref().zip(engine.stream().cloned()) {
            Some((launcher, stream)) => loop {
                let batch = Batch { parts, way: &way, report };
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
                    .start(plan, engine, parts, &way)
                    .inspect_err(|_| workspace.clear())?;
                let replay = self.launcher.as_ref().and(gpu).map(|_| Replay::Unsupported);
                workspace.finish(parts, Report { replay, ..report }, run);
            }
        }
        if let Some((shelf, (fallback, requests))) = self.reserves.shelf.as_ref().zip(fallen_back) {
            shelf.count(fallback, requests);
        }
        Ok(())
    }
}

impl Worker for Executor {
    fn run(&mut self, parts: &mut Vec<Part>, reason: BatchReason, on_cpu: &dyn Fn()) {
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
        let occasion = Occasion { reason, fallback: None, on_cpu };
        self.run_parts(parts, occasion);
        parts.clear();
        apart.into_iter().for_each(|part| self.run_parts(&mut vec![part], occasion));
    }

    fn served(&mut self) -> &mut Vec<Shared> {
        &mut self.served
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
