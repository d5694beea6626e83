//! One thread's runs of an instance's programs.

use std::sync::Arc;

use pillion_engine::{Context, Job, can_bind};
use pillion_gpu::Stream;
use pillion_memory::Span;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, fail};
use pillion_tensor::copy::pack;
use pillion_tensor::{Copier, Few, Layout, Pool, Tensor, memory_error};

use crate::gather;
use crate::instance::Instance;
use crate::library::Strided;
use crate::loaded::{Loaded, Role};

pub struct MigraphxContext {
    pool: Pool,
    copier: Copier,
    instance: Arc<Instance>,
}

impl MigraphxContext {
    pub fn new(instance: Arc<Instance>) -> Self {
        let mut copier = Copier::default();
        copier.share(instance.stream.as_ref());
        Self { pool: Pool::default(), copier, instance }
    }

    /// The job's place for an output, if the program's can go there.
    fn offer(&self, loaded: &Loaded, job: &Job, index: usize) -> Option<Span> {
        let offer = job.outputs.iter().find(|wanted| wanted.index == index)?.offer.as_ref()?;
        let fits = offer.layout == loaded.outputs[index] && can_bind(self.memory(), offer);
        fits.then(|| offer.data.clone())
    }

    fn buffers(&mut self, loaded: &Loaded, job: &Job) -> Result<Few<Span>> {
        let memory = self.memory();
        let mut buffers = Few::new();
        for (role, parameter) in loaded.roles.iter().zip(&loaded.program.parameters) {
            let given = match *role {
                Role::Input(index) if can_bind(memory, &job.inputs[index]) => {
                    Some(job.inputs[index].data.clone())
                }
                Role::Input(_) => fail!(ModelError, "an input does not lie where the program runs"),
                Role::Output(index) => self.offer(loaded, job, index),
                Role::Indirect => None,
            };
            buffers.push(given.map_or_else(|| self.pool.take(memory, parameter.bytes), Ok)?);
        }
        Ok(buffers)
    }

    fn start(
        &mut self,
        loaded: &Loaded,
        job: &Job,
        buffers: &[Span],
        outputs: &mut Vec<Tensor>,
    ) -> Result<()> {
        let mut bindings = loaded.bindings.lock();
        let stream = self.instance.stream.as_deref();
        // SAFETY: the bindings and the stream are the program's. The buffers have the layouts that
        // `Loaded` checked against the parameters, and `buffers` checked their place.
        let results = unsafe { loaded.program.run(&mut bindings, buffers, stream) }?;
        for wanted in &job.outputs {
            let (shape, data, is_in_buffer) = results.output(wanted.index, buffers)?;
            let layout = loaded.outputs[wanted.index].clone();
            if shape.layout.size()? != layout.size()? {
                fail!(ModelError, "MIGraphX gave {} in place of {layout}", shape.layout);
            }
            // The program's own memory on a GPU may change with its next run.
            let can_stay = is_in_buffer || data.gpu().is_none();
            outputs.push(if data.is_empty() || (can_stay && shape.is_row_major()) {
                Tensor { layout, data }
            } else {
                let is_bound = |place: &Span| buffers.iter().any(|buffer| buffer.overlaps(place));
                let place = self.offer(loaded, job, wanted.index).filter(|place| !is_bound(place));
                self.copy_in_order(layout, &shape, &data, place)?
            });
        }
        Ok(())
    }

    fn copy_in_order(
        &mut self,
        layout: Layout,
        shape: &Strided,
        data: &Span,
        place: Option<Span>,
    ) -> Result<Tensor> {
        let (lengths, element) = (&shape.layout.shape, layout.dtype.size().unwrap_or(1));
        if let Some(stream) = &self.instance.stream
            && let Some(copies) = gather::copies(lengths, &shape.strides, element)
        {
            let to = place.map_or_else(|| self.pool.take(data.gpu(), layout.size()?), Ok)?;
            let copy = |runs| stream.copy(&to, data, runs).map_err(memory_error);
            copies.into_iter().try_for_each(copy)?;
            return Ok(Tensor { layout, data: to });
        }
        let packed = pack(&self.copier.download(data)?.to_vec(), lengths, &shape.strides, element);
        Tensor::from_bytes(layout, &packed.unwrap_or_default())
    }

    /// A failed run leaves work on a stream of the library's. Asking for the program's context, to
    /// finish that alone, would leak its weights.
    fn drain(&self) -> Result<()> {
        let Some(gpu) = self.instance.gpu else { return Ok(()) };
        if self.stream().is_some_and(|stream| stream.is_capturing()) {
            return Ok(());
        }
        let _no_captures = pillion_gpu::exclude_captures();
        gpu.wait_for_all().map_err(memory_error)?;
        self.stream().map_or(Ok(()), |stream| stream.wait().map_err(memory_error))
    }
}

impl Context for MigraphxContext {
    fn stream(&self) -> Option<&Arc<Stream>> {
        self.instance.stream.as_ref()
    }

    fn memory(&self) -> Option<Gpu> {
        Some(self.stream()?.gpu())
    }

    fn can_bind(&self, tensor: &Tensor) -> bool {
        // A program with `offload_copy` pins what it is given, and a client's region can shrink.
        self.memory() == self.instance.gpu && can_bind(self.memory(), tensor)
    }

    fn prepare(&mut self, inputs: &[Layout]) -> Result<()> {
        self.instance.prepare(inputs)
    }

    fn predict(&self, inputs: &[Tensor], output: usize) -> Option<Layout> {
        self.memory()?;
        let loaded = self.instance.find(inputs.iter().map(|input| &input.layout)).ok()?;
        Some(loaded.outputs[output].clone())
    }

    fn enqueue(&mut self, job: &mut Job, outputs: &mut Vec<Tensor>) -> Result<()> {
        let loaded = self.instance.find(job.inputs.iter().map(|input| &input.layout))?;
        let buffers = self.buffers(&loaded, job)?;
        // From ROCm 7.2.3 a run uses whichever device is current.
        let _current = self.instance.gpu.map(Gpu::enter).transpose().map_err(memory_error)?;
        self.start(&loaded, job, &buffers, outputs).or_else(|error| self.drain().and(Err(error)))
    }
}
