//! One thread's way into an instance. While its job runs, another lane can start the next.

use std::collections::VecDeque;
use std::sync::Arc;

use pillion_memory::device::{Event, Gpu, Stream};
use pillion_memory::{Runs, Span};
use pillion_protocol::{Result, error};

use super::Instance;
use super::library::Strided;
use super::loaded::{Loaded, Role};
use crate::engine::{Engine, Job, can_bind};
use crate::tensor::copy::pack;
use crate::tensor::{Layout, Mover, Pool, Tensor, memory_error};

pub struct Lane {
    instance: Arc<Instance>,
    /// Where its tensors must lie.
    memory: Option<Gpu>,
    pool: Pool,
    mover: Mover,
    spare_events: Vec<Event>,
    started: VecDeque<Started>,
}

struct Started {
    /// Follows the job's work, if that is not done yet.
    event: Option<Event>,
    outputs: Vec<Output>,
    _program: Arc<Loaded>,
}

struct Output {
    layout: Layout,
    shape: Strided,
    data: Span,
}

impl Lane {
    pub fn new(instance: Arc<Instance>) -> Self {
        let memory = instance.programs.read().first().map_or(instance.gpu, |loaded| loaded.memory);
        let (pool, mover, spare_events, started) = Default::default();
        Self { instance, memory, pool, mover, spare_events, started }
    }

    fn buffers(&mut self, loaded: &Loaded, job: &Job) -> Result<Vec<Span>> {
        let offer = |index: usize| {
            let offer = job.outputs.iter().find(|wanted| wanted.index == index)?.offer.as_ref()?;
            (offer.layout == loaded.outputs[index] && can_bind(loaded.memory, offer))
                .then(|| offer.data.clone())
        };
        let mut buffers = Vec::with_capacity(loaded.roles.len());
        for (role, parameter) in loaded.roles.iter().zip(&loaded.program.parameters) {
            let given = match *role {
                Role::Input(index) if can_bind(loaded.memory, &job.inputs[index]) => {
                    Some(job.inputs[index].data.clone())
                }
                Role::Input(_) => {
                    return Err(error!(ModelError, "an input does not lie where the program runs"));
                }
                Role::Output(index) => offer(index),
                Role::Room => None,
            };
            buffers.push(given.map_or_else(|| self.pool.take(loaded.memory, parameter.bytes), Ok)?);
        }
        Ok(buffers)
    }

    /// `stream` is the program's own, under its lock.
    fn start(
        &mut self,
        loaded: &Loaded,
        job: &Job,
        buffers: Vec<Span>,
        mut stream: Option<&mut Stream>,
    ) -> Result<(Vec<Output>, Option<Event>)> {
        stream.iter_mut().for_each(|stream| buffers.iter().for_each(|buffer| stream.hold(buffer)));
        // SAFETY: the caller holds the program's turn. The buffers have the layouts that `Loaded`
        // checked against the parameters, and `buffers` checked their place.
        let results = unsafe { loaded.program.run(buffers, stream.as_deref()) }?;
        let mut outputs = Vec::with_capacity(job.outputs.len());
        for wanted in &job.outputs {
            let (shape, mut data, is_in_buffer) = results.output(wanted.index)?;
            // It lies in the program's own memory, which the next run may change.
            if let Some(stream) = stream.as_mut().filter(|_| !is_in_buffer) {
                let copy = self.pool.take(loaded.memory, data.len())?;
                stream.copy(&copy, &data, Runs::one(0, 0, data.len())).map_err(memory_error)?;
                data = copy;
            }
            outputs.push(Output { layout: loaded.outputs[wanted.index].clone(), shape, data });
        }
        let Some(stream) = stream else { return Ok((outputs, None)) };
        let mut event = self
            .spare_events
            .pop()
            .map_or_else(|| Event::new(stream.gpu()), Ok)
            .map_err(memory_error)?;
        stream.record(&mut event).map_err(memory_error)?;
        Ok((outputs, Some(event)))
    }

    fn dense(&mut self, Output { layout, shape, data }: Output) -> Result<Tensor> {
        if shape.layout.size()? != layout.size()? {
            return Err(error!(ModelError, "MIGraphX gave {} in place of {layout}", shape.layout));
        }
        if shape.is_row_major() || data.is_empty() {
            return Ok(Tensor { layout, data });
        }
        // We have no kernel of our own, so the host puts the elements in order.
        let bytes = self.mover.download(&data)?;
        let element = layout.dtype.size().unwrap_or(1);
        let packed = pack(&bytes.to_vec(), &shape.layout.shape, &shape.strides, element);
        Tensor::from_bytes(layout, &packed.unwrap_or_default())
    }
}

impl Engine for Lane {
    fn memory(&self) -> Option<Gpu> {
        self.memory
    }

    fn can_bind(&self, tensor: &Tensor) -> bool {
        // A program with `offload_copy` pins what it is given, and a client's region can shrink.
        self.memory == self.instance.gpu && can_bind(self.memory, tensor)
    }

    fn prepare(&mut self, inputs: &[Layout]) -> Result<()> {
        self.instance.prepare(inputs)
    }

    fn predict(&self, inputs: &[Tensor], output: usize) -> Option<Layout> {
        self.memory?;
        Some(
            self.instance.find(inputs.iter().map(|input| &input.layout)).ok()?.outputs[output]
                .clone(),
        )
    }

    fn submit(&mut self, job: &mut Job) -> Result<()> {
        let loaded = self.instance.find(job.inputs.iter().map(|input| &input.layout))?;
        let buffers = self.buffers(&loaded, job)?;
        // From ROCm 7.2.3 a run uses whichever device is current.
        let _current = self.instance.gpu.map(Gpu::enter).transpose().map_err(memory_error)?;
        let mut turn = loaded.turn.lock();
        let started = self.start(&loaded, job, buffers, turn.as_mut());
        if let (Err(_), Some(gpu)) = (&started, self.instance.gpu) {
            // Asking for the program's context, to finish that alone, would leak its weights.
            gpu.wait_for_all().map_err(memory_error)?;
            turn.as_mut().map(Stream::wait).transpose().map_err(memory_error)?;
        }
        drop(turn);
        let (outputs, event) = started?;
        self.started.push_back(Started { event, outputs, _program: loaded });
        Ok(())
    }

    fn complete(&mut self, outputs: &mut Vec<Tensor>) -> Result<()> {
        let started =
            self.started.pop_front().ok_or_else(|| error!(ModelError, "no job was submitted"))?;
        if let Some(mut event) = started.event {
            event.wait().map_err(memory_error)?;
            self.spare_events.push(event);
        }
        started.outputs.into_iter().try_for_each(|it| self.dense(it).map(|it| outputs.push(it)))
    }
}
