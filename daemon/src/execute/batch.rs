//! Takes one batch through an engine: bound in place if it is one request, else gathered into one
//! block and scattered back.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pillion_memory::Span;
use pillion_protocol::{BatchReason, Error, ErrorKind, Result, fail};
use smallvec::SmallVec;

use super::{Padding, Plan};
use crate::engine::{Engine, Job, Wanted};
use crate::request::{Request, Served};
use crate::schedule::{self, Batch};
use crate::tensor::{Layout, Tensor, memory_error};

type Part = schedule::Part<Arc<Request>>;

pub(super) struct Executor<'a> {
    engine: Box<dyn Engine>,
    plan: &'a Plan,
    /// For each input, the memory that it is gathered in.
    scratch: Vec<Option<Span>>,
}

/// How the engine's tensors differ from the requests'.
#[derive(Clone, Copy)]
struct Geometry<'a> {
    /// The engine's rows. `None` if they are just those of one whole request.
    rows: Option<usize>,
    /// The engine's length along the padded axis. `None` if no request is shorter.
    padded: Option<(&'a Padding, usize)>,
    in_place: bool,
}

/// A finished run.
struct Run<'a> {
    geometry: Geometry<'a>,
    /// Which outputs were computed, and their results.
    indices: SmallVec<[usize; 2]>,
    results: Vec<Tensor>,
    batch_size: usize,
    started: Instant,
    compute: Duration,
}

/// The rows that callers sent.
pub(super) fn size(parts: &[Part]) -> usize {
    let rows =
        |part: &Part| part.rows.as_ref().map(Range::len).or(part.request.rows()).unwrap_or(1);
    parts.iter().map(rows).sum()
}

impl<'a> Executor<'a> {
    pub fn new(engine: Box<dyn Engine>, plan: &'a Plan) -> Self {
        Self { engine, plan, scratch: vec![None; plan.signature.inputs.len()] }
    }

    /// Requests are answered as they are dropped here, except the last, which is given back.
    pub fn run(
        &mut self,
        Batch { mut parts, reason }: Batch<Arc<Request>>,
    ) -> Option<Arc<Request>> {
        let last = parts.last().map(|part| part.request.clone());
        // An earlier piece of a split request may have failed.
        parts.retain(|part| !part.request.has_failed());
        if parts.len() > 1 {
            match self.attempt(&parts) {
                Ok(run) => run.deliver(parts, reason),
                // Nothing tells whose values were at fault.
                Err(_) => {
                    parts.into_iter().for_each(|part| self.run_alone(part, BatchReason::Retried))
                }
            }
        } else if let Some(part) = parts.pop() {
            self.run_alone(part, reason);
        }
        last
    }

    fn run_alone(&mut self, part: Part, reason: BatchReason) {
        let mut parts = [part];
        let mut outcome = self.attempt(&parts);
        // An unbatched model gets zero rows as they are, and a made-up row only if it fails on them.
        let is_empty = parts[0].request.inputs.iter().all(|input| input.layout.rows() == Some(0));
        let has_rows = || self.plan.signature.outputs.iter().all(|port| port.is_free(0));
        if outcome.is_err() && parts[0].rows.is_none() && is_empty && has_rows() {
            parts[0].rows = Some(0..0);
            outcome = self.attempt(&parts).or(outcome);
        }
        match outcome {
            Ok(run) => run.deliver(parts, reason),
            Err(error) => parts[0].request.fail(self.explain(&parts[0].request, error)),
        }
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

    fn attempt(&mut self, parts: &[Part]) -> Result<Run<'a>> {
        let geometry = self.geometry(parts);
        let job =
            if geometry.in_place { self.bind(&parts[0])? } else { self.gather(parts, geometry)? };
        let indices: SmallVec<[_; 2]> = job.outputs.iter().map(|wanted| wanted.index).collect();
        let started = Instant::now();
        let results = self.engine.run(job)?;
        let compute = started.elapsed();

        for (&index, result) in indices.iter().zip(&results) {
            if let Some(rows) = geometry.rows.filter(|&rows| result.layout.rows() != Some(rows)) {
                let name = &self.plan.signature.outputs[index].name;
                fail!(
                    ModelError,
                    "output {name:?} is {} for {rows} rows, so it cannot be divided",
                    result.layout
                );
            }
        }
        Ok(Run { geometry, indices, results, batch_size: size(parts), started, compute })
    }

    fn geometry(&self, parts: &[Part]) -> Geometry<'a> {
        let plan = self.plan;
        let padded = plan.padding.as_ref().and_then(|padding| {
            let measures = parts.iter().filter_map(|part| padding.measure(&part.request.inputs));
            // An engine that takes any shape has no need of the whole bucket.
            let target = |(length, bucket)| if plan.static_shapes { bucket } else { length };
            let length = measures.clone().map(target).max()?;
            (measures.min()?.0 < length).then_some((padding, length))
        });
        let Part { request, rows } = &parts[0];
        let (own_rows, engine_rows) = (size(parts), plan.engine_rows(size(parts)));
        let keeps_rows = parts.len() == 1 && (rows.is_none() || engine_rows == own_rows);
        let is_whole = keeps_rows && (rows.is_none() || request.rows() == Some(own_rows));
        Geometry {
            rows: (!is_whole).then_some(engine_rows),
            padded,
            in_place: keeps_rows && padded.is_none(),
        }
    }

    fn bind(&self, part: &Part) -> Result<Job> {
        let request = &part.request;
        let inputs: Vec<Tensor> =
            request.inputs.iter().map(|input| share(input, part)).collect::<Result<_>>()?;
        let outputs = request.outputs.iter().enumerate().map(|(at, asked)| {
            let offer = || {
                let predicted = || Some(whole(self.engine.predict(&inputs, asked.index)?, part));
                share(&request.offer(at, asked.expected.clone().or_else(predicted)?)?, part).ok()
            };
            let is_private = self.plan.signature.outputs[asked.index].private;
            Wanted { index: asked.index, offer: if is_private { None } else { offer() } }
        });
        Ok(Job { outputs: outputs.collect(), inputs })
    }

    fn gather(&mut self, parts: &[Part], geometry: Geometry<'_>) -> Result<Job> {
        let mut inputs = Vec::new();
        for (index, first) in parts[0].request.inputs.iter().enumerate() {
            let mut layout =
                geometry.rows.map_or(first.layout.clone(), |rows| first.layout.with_axis(0, rows));
            let mut fill = None;
            if let Some((padding, length)) = geometry.padded {
                layout = padding.lengthen(index, &layout, length);
                fill = padding.fills[index].as_deref();
            }
            if geometry.rows.is_none() && fill.is_none() {
                inputs.push(first.clone());
                continue;
            }
            let block = self.scratch(index, layout)?;
            fill.map(|fill| block.data.fill(fill)).transpose().map_err(memory_error)?;
            stack(&block, index, parts)?;
            inputs.push(block);
        }
        let asked = parts.iter().flat_map(|part| &part.request.outputs);
        let mut indices: SmallVec<[usize; 8]> = asked.map(|asked| asked.index).collect();
        indices.sort_unstable();
        indices.dedup();
        Ok(Job {
            inputs,
            outputs: indices.into_iter().map(|index| Wanted { index, offer: None }).collect(),
        })
    }

    fn scratch(&mut self, index: usize, layout: Layout) -> Result<Tensor> {
        let size = layout.size()?;
        let span = match self.scratch[index].take().filter(|span| span.len() >= size) {
            Some(span) => span,
            None => Span::private(size).map_err(memory_error)?,
        };
        let data = self.scratch[index].insert(span).slice(0, size).map_err(memory_error)?;
        Ok(Tensor { layout, data })
    }
}

/// Copies input `index` of each part into `block`, and leaves no row with an earlier batch's bytes.
fn stack(block: &Tensor, index: usize, parts: &[Part]) -> Result<()> {
    let mut next = 0;
    for part in parts {
        let source = share(&part.request.inputs[index], part)?;
        let rows = source.layout.rows().unwrap_or(0);
        block.rows(next..next + rows)?.copy_from(&source)?;
        next += rows;
    }
    if next == 0 {
        return block.data.fill(&[0]).map_err(memory_error);
    }
    // Spare rows repeat a real one, which the model is known to accept.
    for spare in next..block.layout.rows().unwrap_or(0) {
        block.rows(spare..spare + 1)?.copy_from(&block.rows(0..1)?)?;
    }
    Ok(())
}

/// A part's rows of one of its request's tensors.
fn share(tensor: &Tensor, part: &Part) -> Result<Tensor> {
    match &part.rows {
        Some(rows) if Some(rows.len()) != part.request.rows() => tensor.rows(rows.clone()),
        _ => Ok(tensor.clone()),
    }
}

/// The layout of an output for all of a request's rows, from that for one part's.
fn whole(layout: Layout, part: &Part) -> Layout {
    match (&part.rows, part.request.rows()) {
        (Some(rows), Some(all)) if rows.len() != all => layout.with_axis(0, all),
        _ => layout,
    }
}

impl Run<'_> {
    fn deliver(self, parts: impl IntoIterator<Item = Part>, reason: BatchReason) {
        let mut next = 0;
        for part in parts {
            let rows = part.rows.as_ref().map(Range::len);
            let in_batch = next..next + rows.unwrap_or(0);
            next = in_batch.end;
            match self.scatter(&part, in_batch) {
                Ok(scattered) => {
                    let Self { batch_size, started, compute, .. } = self;
                    let bytes_copied = self.gathered(&part) + scattered;
                    part.request.record(Served {
                        rows,
                        batch_size,
                        reason,
                        started,
                        compute,
                        bytes_copied,
                    });
                }
                Err(error) => part.request.fail(error),
            }
        }
    }

    fn gathered(&self, part: &Part) -> usize {
        let Geometry { rows, padded, in_place } = self.geometry;
        let was_copied = |index: usize| {
            !in_place
                && (rows.is_some()
                    || padded.is_some_and(|(padding, _)| padding.fills[index].is_some()))
        };
        let copied = part.request.inputs.iter().enumerate().filter(|&(index, _)| was_copied(index));
        copied.filter_map(|(_, input)| share(input, part).ok()).map(|input| input.data.len()).sum()
    }

    /// Gives the number of bytes copied.
    fn scatter(&self, part: &Part, in_batch: Range<usize>) -> Result<usize> {
        let request = &part.request;
        let mut copied = 0;
        for (&index, result) in self.indices.iter().zip(&self.results) {
            let Some(at) = request.outputs.iter().position(|asked| asked.index == index) else {
                continue;
            };
            let source = match self.geometry.rows {
                Some(_) => &result.rows(in_batch.clone())?,
                None => result,
            };
            let mut layout = whole(source.layout.clone(), part);
            if let Some((padding, padded)) = self.geometry.padded {
                let length = padding.measure(&request.inputs).map_or(padded, |(length, _)| length);
                layout = padding.trim(index, &layout, padded, length)?;
            }
            let size = if layout == source.layout { source.data.len() } else { layout.size()? };
            let destination = share(&request.destination(at, layout, size)?, part)?;
            if destination.data.as_ptr() != source.data.as_ptr() {
                copied += destination.copy_from(source)?;
            }
        }
        Ok(copied)
    }
}
