//! One graph, with the tensors that it reads and writes.

use std::sync::Arc;

use pillion_gpu::{Graph, Stream};
use pillion_memory::device::Gpu;
use pillion_memory::{ALIGNMENT, Span};
use pillion_protocol::{Result, fail};
use pillion_tensor::{Few, Layout, Tensor, memory_error};

use super::{Borrowed, CaptureFailure, Key};
use crate::{Context, Job, JobOutput, Model};

/// It holds nothing of a client's, so that memory which the client frees comes back.
pub struct Captured {
    pub(super) key: Key,
    pub(super) graph: Arc<Graph>,
    /// For each input and then each output. `None` where a client's tensor is used.
    pub(super) buffers: Few<Option<Tensor>>,
    /// Where each output lies. `None` if that is the client's place for it.
    results: Few<Option<Tensor>>,
    pub(super) layouts: Few<Layout>,
}

/// Gives a tensor for each layout for which none is borrowed, all in one allocation.
pub fn allocate<'a>(
    gpu: Gpu,
    layouts: impl Iterator<Item = &'a Layout>,
    borrowed: &Borrowed,
) -> Result<Few<Option<Tensor>>> {
    let (mut places, mut end) = (Vec::new(), 0);
    for (at, layout) in layouts.enumerate() {
        let size = layout.size()?;
        let is_own = borrowed.get(at).is_none_or(Option::is_none);
        places.push(is_own.then_some((layout, end, size)));
        end += if is_own { size.next_multiple_of(ALIGNMENT) } else { 0 };
    }
    crate::check_room(gpu, end)?;
    let block = (end > 0).then(|| gpu.allocate(end)).transpose().map_err(memory_error)?;
    let tensor = |(block, (layout, start, size)): (&Span, (&Layout, _, _))| {
        Ok(Tensor { layout: layout.clone(), data: block.slice(start, size).map_err(memory_error)? })
    };
    places.into_iter().map(|place| block.as_ref().zip(place).map(tensor).transpose()).collect()
}

impl Key {
    /// The plain run that a graph on these tensors stands for.
    pub(super) fn job(&self, buffers: &[Option<Tensor>], borrowed: &Borrowed) -> Job {
        let tensor =
            |(at, own): (usize, &Option<Tensor>)| own.clone().or_else(|| borrowed.get(at)?.clone());
        let mut tensors = buffers.iter().enumerate().map(tensor);
        let inputs = tensors.by_ref().take(self.shapes.inputs.len()).flatten().collect();
        let outputs = self.shapes.outputs.iter().zip(tensors);
        let outputs = outputs.map(|(&index, offer)| JobOutput { index, offer }).collect();
        Job { inputs, outputs, ..Job::default() }
    }
}

impl Captured {
    /// Nothing runs, so the borrowed tensors are not touched.
    pub(super) fn new(
        model: &dyn Model,
        (context, stream): (&mut dyn Context, &Stream),
        key: &Key,
        buffers: Few<Option<Tensor>>,
        borrowed: &Borrowed,
    ) -> Result<Self, CaptureFailure> {
        let spans: Vec<_> = borrowed.iter().flatten().map(|tensor| tensor.data.clone()).collect();
        let (mut job, mut outputs, mut ran) = (key.job(&buffers, borrowed), Vec::new(), Ok(()));
        let graph = stream.capture(&spans, || ran = context.enqueue(&mut job, &mut outputs))?;
        ran?;
        model.adopt(&key.shapes.inputs, &graph);

        let mut results = Few::new();
        for (output, at) in outputs.iter().zip(key.shapes.inputs.len()..) {
            let place = borrowed.get(at).and_then(Option::as_ref);
            let is_in_place = place.is_some_and(|place| place.data.is_at(&output.data));
            let is_view = spans.iter().any(|span| span.overlaps(&output.data));
            if output.data.gpu().is_none() || (is_view && !is_in_place) {
                return Err(CaptureFailure::Impossible("an output is not made by a kernel".into()));
            }
            results.push((!is_in_place).then(|| output.clone()));
        }
        let layouts = outputs.into_iter().map(|output| output.layout).collect();
        Ok(Self { key: key.clone(), graph, buffers, results, layouts })
    }

    /// What `job` borrows. Fails unless its tensors are just those that the graph names.
    pub(super) fn match_job(&self, job: &Job) -> Result<Borrowed> {
        let offer = |&index: &usize| {
            job.outputs.iter().find(|wanted| wanted.index == index)?.offer.as_ref()
        };
        let given = job.inputs.iter().map(Some).chain(self.key.shapes.outputs.iter().map(offer));
        let layouts = self.key.shapes.inputs.iter().chain(&self.layouts);
        let mut borrowed = Borrowed::new();
        for (at, ((given, own), layout)) in given.zip(&self.buffers).zip(layouts).enumerate() {
            let address = match own {
                Some(_) if at >= job.inputs.len() => None,
                Some(own) => Some(own.data.as_ptr().addr()),
                None => self.key.addresses[at],
            };
            let fits =
                |it: &Tensor| Some(it.data.as_ptr().addr()) == address && it.layout == *layout;
            if address.is_some() && !given.is_some_and(fits) {
                self.graph.invalidate();
                fail!(ModelError, "a tensor is not where its graph expects it");
            }
            borrowed.push(given.filter(|_| own.is_none()).cloned());
        }
        Ok(borrowed)
    }

    /// In the order of the key's outputs.
    pub(super) fn results(&self, borrowed: &Borrowed) -> Few<Tensor> {
        let results = self.results.iter().zip(self.key.shapes.inputs.len()..);
        results.filter_map(|(own, at)| own.clone().or_else(|| borrowed.get(at)?.clone())).collect()
    }

    /// A graph that cannot be launched is not tried again.
    pub(super) fn launch(&self, stream: &Stream, borrowed: &Borrowed) -> Result<()> {
        let launched = stream.launch(&self.graph).inspect_err(|_| self.graph.invalidate());
        stream.hold(borrowed.iter().flatten().map(|tensor| &tensor.data));
        launched.map_err(memory_error)
    }

    /// False once its launch has failed, or memory that it names has gone.
    pub fn is_valid(&self) -> bool {
        self.graph.is_valid()
    }
}
