//! Takes one batch through an engine, and keeps one request's failure from the others.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pillion_memory::Span;
use pillion_memory::device::Gpu;
use pillion_protocol::{BatchReason, Error, ErrorKind, Fallback, Result, fail};

use super::gather::Gather;
use super::geometry::{Geometry, count_rows};
use super::route::{self, Route, Way};
use super::scatter::Run;
use super::{Instance, Part, Plan, Reserves, Worker};
use crate::engine::{Engine, Fault, Job};
use crate::request::{Request, Shared};
use crate::tensor::{Mover, Pool, Tensor};

pub struct Executor {
    plan: Arc<Plan>,
    reserves: Reserves,
    engine: Box<dyn Engine>,
    gpu: Option<Gpu>,
    cpu: Option<Box<dyn Engine>>,
    pool: Pool,
    mover: Mover,
    lists: Lists,
    /// Those of the last run, which are answered when the next one starts.
    served: Vec<Shared>,
}

/// Empty between runs, and kept for their room.
#[derive(Default)]
struct Lists {
    job: Job,
    results: Vec<Tensor>,
    gathered: Vec<usize>,
    mapped: Vec<Span>,
}

impl Lists {
    fn clear(&mut self) {
        self.job.inputs.clear();
        self.job.outputs.clear();
        self.job.request_rows.clear();
        self.results.clear();
        self.gathered.clear();
        self.mapped.clear();
    }
}

#[derive(Clone, Copy)]
struct Context<'a> {
    reason: BatchReason,
    /// That of a larger batch, which this is a piece of.
    fallback: Option<Fallback>,
    on_cpu: &'a dyn Fn(),
}

impl Executor {
    pub fn new(engine: Box<dyn Engine>, plan: &Arc<Plan>) -> Self {
        let (reserves, cpu, pool, mover, lists, served) = Default::default();
        let (plan, gpu) = (plan.clone(), engine.memory());
        Self { plan, reserves, engine, gpu, cpu, pool, mover, lists, served }
    }

    pub(super) fn of(instance: &Instance, plan: &Arc<Plan>, reserves: &Reserves) -> Result<Self> {
        let own = Self::new(instance.model.clone().engine()?, plan);
        let cpu = reserves.cpu.clone().map(|model| model.engine()).transpose()?;
        Ok(Self { reserves: reserves.clone(), gpu: instance.gpu, cpu, ..own })
    }

    /// Gives what a run takes once the first is over. A failure is left for requests to report.
    pub(super) fn warm_up(&mut self, sample: &[Tensor]) -> Option<Duration> {
        let outputs: Vec<_> = (0..self.plan.signature.outputs.len()).collect();
        self.engine.run_from_host(sample, &outputs).ok()?;
        let started = Instant::now();
        self.engine.run_from_host(sample, &outputs).ok().map(|_| started.elapsed())
    }

    /// Of those that came on a GPU. All others were checked as they came.
    fn check_values(&mut self, parts: &[Part]) {
        let unchecked =
            parts.iter().map(|part| &part.request).filter(|request| !request.is_checked());
        let fetched: Vec<_> =
            unchecked.map(|request| (request, request.fetch(&mut self.mover))).collect();
        let finished = self.mover.finish();
        for (request, inputs) in fetched {
            if let Err(error) =
                finished.clone().and(inputs).and_then(|inputs| request.check_fetched(inputs))
            {
                request.fail(error);
            }
        }
    }

    fn run_parts(&mut self, parts: &mut Vec<Part>, context: Context<'_>) {
        let Context { reason, fallback, on_cpu } = context;
        self.served.clear();
        // An earlier piece of a split request may have failed.
        parts.retain(|part| !part.request.has_failed());
        if parts.is_empty() {
            return;
        }
        let error = match route::choose(&self.plan, &self.reserves, parts) {
            Ok(Route::Split(rows)) => {
                let pieces = route::split(std::mem::take(parts), rows).into_iter();
                return pieces.for_each(|mut piece| {
                    self.run_parts(
                        &mut piece,
                        Context { fallback: Some(Fallback::Bucket), ..context },
                    )
                });
            }
            Ok(Route::Run(way)) => {
                if way.fallback == Some(Fallback::Cpu) && self.gpu.is_some() {
                    on_cpu();
                }
                let way = Way { fallback: way.fallback.or(fallback), ..way };
                let outcome = self.attempt(parts, way, reason);
                self.lists.clear();
                match (self.engine.conclude(), outcome) {
                    (_, Ok(())) => {
                        return self.served.extend(parts.drain(..).map(|part| part.request));
                    }
                    (Fault::Rows, Err(error)) => error,
                    (Fault::Engine, Err(error)) => {
                        return parts.iter().for_each(|part| part.request.fail(error.clone()));
                    }
                    (Fault::Nobody, Err(_)) => return self.run_parts(parts, context),
                }
            }
            Err(error) => error,
        };
        match &mut parts[..] {
            [part] if self.may_make_up_a_row(part) => {
                part.rows = Some(0..0);
                self.run_parts(parts, context);
            }
            [part] => part.request.fail(self.explain(&part.request, error)),
            // Nothing tells whose values were at fault.
            _ => parts.drain(..).for_each(|part| {
                self.run_parts(&mut vec![part], Context { reason: BatchReason::Retried, ..context })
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

    fn attempt(&mut self, parts: &[Part], way: Way, reason: BatchReason) -> Result<()> {
        let Way { size, fallback, program } = way;
        let Self { plan, pool, mover, lists: Lists { job, results, gathered, mapped }, .. } = self;
        let (engine, gpu) = match self.cpu.as_mut().filter(|_| fallback == Some(Fallback::Cpu)) {
            Some(cpu) => (&mut **cpu, None),
            None => (&mut *self.engine, self.gpu),
        };
        let geometry = Geometry::new(plan, parts, size);
        gathered.resize(parts.len(), 0);
        let filled =
            Gather { plan, engine, pool, mover, geometry, parts, copied: gathered, mapped }
                .fill(job);
        mover.finish().and(filled)?;
        let started = Instant::now();
        program.iter().for_each(|program| program.note_use(started));
        engine.submit(job)?;
        engine.complete(results)?;
        let compute = started.elapsed();
        if !mapped.iter().all(Span::is_intact) {
            fail!(Overloaded, "the system had no memory for a page of the input");
        }

        for (wanted, result) in job.outputs.iter().zip(&*results) {
            if let Some(rows) = geometry.rows.filter(|&rows| result.layout.rows() != Some(rows)) {
                let name = &plan.signature.outputs[wanted.index].name;
                fail!(
                    ModelError,
                    "output {name:?} is {} for {rows} rows, so it cannot be divided",
                    result.layout
                );
            }
        }
        if let Some((shelf, fallback)) = self.reserves.shelf.as_ref().zip(fallback) {
            let is_last = |part: &&Part| {
                part.rows.as_ref().is_none_or(|rows| Some(rows.end) == part.request.rows())
            };
            shelf.count(fallback, parts.iter().filter(is_last).count());
        }
        let (wanted, batch_size) = (&job.outputs, count_rows(parts));
        Run { geometry, wanted, results, gathered, batch_size, started, compute, fallback, gpu }
            .deliver(parts, reason, mover);
        Ok(())
    }
}

impl Worker for Executor {
    fn run(&mut self, parts: &mut Vec<Part>, reason: BatchReason, on_cpu: &dyn Fn()) {
        if !parts.iter().all(|part| part.request.is_checked()) {
            self.check_values(parts);
        }
        let apart: Vec<_> =
            parts.extract_if(.., |part| part.request.too_large().is_some()).collect();
        let context = Context { reason, fallback: None, on_cpu };
        self.run_parts(parts, context);
        parts.clear();
        apart.into_iter().for_each(|part| self.run_parts(&mut vec![part], context));
    }

    fn served(&mut self) -> &mut Vec<Shared> {
        &mut self.served
    }

    fn recover(&mut self) {
        self.lists.clear();
        self.engine.conclude();
    }
}
