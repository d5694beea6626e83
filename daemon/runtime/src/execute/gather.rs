//! Makes a batch's job: inputs bound where they lie if they can be, and else joined in one block.

use pillion_engine::{Context, Job, JobOutput};
use pillion_memory::device::Gpu;
use pillion_memory::{Span, WORTH_MAPPING};
use pillion_protocol::{DType, Result};
use pillion_tensor::copy::Rows;
use pillion_tensor::signature::BatchAxis;
use pillion_tensor::{Copier, Few, Layout, Pool, Tensor};

use super::geometry::{Geometry, SMALL_COPY, share, share_of_input, whole};
use super::plan::Plan;
use super::worker::Part;

pub struct Gather<'a> {
    pub plan: &'a Plan,
    pub context: &'a mut dyn Context,
    pub pool: &'a mut Pool,
    pub copier: &'a mut Copier,
    pub geometry: Geometry<'a>,
    pub parts: &'a [Part],
    /// For each part, the bytes copied.
    pub copied: &'a mut [usize],
    /// Blocks of the clients' own pages, which must still be intact after the run.
    pub mapped: &'a mut Vec<Span>,
}

impl Gather<'_> {
    /// Fills an empty job, which must not start before the copier has finished.
    pub fn fill(mut self, job: &mut Job) -> Result<()> {
        let Job { inputs, outputs, shared_rows, request_rows, request_parameters } = job;
        *shared_rows = self.geometry.rows.filter(|_| self.parts.len() > 1);
        if self.plan.is_provided {
            let rows = self.parts.iter().filter_map(|part| part.rows.as_ref());
            request_rows.extend(rows.map(|rows| rows.len() as u64));
            if self.parts.iter().any(|part| part.request.parameters.is_some()) {
                request_parameters
                    .extend(self.parts.iter().map(|it| it.request.parameters.clone()));
            }
        }
        for index in 0..self.plan.signature.inputs.len() {
            inputs.push(self.input(index)?);
        }
        if self.geometry.is_in_place() {
            outputs.extend(self.offers(inputs));
            return Ok(());
        }
        outputs.extend(
            asked_outputs(self.parts).iter().map(|&index| JobOutput { index, offer: None }),
        );
        Ok(())
    }

    fn input(&mut self, index: usize) -> Result<Tensor> {
        let is_strings = self.parts[0].request.inputs[index].layout.dtype == DType::Bytes;
        let memory = self.context.memory().filter(|_| !is_strings);
        if self.geometry.keeps(index) {
            let input = share_of_input(&self.parts[0], index)?;
            if self.context.can_bind(&input) {
                return Ok(input);
            }
            let is_bare = input.data.is_empty() && !self.plan.is_provided;
            let copy = self.block(
                index,
                memory.filter(|_| !is_bare),
                input.layout.clone(),
                input.data.len(),
            )?;
            self.copied[0] += self.copier.copy(&copy, &input)?;
            return Ok(copy);
        }

        let layout = self.geometry.layout(self.parts, index);
        if is_strings {
            return self.join_strings(index, layout);
        }
        if let Some(block) = self.side_by_side(index, &layout) {
            self.mapped.push(block.data.clone());
            return Ok(block);
        }
        let size = layout.size()?;
        let block = self.block(index, memory, layout, size)?;
        let is_small = |part: &Part| {
            let data = &part.request.input(index).data;
            data.gpu().is_none() && data.len() <= SMALL_COPY
        };
        match memory.filter(|_| self.parts.iter().all(is_small)) {
            Some(gpu) => {
                let staged = Tensor {
                    data: self.pool.take_pinned(gpu, block.data.len())?,
                    layout: block.layout.clone(),
                };
                self.stack(&staged, index, 2)?;
                self.copier.copy(&block, &staged)?;
            }
            None => self.stack(&block, index, 1)?,
        }
        Ok(block)
    }

    fn block(
        &mut self,
        index: usize,
        gpu: Option<Gpu>,
        layout: Layout,
        len: usize,
    ) -> Result<Tensor> {
        let data =
            self.context.make_room(index, gpu, len).unwrap_or_else(|| self.pool.take(gpu, len))?;
        Ok(Tensor { layout, data })
    }

    fn join_strings(&mut self, index: usize, layout: Layout) -> Result<Tensor> {
        let piece = |part: &Part| Ok(share_of_input(part, index)?.data);
        let pieces: Vec<_> = self.parts.iter().map(piece).collect::<Result<_>>()?;
        let block = self.block(index, None, layout, pieces.iter().map(Span::len).sum())?;
        self.copier.join(&block.data, pieces.iter())?;
        self.copied.iter_mut().zip(&pieces).for_each(|(copied, piece)| *copied += piece.len());
        Ok(block)
    }

    fn side_by_side(&self, index: usize, layout: &Layout) -> Option<Tensor> {
        let size = layout.size().ok()?;
        if size / self.parts.len() < WORTH_MAPPING
            || self.context.memory().is_some()
            || self.plan.signature.inputs[index].batch_axis != BatchAxis::FIRST
        {
            return None;
        }
        let piece = |part: &Part| Some(share_of_input(part, index).ok()?.data);
        let pieces: Vec<_> = self.parts.iter().map(piece).collect::<Option<_>>()?;
        // Padding and spare rows are in no client's memory.
        if pieces.iter().map(Span::len).sum::<usize>() != size {
            return None;
        }
        let block = Tensor { layout: layout.clone(), data: Span::side_by_side(&pieces)? };
        self.context.can_bind(&block).then_some(block)
    }

    /// Copies input `index` of each part into `block`, and leaves no row with an earlier batch's
    /// bytes. Each byte counts `times`.
    fn stack(&mut self, block: &Tensor, index: usize, times: usize) -> Result<()> {
        self.geometry.fill(index).map(|fill| self.copier.fill(&block.data, fill)).transpose()?;
        let axis = self.plan.signature.inputs[index].batch_axis.get().unwrap_or(0);
        let mut next = 0;
        for (part, copied) in self.parts.iter().zip(&mut *self.copied) {
            let source = part.request.input(index);
            let own = part.rows.clone().unwrap_or_else(|| 0..source.layout.shape[axis]);
            let rows = Rows { axis, to: next, from: own.start, count: own.len() };
            *copied += times * self.copier.copy_rows(block, source, Some(rows))?;
            next += own.len();
        }
        if next == 0 {
            return self.copier.fill(&block.data, &[0]);
        }
        // Spare rows repeat real ones, which the model is known to accept.
        let all = block.layout.shape[axis];
        while next < all {
            let count = next.min(all - next);
            self.copier.copy_rows(block, block, Some(Rows { axis, to: next, from: 0, count }))?;
            next += count;
        }
        Ok(())
    }

    fn offers(&self, inputs: &[Tensor]) -> impl Iterator<Item = JobOutput> {
        let part = &self.parts[0];
        part.request.outputs.iter().enumerate().map(move |(at, asked)| {
            let predict = || self.context.predict(inputs, asked.index);
            let offer = offer(part, at, self.context.memory(), predict);
            JobOutput {
                index: asked.index,
                offer: offer.filter(|offer| self.context.can_bind(offer)),
            }
        })
    }
}

/// The place of a lone part's output `at`, unless the engine must not write there.
pub fn offer(
    part: &Part,
    at: usize,
    memory: Option<Gpu>,
    predict: impl FnOnce() -> Option<Layout>,
) -> Option<Tensor> {
    let (request, asked) = (&part.request, &part.request.outputs[at]);
    let port = &request.signature.outputs[asked.index];
    if port.private {
        return None;
    }
    let is_piece = part.rows.as_ref().is_some_and(|rows| Some(rows.len()) != request.rows());
    let predicted = || predict().map(|it| if is_piece { whole(port, &it, part) } else { it });
    let layout = asked.expected.clone().or_else(predicted)?;
    share(port, &request.offer(at, &layout, memory)?, part).ok()
}

/// The outputs that any part asks for, in rising order.
pub fn asked_outputs(parts: &[Part]) -> Few<usize> {
    let mut all = Few::new();
    for asked in parts.iter().flat_map(|part| &part.request.outputs) {
        if let Err(at) = all.binary_search(&asked.index) {
            all.insert(at, asked.index);
        }
    }
    all
}
