//! One thread's runs of a session.

use std::ffi::c_char;
use std::ptr;
use std::sync::Arc;

use ort::AsPointer;
use pillion_engine::{Context, Job, Wanted, can_bind};
use pillion_gpu::Stream;
use pillion_memory::device::Gpu;
use pillion_protocol::{DType, Result};
use pillion_tensor::{Few, Layout, Pool, Tensor, memory_error};

use crate::cuda::{DeviceValues, NoWait};
use crate::shapes::OutputShapes;
use crate::value::{Memory, Value};
use crate::{Session, check};

pub struct Runs {
    host: Memory,
    device: Option<(DeviceValues, NoWait)>,
    pool: Pool,
    shapes: OutputShapes,
    session: Arc<Session>,
}

impl Runs {
    pub(crate) fn new(session: Arc<Session>) -> Result<Self> {
        let on_gpu = |gpu| Ok((DeviceValues::new(gpu)?, NoWait::new()?));
        let (device, (pool, shapes)) = (session.gpu().map(on_gpu).transpose()?, Default::default());
        Ok(Self { host: Memory::host()?, device, pool, shapes, session })
    }

    /// An output that is given no place is copied to the host, and the run waits for that.
    fn offer_device_memory(&mut self, job: &mut Job) -> Result<()> {
        for wanted in job.outputs.iter_mut().filter(|wanted| wanted.offer.is_none()) {
            let layout = self.predict(&job.inputs, wanted.index);
            if let Some(layout) = layout.filter(|layout| layout.size().is_ok_and(|size| size > 0)) {
                wanted.offer = Some(self.pool.tensor(self.session.gpu(), layout)?);
            }
        }
        Ok(())
    }

    /// After a failure on a GPU, nothing is still running.
    fn attempt(&mut self, job: &Job) -> Result<Few<Tensor>> {
        let outputs = self.run(job);
        if let Some(stream) = &self.session.stream {
            let offers = job.outputs.iter().filter_map(|wanted| wanted.offer.as_ref());
            stream.hold(job.inputs.iter().chain(offers).map(|tensor| &tensor.data));
            // A fault comes back as an ordinary failure. The driver tells which this is.
            if outputs.is_err() && !stream.is_capturing() {
                stream.wait().map_err(memory_error)?;
            }
        }
        outputs
    }

    fn run(&mut self, job: &Job) -> Result<Few<Tensor>> {
        let Self { host, device, session, .. } = self;
        let mut on_host = Few::<Value>::new();
        device.iter_mut().for_each(|(values, _)| values.trim());
        let mut bind =
            |tensor: &Tensor| match device.as_mut().filter(|_| tensor.data.gpu().is_some()) {
                Some((values, _)) => values.get(tensor),
                None => {
                    let value = Value::of(tensor, host)?;
                    let raw = value.as_ptr();
                    on_host.push(value);
                    Ok(raw)
                }
            };
        let inputs: Few<_> = job.inputs.iter().map(&mut bind).collect::<Result<_>>()?;
        let offer = |wanted: &Wanted| wanted.offer.as_ref().map_or(Ok(ptr::null_mut()), &mut bind);
        let mut outputs: Few<_> = job.outputs.iter().map(offer).collect::<Result<_>>()?;

        let input_names: Few<*const c_char> =
            session.input_names.iter().map(|name| name.as_ptr()).collect();
        let output_names: Few<*const c_char> =
            job.outputs.iter().map(|wanted| session.output_names[wanted.index].as_ptr()).collect();
        let is_all_on_device = on_host.is_empty() && !outputs.contains(&ptr::null_mut());
        let no_wait = device.as_ref().filter(|_| is_all_on_device);
        // SAFETY: each array has the length given and outlives the call. So does the memory under
        // each value, and the stream goes on to hold any that the run has not finished with. A
        // session may run on several threads at once.
        check(unsafe {
            (ort::api().Run)(
                session.raw.ptr().cast_mut(),
                no_wait.map_or(ptr::null(), |(_, options)| options.as_ptr()),
                input_names.as_ptr(),
                inputs.as_ptr().cast(),
                inputs.len().min(input_names.len()),
                output_names.as_ptr(),
                output_names.len(),
                outputs.as_mut_ptr(),
            )
        })?;

        // SAFETY: the run succeeded, so it put a new value wherever it found a null.
        let adopt = |value| unsafe { Value::adopt(value, &job.inputs, session.clone()) };
        let made = job.outputs.iter().zip(outputs);
        let made: Few<_> =
            made.map(|(wanted, value)| wanted.offer.is_none().then(|| adopt(value))).collect();
        let result = |(wanted, made): (&Wanted, Option<Value>)| match made {
            Some(value) => Some(value.into_tensor()),
            None => wanted.offer.clone().map(Ok),
        };
        job.outputs.iter().zip(made).filter_map(result).collect()
    }
}

impl Context for Runs {
    fn stream(&self) -> Option<&Arc<Stream>> {
        self.session.stream.as_ref()
    }

    fn memory(&self) -> Option<Gpu> {
        self.session.gpu()
    }

    fn can_bind(&self, tensor: &Tensor) -> bool {
        let is_for_host = tensor.layout.dtype == DType::Bytes || tensor.data.is_empty();
        can_bind(self.memory().filter(|_| !is_for_host), tensor)
    }

    fn predict(&self, inputs: &[Tensor], output: usize) -> Option<Layout> {
        let layout = self.shapes.predict(&self.session.signature, inputs, output);
        layout.filter(|_| !self.session.passed_through.contains(&output))
    }

    fn enqueue(&mut self, job: &mut Job, results: &mut Vec<Tensor>) -> Result<()> {
        if self.device.is_some() {
            self.offer_device_memory(job)?;
        }
        let mut outputs = self.attempt(job);
        // An offer of the wrong shape fails the whole run.
        if outputs.is_err()
            && job.outputs.iter().any(|wanted| wanted.offer.is_some())
            && !self.stream().is_some_and(|stream| stream.is_capturing())
        {
            job.outputs.iter_mut().for_each(|wanted| wanted.offer = None);
            outputs = self.attempt(job);
        }
        let outputs = outputs?;
        self.shapes.learn(job, &outputs);
        results.extend(outputs);
        Ok(())
    }
}
