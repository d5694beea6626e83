//! One thread's runs of a session. One that repeats the shapes and addresses of an earlier run
//! makes no value and allocates nothing.

use std::ffi::c_char;
use std::ptr;
use std::sync::Arc;
use std::time::Instant;

use ort::AsPointer;
use ort::sys::OrtValue;
use pillion_engine::{Context, Interrupt, Job, can_bind};
use pillion_gpu::Stream;
use pillion_memory::device::Gpu;
use pillion_protocol::{DType, ErrorKind, Result};
use pillion_tensor::{Few, Layout, Pool, Tensor, memory_error};

use crate::allocator::with_memory;
use crate::denormals;
use crate::race::{Graph, Races, Size};
use crate::run_options::RunControl;
use crate::session::Session;
use crate::shapes::OutputShapes;
use crate::status::call;
use crate::value::{Value, ValueCache};

/// On the CPU, a larger output is left to ONNX Runtime's allocator, which `keeps_memory` governs.
const POOLED_BYTES: usize = 64 << 10;

pub struct OrtContext {
    values: ValueCache,
    arguments: Arguments,
    control: Arc<RunControl>,
    threads: usize,
    pool: Pool,
    shapes: OutputShapes,
    races: Races,
    session: Arc<Session>,
}

/// The arrays that `Run` takes, kept for their capacity.
#[derive(Default)]
struct Arguments {
    input_names: Vec<*const c_char>,
    inputs: Vec<*const OrtValue>,
    output_names: Vec<*const c_char>,
    /// Null for one that the run is to make.
    outputs: Vec<*mut OrtValue>,
}

impl OrtContext {
    pub fn new(session: Arc<Session>) -> Result<Self> {
        let (control, threads) = (Arc::new(RunControl::new()?), session.options.threads);
        let input_names = session.input_names.iter().map(|name| name.as_ptr()).collect();
        let arguments = Arguments { input_names, ..Arguments::default() };
        let (values, (pool, shapes, races)) = (ValueCache::new(session.gpu())?, Default::default());
        Ok(Self { values, arguments, control, threads, pool, shapes, races, session })
    }

    /// An output that is given no place is allocated by the run. On a GPU it is also copied to the
    /// host, and the run waits for that, so there even a guess at its layout pays.
    fn offer_own_memory(&mut self, job: &mut Job) -> Result<()> {
        let gpu = self.session.gpu();
        let sizes = 1..=if gpu.is_some() { usize::MAX } else { POOLED_BYTES };
        for wanted in job.outputs.iter_mut().filter(|wanted| wanted.offer.is_none()) {
            if gpu.is_none() && self.shapes.seen(&job.inputs, wanted.index).is_none() {
                continue;
            }
            let fits = |layout: &Layout| layout.size().is_ok_and(|size| sizes.contains(&size));
            let layout = self.predict(&job.inputs, wanted.index).filter(fits);
            wanted.offer = layout.map(|layout| self.pool.tensor(gpu, layout)).transpose()?;
        }
        Ok(())
    }

    /// After a failure, `results` is as it was, and nothing is still running.
    fn attempt(&mut self, job: &Job, results: &mut Vec<Tensor>) -> Result<()> {
        let earlier = results.len();
        let outcome = with_memory(self.session.options.keeps_memory, || self.run(job))
            .map_err(|error| self.control.reason_to_stop().unwrap_or(error))
            .and_then(|()| self.collect(job, results));
        self.values.trim();
        match outcome {
            Ok(()) => self.shapes.learn(job, &results[earlier..]),
            Err(_) => results.truncate(earlier),
        }
        if let Some(stream) = &self.session.stream {
            stream.hold(tensors(job).map(|tensor| &tensor.data));
            // A fault comes back as an ordinary failure. The driver tells which this is.
            if outcome.is_err() && !stream.is_capturing() {
                stream.wait().map_err(memory_error)?;
            }
        }
        outcome
    }

    fn run(&mut self, job: &Job) -> Result<()> {
        let Arguments { input_names, inputs, output_names, outputs } = &mut self.arguments;
        inputs.clear();
        output_names.clear();
        outputs.clear();
        for input in &job.inputs {
            inputs.push(self.values.get(input)?);
        }
        for wanted in &job.outputs {
            output_names.push(self.session.output_names[wanted.index].as_ptr());
            let value = wanted.offer.as_ref().map(|offer| self.values.get(offer));
            outputs.push(value.unwrap_or(Ok(ptr::null_mut()))?);
        }
        let is_all_on_device = self.session.stream.is_some()
            && tensors(job).all(|tensor| tensor.data.gpu().is_some())
            && !outputs.contains(&ptr::null_mut());
        let options =
            if is_all_on_device { &self.control.not_waiting } else { &self.control.waiting };
        let opened = self.session.with_threads(self.threads);
        let race = job.shared_rows.filter(|_| opened.for_batches.is_some()).map(|rows| {
            let bytes = job.inputs.iter().map(|input| input.data.len()).sum();
            let size = Size { rows, bytes, threads: opened.threads };
            (size, self.races.choose(size), Instant::now())
        });
        let session = match (&opened.for_batches, race) {
            (Some(for_batches), Some((_, Graph::ForBatches, _))) => for_batches,
            _ => &opened,
        };
        // SAFETY: each array has the length given and outlives the call. So does the memory under
        // each value, and the stream goes on to hold any that the run has not finished with. A
        // session may run on several threads at once.
        denormals::with(self.session.flushes_denormals, || unsafe {
            call!(Run(
                session.raw.ptr().cast_mut(),
                options.ptr(),
                input_names.as_ptr(),
                inputs.as_ptr(),
                inputs.len().min(input_names.len()),
                output_names.as_ptr(),
                output_names.len(),
                outputs.as_mut_ptr()
            ))
        })?;
        race.inspect(|&(size, graph, started)| self.races.note(size, graph, started.elapsed()));
        Ok(())
    }

    /// Must follow each run that succeeds, once.
    fn collect(&self, job: &Job, results: &mut Vec<Tensor>) -> Result<()> {
        let outputs = job.outputs.iter().zip(&self.arguments.outputs);
        let unbound = outputs.filter(|(wanted, _)| wanted.offer.is_none());
        // SAFETY: the run has put a new value wherever it found a null.
        let made: Few<_> = unbound.map(|(_, &raw)| unsafe { Value::from_raw(raw) }).collect();
        let mut made = made.into_iter().map(|value| value.into_tensor(&job.inputs, &self.session));
        for wanted in &job.outputs {
            results.extend(wanted.offer.clone().map(Ok).or_else(|| made.next()).transpose()?);
        }
        Ok(())
    }
}

/// All that a job is bound to.
fn tensors(job: &Job) -> impl Iterator<Item = &Tensor> {
    job.inputs.iter().chain(job.outputs.iter().filter_map(|wanted| wanted.offer.as_ref()))
}

impl Context for OrtContext {
    fn stream(&self) -> Option<&Arc<Stream>> {
        self.session.stream.as_ref()
    }

    fn memory(&self) -> Option<Gpu> {
        self.session.gpu()
    }

    fn set_threads(&mut self, threads: usize) {
        self.threads = threads;
    }

    fn interrupt(&self) -> Option<Arc<dyn Interrupt>> {
        Some(self.control.clone())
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
        self.offer_own_memory(job)?;
        let outcome = self.attempt(job, results);
        // An offer of the wrong shape fails the whole run.
        if outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::Overloaded)
            && self.control.reason_to_stop().is_none()
            && job.outputs.iter().any(|wanted| wanted.offer.is_some())
            && !self.stream().is_some_and(|stream| stream.is_capturing())
        {
            job.outputs.iter_mut().for_each(|wanted| wanted.offer = None);
            return self.attempt(job, results);
        }
        outcome
    }
}
