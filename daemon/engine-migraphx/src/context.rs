//! One thread's runs of an instance's programs.

use std::sync::Arc;

use pillion_engine::{Context, Job, can_bind};
use pillion_gpu::Stream;
use pillion_memory::Span;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, fail};
use pillion_tensor::copy::pack;
use pillion_tensor::{Copier, Few, Layout, Pool, Tensor, memory_error};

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

    fn buffers(&mut self, loaded: &Loaded, job: &Job) -> Result<Few<Span>> {
        let memory = self.memory();
        let offer = |index: usize| {
            let offer = job.outputs.iter().find(|wanted| wanted.index == index)?.offer.as_ref()?;
            (offer.layout == loaded.outputs[index] && can_bind(memory, offer))
                .then(|| offer.data.clone())
        };
        let mut buffers = Few::new();
        for (role, parameter) in loaded.roles.iter().zip(&loaded.program.parameters) {
            let given = match *role {
                Role::Input(index) if can_bind(memory, &job.inputs[index]) => {
                    Some(job.inputs[index].data.clone())
                }
                Role::Input(_) => fail!(ModelError, "an input does not lie where the program runs"),
                Role::Output(index) => offer(index),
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
            let (shape, mut data, is_in_buffer) = results.output(wanted.index, buffers)?;
            // It lies in the program's own memory, which the next run may change.
            if data.gpu().is_some() && !is_in_buffer {
                let copy = self.pool.take(data.gpu(), data.len())?;
                self.copier.join(&copy, [&data].into_iter())?;
                data = copy;
            }
            outputs.push(self.dense(loaded.outputs[wanted.index].clone(), &shape, data)?);
        }
        Ok(())
    }

    fn dense(&mut self, layout: Layout, shape: &Strided, data: Span) -> Result<Tensor> {
        if shape.layout.size()? != layout.size()? {
            fail!(ModelError, "MIGraphX gave {} in place of {layout}", shape.layout);
        }
        if shape.is_row_major() || data.is_empty() {
            return Ok(Tensor { layout, data });
        }
        // We have no kernel of our own, so the host puts the elements in order.
        let bytes = self.copier.download(&data)?;
        let element = layout.dtype.size().unwrap_or(1);
        let packed = pack(&bytes.to_vec(), &shape.layout.shape, &shape.strides, element);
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
