//! One batch's way through a context: copy in, run and copy out. On a GPU that is one chain on one
//! stream, which ends in a signal, and the host waits nowhere inside it.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::fast::FixedState;
use pillion_engine::replay::Captured;
use pillion_engine::{Context, Job};
use pillion_gpu::{Signal, Stream};
use pillion_memory::Span;
use pillion_memory::device::Gpu;
use pillion_protocol::{BatchReason, Error, Fallback, Replay, Result, fail};
use pillion_tensor::{Copier, HostCopies, Pool, Tensor};

use super::gather::Gather;
use super::geometry::{Geometry, count_rows};
use super::plan::Plan;
use super::route::Dispatch;
use super::scatter::Scatter;
use super::worker::{Part, finish_all};
use crate::completions::Completions;
use crate::programs::Lease;
use crate::request::Served;

/// One thread's memory for batches. Its lists are empty between them, and kept for their room.
#[derive(Default)]
pub struct Workspace {
    pub copier: Copier,
    pool: Pool,
    job: Job,
    results: Vec<Tensor>,
    /// For each part, in bytes.
    copied: Vec<usize>,
    mapped: Vec<Span>,
}

/// What a batch's requests are told of it.
#[derive(Clone, Copy)]
pub struct Report {
    pub reason: BatchReason,
    pub fallback: Option<Fallback>,
    pub gpu: Option<Gpu>,
    pub replay: Option<Replay>,
}

/// A batch whose work is all in a stream.
pub struct Chain {
    /// First, since nothing else may go before the work is done.
    pub signal: Signal,
    /// Equal for chains that should take equally long.
    pub kind: u64,
    pub failure: Option<Error>,
    parts: Vec<Part>,
    copied: Vec<usize>,
    host_copies: HostCopies,
    report: Report,
    started: Instant,
    _program: Option<Lease>,
    _graph: Option<Arc<Captured>>,
}

impl Workspace {
    /// Gives when the engine was started and when it returned. [`Workspace::finish`] or
    /// [`Workspace::detach`] must follow, or after an error [`Workspace::clear`].
    pub fn start(
        &mut self,
        plan: &Plan,
        context: &mut dyn Context,
        parts: &[Part],
        dispatch: &Dispatch,
    ) -> Result<Range<Instant>> {
        let Self { copier, pool, job, results, copied, mapped } = self;
        let geometry = Geometry::new(plan, parts, dispatch.size);
        copied.resize(parts.len(), 0);
        copier.share(context.stream());
        Gather { plan, context, pool, copier, geometry, parts, copied, mapped }.fill(job)?;
        if !copier.is_all_on_shared() {
            copier.finish()?;
        }
        let started = Instant::now();
        dispatch.program.iter().for_each(|program| program.note_use(started));
        context.enqueue(job, results)?;
        let returned = Instant::now();
        if !mapped.iter().all(Span::is_intact) {
            fail!(Overloaded, "the system had no memory for a page of the input");
        }

        for (wanted, result) in job.outputs.iter().zip(&*results) {
            let port = &plan.signature.outputs[wanted.index];
            let rows = port.batch_axis.get().and(geometry.rows);
            if let Some(rows) = rows.filter(|&rows| port.rows(&result.layout) != Some(rows)) {
                let name = &port.name;
                fail!(
                    ModelError,
                    "output {name:?} is {} for {rows} rows, so it cannot be divided",
                    result.layout
                );
            }
        }
        Scatter { geometry, wanted: &job.outputs, results }.start(parts, copied, copier);
        Ok(started..returned)
    }

    /// Those of the batch that has been started, by their place in the signature.
    pub fn outputs(&self) -> impl Iterator<Item = &Tensor> {
        let mut outputs: Vec<_> = self.job.outputs.iter().zip(&self.results).collect();
        outputs.sort_by_key(|(wanted, _)| wanted.index);
        outputs.into_iter().map(|(_, result)| result)
    }

    /// For a context with no stream.
    pub fn finish(&mut self, parts: &[Part], report: Report, run: Range<Instant>) {
        let copies = self.copier.finish();
        report.record(parts, &self.copied, run.start, run.end - run.start, copies);
        self.clear();
    }

    /// Ends the chain that has been started on `stream`, and takes all of `parts`.
    pub fn detach(
        &mut self,
        stream: &Arc<Stream>,
        parts: &mut Vec<Part>,
        (report, started): (Report, Instant),
        dispatch: &Dispatch,
        graph: Option<Arc<Captured>>,
    ) -> Chain {
        let (host_copies, failure) = match self.copier.detach() {
            Ok(copies) => (copies, None),
            Err(error) => (HostCopies::default(), Some(error)),
        };
        let shapes = self.job.inputs.iter().map(|input| &input.layout);
        let hash = |kind, layout| FixedState::with_seed(kind).hash_one(layout);
        let chain = Chain {
            signal: stream.signal(),
            kind: shapes.fold(u64::from(graph.is_some()), hash),
            failure,
            parts: std::mem::take(parts),
            copied: std::mem::take(&mut self.copied),
            host_copies,
            report,
            started,
            _program: dispatch.program.clone(),
            _graph: graph,
        };
        self.clear();
        chain
    }

    /// Leaves what is in a shared stream to its owner.
    pub fn clear(&mut self) {
        if !self.copier.is_idle() {
            let _ = self.copier.detach();
        }
        self.job.inputs.clear();
        self.job.outputs.clear();
        self.job.request_rows.clear();
        self.job.request_parameters.clear();
        self.results.clear();
        self.copied.clear();
        self.mapped.clear();
    }
}

impl Chain {
    /// What [`Chain::finish`] has to copy.
    pub fn host_bytes(&self) -> usize {
        self.host_copies.bytes()
    }

    /// Its signal must be done.
    pub fn finish(mut self, now: Instant, done: &mut Completions) {
        let outcome = self.failure.take().map_or_else(|| self.host_copies.run(), Err);
        self.report.record(&self.parts, &self.copied, self.started, now - self.started, outcome);
        finish_all(&mut self.parts, done);
    }
}

impl Report {
    fn record(
        self,
        parts: &[Part],
        copied: &[usize],
        started: Instant,
        compute: Duration,
        outcome: Result<()>,
    ) {
        let (Self { reason, fallback, gpu, replay }, batch_size) = (self, count_rows(parts));
        for (Part { request, rows }, &bytes_copied) in parts.iter().zip(copied) {
            let rows = rows.as_ref().map(Range::len);
            match &outcome {
                Ok(()) => request.record(Served {
                    rows,
                    batch_size,
                    reason,
                    started,
                    compute,
                    bytes_copied,
                    fallback,
                    gpu,
                    replay,
                }),
                Err(error) => request.fail(error.clone()),
            }
        }
    }
}
