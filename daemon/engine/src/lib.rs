//! What every back end implements: a [`Backend`] loads a [`Model`], whose [`Context`]s run it.
//!
//! It also has what they share: model files, made-up inputs and graph replay. It may touch those
//! files, tensors and streams, and knows nothing of any one back end, or of clients and batching.

mod builtin;
mod compare;
mod file;
mod onnx_model;
pub mod replay;
mod room;
pub mod samples;

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pillion_gpu::{Graph, Stream};
use pillion_memory::device::Gpu;
use pillion_memory::{ALIGNMENT, Span};
pub use pillion_onnx::session_options::{Optimization, SessionOptions};
use pillion_protocol::{Error, Result};
use pillion_tensor::signature::Signature;
use pillion_tensor::{Copier, Layout, Tensor, memory_error};

pub use self::builtin::{Builtin, Passthrough};
pub use self::compare::{difference, looks_the_same};
pub use self::file::{ModelFile, WEIGHTS_BYTES, hash_file};
pub use self::onnx_model::OnnxModel;
pub use self::room::{HEADROOM, check_room, no_room};

/// An engine, on one kind of device.
pub trait Backend: Sync {
    /// Fails, with the reason, unless its libraries are there and have what it needs.
    fn probe(&self) -> Result<()>;

    /// `gpu` is given if it runs on one.
    fn load(&self, model: &OnnxModel, gpu: Option<Gpu>, options: Options)
    -> Result<Arc<dyn Model>>;
}

#[derive(Clone)]
pub struct Options {
    /// Whether the working memory of its largest run is kept for the next.
    pub keeps_memory: bool,
    /// Whether float32 products may round their factors to 10 bits.
    pub allows_tf32: bool,
    pub session: SessionOptions,
    /// The most that one run takes on the CPU.
    pub threads: usize,
    /// Whether batches may run on [`OnnxModel::for_batches`], where that is quicker.
    pub has_graph_for_batches: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            keeps_memory: true,
            allows_tf32: false,
            session: SessionOptions::default(),
            threads: 1,
            has_graph_for_batches: false,
        }
    }
}

/// One copy of a model's weights, which the contexts made from it share.
pub trait Model: Send + Sync {
    fn signature(&self) -> &Signature;

    /// Present if it runs only the shapes that it has been given a compiled program for.
    fn programs(&self) -> Option<&dyn Programs> {
        None
    }

    /// Present if its runs can be given other numbers of threads than it was loaded with.
    fn thread_counts(&self) -> Option<&dyn ThreadCounts> {
        None
    }

    /// Whether its contexts run on the CPU, and any thread may take one over between jobs.
    fn has_movable_contexts(&self) -> bool {
        false
    }

    /// Why no run of it can be captured as a graph, as far as that is known without trying.
    fn obstacle_to_capture(&self) -> Option<String> {
        None
    }

    /// Whether a run can free memory that an earlier run of other shapes used.
    fn moves_scratch_memory(&self) -> bool {
        false
    }

    /// Has `graph`, a captured run on such inputs, destroyed before the memory of ours that it names.
    fn adopt(&self, _inputs: &[Layout], _graph: &Arc<Graph>) {}

    fn context(self: Arc<Self>) -> Result<Box<dyn Context>>;
}

/// Either call can wait for a whole GPU.
pub trait Programs {
    /// `footprint` is the device memory that the program in `compiled` takes.
    fn install(&self, inputs: &[Layout], compiled: &File, footprint: usize) -> Result<()>;

    /// No job may be using it.
    fn remove(&self, inputs: &[Layout]);
}

/// Each number of threads may need a copy of the weights, so either call can take seconds.
pub trait ThreadCounts {
    /// `model` is the one that it was loaded from.
    fn open(&self, model: &OnnxModel, threads: usize) -> Result<()>;

    /// Runs that have begun go on. The last number stays.
    fn close(&self, threads: usize);

    fn copies(&self) -> usize;
}

/// Stops a context's runs from another thread, between two of their operators.
pub trait Interrupt: Send + Sync {
    /// They fail with `reason`, until it is `None` again.
    fn set(&self, reason: Option<Error>);
}

/// One run, and the memory that it is bound to.
#[derive(Default)]
pub struct Job {
    /// In the signature's order, and accepted by it. The engine can bind each.
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<JobOutput>,
    /// Present if it has the rows of several requests.
    pub shared_rows: Option<usize>,
    /// For a provider whose requests share batches: the rows of each.
    pub request_rows: Vec<u64>,
    /// For a provider, if any request has parameters: those of each.
    pub request_parameters: Vec<Option<Arc<str>>>,
}

pub struct JobOutput {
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
/// [`Model::has_movable_contexts`].
pub trait Context {
    /// Present if its runs return before they are done. All of a model's contexts have the same
    /// one, since their runs share scratch memory.
    fn stream(&self) -> Option<&Arc<Stream>> {
        None
    }

    /// Where its tensors must lie. `None` for the host.
    fn memory(&self) -> Option<Gpu> {
        None
    }

    /// Whether it can use a client's tensor where it lies.
    fn can_bind(&self, tensor: &Tensor) -> bool {
        can_bind(self.memory(), tensor)
    }

    /// Memory for that input of the next job, if it can use no other. It lies on `gpu`.
    fn make_room(&mut self, _input: usize, _gpu: Option<Gpu>, _len: usize) -> Option<Result<Span>> {
        None
    }

    /// For its next runs, if its model is open with that many.
    fn set_threads(&mut self, _threads: usize) {}

    fn interrupt(&self) -> Option<Arc<dyn Interrupt>> {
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

    /// Binds the job's memory, unless it has before, and starts the run. Adds the outputs in the
    /// order wanted, wherever they lie. They are complete once its stream, which holds the job's
    /// memory, has come this far. After an error, nothing is still running. It may add offers to
    /// the job, or withdraw them all.
    fn enqueue(&mut self, job: &mut Job, outputs: &mut Vec<Tensor>) -> Result<()>;

    /// Follows each job once its outputs have been delivered, or it has failed. Gives whose
    /// fault a failure was.
    fn conclude(&mut self) -> Fault {
        Fault::Rows
    }
}

impl dyn Context + '_ {
    /// Runs a job to its end.
    pub fn run(&mut self, job: &mut Job) -> Result<Vec<Tensor>> {
        let mut outputs = Vec::new();
        self.enqueue(job, &mut outputs)?;
        self.stream().map(|stream| stream.wait()).transpose().map_err(memory_error)?;
        Ok(outputs)
    }

    /// For checks, which can wait: compiles if it has to, and copies to the engine and back.
    pub fn run_from_host(&mut self, inputs: &[Tensor], outputs: &[usize]) -> Result<Vec<Tensor>> {
        self.prepare(&inputs.iter().map(|input| input.layout.clone()).collect::<Vec<_>>())?;
        let mut copier = Copier::default();
        copier.share(self.stream());
        let bring = |input: &Tensor| {
            if self.can_bind(input) {
                Ok(input.clone())
            } else {
                copier.bring(input, self.memory())
            }
        };
        let inputs = inputs.iter().map(bring).collect::<Result<_>>()?;
        let outputs = outputs.iter().map(|&index| JobOutput { index, offer: None }).collect();
        self.run(&mut Job { inputs, outputs, ..Job::default() })?
            .iter()
            .map(|output| copier.bring(output, None))
            .collect()
    }

    /// Runs a made-up input for its first `outputs`, and gives the time. A failure is left for
    /// requests to report.
    pub fn warm_up(&mut self, inputs: &[Tensor], outputs: usize) -> Option<Duration> {
        let started = Instant::now();
        self.run_from_host(inputs, &Vec::from_iter(0..outputs)).ok().map(|_| started.elapsed())
    }
}

pub fn can_bind(memory: Option<Gpu>, tensor: &Tensor) -> bool {
    // Kernels choose their vector loads from shapes alone.
    let is_aligned = tensor.data.as_ptr().addr().is_multiple_of(ALIGNMENT);
    tensor.data.gpu() == memory && (memory.is_none() || is_aligned)
}

/// An error with the errors behind it, which is where `dlopen`'s own words are.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
