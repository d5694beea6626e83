//! What runs a model. An engine knows nothing of clients, sockets or batching.

mod builtin;
#[cfg(test)]
mod conformance;
mod file;
mod kind;
pub mod migraphx;
mod onnxruntime;
mod room;
mod source;

use std::collections::VecDeque;
use std::sync::Arc;

use pillion_memory::device::Gpu;
use pillion_memory::{ALIGNMENT, Span};
use pillion_protocol::{Result, error};

pub use self::builtin::Passthrough;
pub use self::file::{ModelFile, WEIGHTS_BYTES};
pub use self::kind::Kind;
use self::migraphx::Mxr;
pub use self::onnxruntime::{check_library as check_onnxruntime, set_threads, threads};
pub use self::room::{HEADROOM, check_room, no_room};
pub use self::source::{OnnxModel, Source};
use crate::tensor::signature::Signature;
use crate::tensor::{Layout, Mover, Tensor};

/// One run. It keeps its memory alive, whatever becomes of the requests that it serves.
#[derive(Default)]
pub struct Job {
    /// In the signature's order, and accepted by it. The engine can bind each.
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Wanted>,
    /// For a provider whose requests share batches: the rows of each.
    pub request_rows: Vec<u64>,
}

pub struct Wanted {
    /// Into the signature's outputs. No job names one twice.
    pub index: usize,
    /// Where the engine should put the output if it has this very layout. Otherwise the engine
    /// answers from memory of its own, and stays inside this tensor if it touches it at all.
    pub offer: Option<Tensor>,
}

/// Whose doing a job's failure was.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// Any of its rows may be at fault.
    Rows,
    /// The engine lost it, and might lose others if it were tried again.
    Engine,
    /// It was never started, and can be tried again.
    Nobody,
}

/// One thread's way to run a model. It is made, used and dropped on that thread, unless
/// [`Opened::has_roaming_engines`].
pub trait Engine {
    /// Where its tensors must lie. `None` for the host.
    fn memory(&self) -> Option<Gpu> {
        None
    }

    /// Whether it can use a client's tensor where it lies.
    fn can_bind(&self, tensor: &Tensor) -> bool {
        can_bind(self.memory(), tensor)
    }

    /// Memory for an input of the next job, if it can use no other. It lies on `gpu`.
    fn make_room(&mut self, _gpu: Option<Gpu>, _len: usize) -> Option<Result<Span>> {
        None
    }

    /// Compiles for inputs like these if it has to, which no request may wait for.
    fn prepare(&mut self, _inputs: &[Layout]) -> Result<()> {
        Ok(())
    }

    /// The likely layout of an output, so that memory can be offered for it.
    fn predict(&self, _inputs: &[Tensor], _output: usize) -> Option<Layout> {
        None
    }

    /// Starts a job. After an error, there is nothing to complete and nothing still running.
    fn submit(&mut self, job: &mut Job) -> Result<()>;

    /// Waits for the oldest job, and adds its outputs in the order wanted, wherever they lie.
    fn complete(&mut self, outputs: &mut Vec<Tensor>) -> Result<()>;

    /// Follows each job once its outputs have been delivered, or it has failed. Gives whose
    /// fault a failure was.
    fn conclude(&mut self) -> Fault {
        Fault::Rows
    }
}

impl dyn Engine {
    pub fn run(&mut self, mut job: Job) -> Result<Vec<Tensor>> {
        let mut outputs = Vec::new();
        self.submit(&mut job)?;
        self.complete(&mut outputs).map(|()| outputs)
    }

    /// For checks, which can wait: compiles if it has to, and copies to the engine and back.
    pub fn run_from_host(&mut self, inputs: &[Tensor], outputs: &[usize]) -> Result<Vec<Tensor>> {
        self.prepare(&inputs.iter().map(|input| input.layout.clone()).collect::<Vec<_>>())?;
        let mut mover = Mover::default();
        let bring = |input: &Tensor| {
            if self.can_bind(input) { Ok(input.clone()) } else { mover.bring(input, self.memory()) }
        };
        let inputs = inputs.iter().map(bring).collect::<Result<_>>()?;
        let outputs = outputs.iter().map(|&index| Wanted { index, offer: None }).collect();
        self.run(Job { inputs, outputs, ..Job::default() })?
            .iter()
            .map(|output| mover.bring(output, None))
            .collect()
    }
}

fn can_bind(memory: Option<Gpu>, tensor: &Tensor) -> bool {
    // Kernels choose their vector loads from shapes alone.
    let is_aligned = tensor.data.as_ptr().addr().is_multiple_of(ALIGNMENT);
    tensor.data.gpu() == memory && (memory.is_none() || is_aligned)
}

/// Results that wait for [`Engine::complete`], in an engine that does its work as it is submitted.
#[derive(Default)]
struct Finished {
    outputs: VecDeque<Tensor>,
    /// How many of them each job has.
    counts: VecDeque<usize>,
}

impl Finished {
    /// After an error, it has none of them.
    fn push(&mut self, mut outputs: impl Iterator<Item = Result<Tensor>>) -> Result<()> {
        let before = self.outputs.len();
        let pushed = outputs.try_for_each(|output| output.map(|it| self.outputs.push_back(it)));
        match pushed {
            Ok(()) => self.counts.push_back(self.outputs.len() - before),
            Err(_) => self.outputs.truncate(before),
        }
        pushed
    }

    fn pop(&mut self, outputs: &mut Vec<Tensor>) -> Result<()> {
        let count = self.counts.pop_front();
        let count = count.ok_or_else(|| error!(ModelError, "no job was submitted"))?;
        outputs.extend(self.outputs.drain(..count));
        Ok(())
    }
}

/// One copy of a model, which the engines made from it share.
pub trait Opened: Send + Sync {
    fn signature(&self) -> &Signature;

    /// Present if it runs only the shapes that it has been given a compiled program for.
    fn programs(&self) -> Option<&dyn Programs> {
        None
    }

    /// Whether its engines run on the CPU, and any thread may take one over between jobs.
    fn has_roaming_engines(&self) -> bool {
        false
    }

    fn engine(self: Arc<Self>) -> Result<Box<dyn Engine>>;
}

/// Either call can wait for a whole GPU.
pub trait Programs {
    fn install(&self, inputs: &[Layout], compiled: &Mxr) -> Result<()>;

    /// No job may be using it.
    fn remove(&self, inputs: &[Layout]);
}

/// An error with the errors behind it, which is where `dlopen`'s own words are.
fn with_causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
