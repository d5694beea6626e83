//! Checks the arguments of a run, queues its work, and says where the results will be.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use stand_in_machine::Buffer;

use crate::MACHINE;
use crate::context::{Context, Queue};
use crate::error::{Error, Result, pass};
use crate::hip::{self, Memory};
use crate::kernel::Kernel;
use crate::layout::Home;
use crate::program::Program;
use crate::shape::Shape;

/// Kernels choose vector loads from shapes alone.
const ALIGNMENT: usize = 256;

pub struct Argument {
    pub shape: Arc<Shape>,
    pub address: usize,
    /// The memory of a result that the run allocated.
    pub _owner: Option<Box<dyn Any + Send + Sync>>,
}

pub type Parameters = BTreeMap<String, Arc<Argument>>;

impl Argument {
    fn buffer(&self, is_written: bool) -> Buffer {
        Buffer { pointer: self.address as _, bytes: self.shape.bytes(), is_written }
    }
}

struct Run<'a> {
    program: &'a Program,
    /// The inputs, then the outputs' parameters.
    bound: Vec<&'a Argument>,
}

/// # Safety
/// Where the program takes host memory, each argument must point to as much as its shape says.
pub unsafe fn run(
    program: &Program,
    parameters: &Parameters,
    queue: Option<Queue>,
) -> Result<Vec<Argument>> {
    if program.plan.target.is_none() {
        return Err(Error::new("program.cpp", "operator()", "No context available"));
    }
    if program.plan.signature.uses(&["NonZero", "NonMaxSuppression"]) {
        MACHINE.violation("a program is run that pads its results with what look like indices");
    }
    let tie = program.context.as_ref().zip(queue.as_ref());
    tie.map(|(context, queue)| context.open(queue)).transpose()?;
    let run = Run { program, bound: bind(program, parameters)? };
    let verdict = pass(program.event("run").pointers(run.bound.iter().map(|it| it.address)));
    let results = match &program.context {
        // SAFETY: the caller's promise.
        None => unsafe { run.on_ref() },
        // SAFETY: the caller's promise.
        Some(context) if program.plan.offload_copy => unsafe { run.with_offload_copy(context) },
        Some(context) => run.in_place(context),
    }?;
    // A failure comes with the work queued, and the closing step skipped.
    verdict?;
    tie.map(|(context, queue)| context.close(queue)).transpose()?;
    Ok(results)
}

fn bind<'a>(program: &Program, parameters: &'a Parameters) -> Result<Vec<&'a Argument>> {
    let error = |text| Error::new("program.cpp", "operator()", text);
    let find = |(name, shape): (String, Shape)| match parameters.get(&name) {
        None => Err(error(format!("Parameter not found: {name}"))),
        Some(argument) if *argument.shape != shape => Err(error(format!(
            "Incorrect shape {{{}}} for parameter: {name} should be: {shape}",
            argument.shape
        ))),
        Some(argument) if argument.address == 0 => MACHINE.violation(format!("{name} is null")),
        Some(argument) => Ok(&**argument),
    };
    program.plan.parameters().into_iter().map(find).collect()
}

impl Run<'_> {
    fn in_place(&self, context: &Context) -> Result<Vec<Argument>> {
        let Program { plan, .. } = self.program;
        let input_count = plan.signature.inputs.len();
        self.check_addresses(input_count);
        let buffers = self.bound.iter().enumerate();
        let buffers = buffers.map(|(index, argument)| argument.buffer(index >= input_count));
        let destinations = plan.layout.results.iter().map(|placement| match placement.home {
            Home::Parameter(index) => Some(input_count + index),
            _ => None,
        });
        self.launch(context, buffers.collect(), destinations.collect())?;
        // These operators read a value back, or run on the host.
        if plan.signature.uses(&["If", "Loop"]) {
            context.finish()?;
        }
        let results = plan.layout.results.iter().enumerate().map(|(index, placement)| {
            let base = match placement.home {
                Home::Input(input) => self.bound[input].address,
                Home::Parameter(parameter) => self.bound[input_count + parameter].address,
                Home::Literal | Home::Fresh => context.literals[&index].address,
            };
            self.result(index, base + placement.offset, None)
        });
        Ok(results.collect())
    }

    fn check_addresses(&self, input_count: usize) {
        let names = self.program.plan.parameters();
        let end = |argument: &Argument| argument.address + argument.shape.bytes();
        for (index, (argument, (name, _))) in self.bound.iter().zip(&names).enumerate() {
            if argument.address % ALIGNMENT != 0 {
                MACHINE.violation(format!("{name} is not aligned to {ALIGNMENT} bytes"));
            }
            let overlaps =
                |other: &&Argument| other.address < end(argument) && argument.address < end(other);
            if let Some(other) = self.bound[..index].iter().position(overlaps)
                && index >= input_count
            {
                MACHINE.violation(format!("{name} overlaps {}", names[other].0));
            }
        }
    }

    unsafe fn with_offload_copy(&self, context: &Context) -> Result<Vec<Argument>> {
        context.stream()?;
        let mut registered = BTreeMap::new();
        let mut buffers = Vec::new();
        for input in &self.bound {
            // One pointer may be bound to several inputs.
            let sharers = self.bound.iter().filter(|other| other.address == input.address);
            let bytes = sharers.map(|other| other.shape.bytes()).max().unwrap();
            let memory = match registered.remove(&input.address) {
                Some(memory) => memory,
                // SAFETY: the caller's promise.
                None => unsafe { Memory::register(input.address, bytes) }?,
            };
            buffers.push(Buffer { bytes: input.shape.bytes(), ..memory.buffer(false)? });
            registered.insert(input.address, memory);
        }
        let (mut results, mut destinations) = (Vec::new(), Vec::new());
        for (index, placement) in self.program.plan.layout.results.iter().enumerate() {
            let memory = Memory::pinned(placement.shape.bytes())?;
            destinations.push(Some(buffers.len()));
            buffers.push(memory.buffer(true)?);
            results.push(self.result(index, memory.address, Some(Box::new(memory))));
        }
        self.launch(context, buffers, destinations)?;
        context.finish().map(|()| results)
    }

    unsafe fn on_ref(&self) -> Result<Vec<Argument>> {
        let mut buffers: Vec<_> = self.bound.iter().map(|input| input.buffer(false)).collect();
        let (mut results, mut destinations) = (Vec::new(), Vec::new());
        for (index, placement) in self.program.plan.layout.results.iter().enumerate() {
            if let Home::Input(input) = placement.home {
                destinations.push(None);
                results.push(self.result(index, self.bound[input].address, None));
            } else {
                let mut memory = vec![0u64; placement.shape.bytes().div_ceil(8)];
                let address = memory.as_mut_ptr() as usize;
                destinations.push(Some(buffers.len()));
                results.push(self.result(index, address, Some(Box::new(memory))));
                buffers.push(results[index].buffer(true));
            }
        }
        let host: Vec<_> = buffers.iter().map(|buffer| buffer.pointer.cast()).collect();
        // SAFETY: the caller's promise for the inputs, and the rest were allocated above.
        unsafe { self.kernel(&buffers, destinations).run(host.as_ptr()) }.map(|()| results)
    }

    fn launch(
        &self,
        context: &Context,
        mut buffers: Vec<Buffer>,
        destinations: Vec<Option<usize>>,
    ) -> Result {
        let stream = context.stream()?;
        let kernel = self.kernel(&buffers, destinations);
        buffers.extend([context.scratch.buffer(true)?, context.weights.buffer(false)?]);
        // SAFETY: HIP gives an address for each buffer, and the kernel's are the first of them.
        let work = move |host| unsafe { kernel.run_unchecked(host) };
        hip::launch(stream, c"migraphx", &buffers, Box::new(work))
    }

    fn kernel(&self, buffers: &[Buffer], destinations: Vec<Option<usize>>) -> Kernel {
        let Program { plan, model, .. } = self.program.clone();
        Kernel { plan, model, sizes: buffers.iter().map(|it| it.bytes).collect(), destinations }
    }

    fn result(
        &self,
        index: usize,
        address: usize,
        _owner: Option<Box<dyn Any + Send + Sync>>,
    ) -> Argument {
        let shape = Arc::new(self.program.plan.layout.results[index].shape.clone());
        Argument { shape, address, _owner }
    }
}
