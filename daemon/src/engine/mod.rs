//! What runs a model. An engine knows nothing of clients, sockets or batching.

mod builtin;
#[cfg(test)]
mod conformance;
mod migraphx;
mod onnxruntime;
mod source;

use std::sync::Arc;

use pillion_protocol::{Result, error, fail};
use serde::{Deserialize, Serialize};

pub use self::onnxruntime::set_threads;
pub use self::source::{ModelFile, Source};
use crate::tensor::signature::Signature;
use crate::tensor::{Layout, Tensor};

/// One run. It keeps its memory alive, whatever becomes of the requests that it serves.
pub struct Job {
    /// In the signature's order, and accepted by it.
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Wanted>,
}

pub struct Wanted {
    /// Into the signature's outputs. No job names one twice.
    pub index: usize,
    /// Where the engine should put the output if it has this very layout. Otherwise the engine
    /// answers from memory of its own, and stays inside this tensor if it touches it at all.
    pub offer: Option<Tensor>,
}

/// One instance of a model. It is made, used and dropped on one thread.
pub trait Engine {
    /// Gets ready for inputs like these, which is where a compiling engine finds that it cannot.
    fn prepare(&mut self, _inputs: &[Layout]) -> Result<()> {
        Ok(())
    }

    /// The likely layout of an output, so that memory can be offered for it.
    fn predict(&self, _inputs: &[Tensor], _output: usize) -> Option<Layout> {
        None
    }

    /// Starts a job. After an error, there is nothing to complete.
    fn submit(&mut self, job: Job) -> Result<()>;

    /// Waits for the oldest job, and gives its outputs in the order wanted.
    fn complete(&mut self) -> Result<Vec<Tensor>>;
}

impl dyn Engine {
    pub fn run(&mut self, job: Job) -> Result<Vec<Tensor>> {
        self.submit(job)?;
        self.complete()
    }
}

/// Results that wait for [`Engine::complete`], in an engine that does its work as it is submitted.
#[derive(Default)]
struct Finished(std::collections::VecDeque<Vec<Tensor>>);

impl Finished {
    fn push(&mut self, outputs: Vec<Tensor>) -> Result<()> {
        self.0.push_back(outputs);
        Ok(())
    }

    fn pop(&mut self) -> Result<Vec<Tensor>> {
        self.0.pop_front().ok_or_else(|| error!(ModelError, "no job was submitted"))
    }
}

/// A model that an engine has opened: what its instances share.
pub trait Opened: Send + Sync {
    fn signature(&self) -> &Signature;

    /// Each new shape costs a compile, so shapes should be rounded up to a few.
    fn has_static_shapes(&self) -> bool {
        false
    }

    fn instance(self: Arc<Self>) -> Result<Box<dyn Engine>>;
}

/// What a user asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Choice {
    /// The best engine that can run the model
    #[default]
    Auto,
    /// MIGraphX on an AMD GPU (not in this release)
    Migraphx,
    /// MIGraphX's slow reference target, on the CPU
    MigraphxRef,
    /// ONNX Runtime on the CPU
    Onnxruntime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Builtin,
    MigraphxRef,
    Onnxruntime,
}

impl Choice {
    pub fn check_available(self) -> Result<()> {
        if self == Self::Migraphx {
            fail!(
                InvalidRequest,
                "this release cannot run MIGraphX on a GPU; use the engine onnxruntime or migraphx-ref"
            );
        }
        Ok(())
    }

    /// The engine for `source`, and why.
    pub fn resolve(self, source: &Source) -> Result<(Kind, &'static str)> {
        self.check_available()?;
        Ok(match (source, self) {
            (Source::Builtin(_), _) => (Kind::Builtin, "the model is built in"),
            (Source::Mxr { .. }, Self::Onnxruntime) => {
                fail!(InvalidRequest, "ONNX Runtime cannot run a .mxr file; use migraphx-ref")
            }
            (Source::Mxr { .. }, _) => (Kind::MigraphxRef, "only MIGraphX reads .mxr files"),
            (_, Self::MigraphxRef) => (Kind::MigraphxRef, "it was asked for"),
            (_, Self::Onnxruntime) => (Kind::Onnxruntime, "it was asked for"),
            _ => (Kind::Onnxruntime, "this release has no GPU engine"),
        })
    }
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Builtin => "builtin",
            Self::MigraphxRef => "migraphx-ref",
            Self::Onnxruntime => "onnxruntime",
        }
    }

    pub fn open(self, source: &Source) -> Result<Arc<dyn Opened>> {
        match (self, source) {
            (Self::Builtin, Source::Builtin(model)) => Ok(model.open()),
            (Self::Onnxruntime, Source::Onnx(model)) => onnxruntime::open(model),
            (Self::MigraphxRef, Source::Onnx(model)) => migraphx::open_onnx(model),
            (Self::MigraphxRef, Source::Mxr { file, twin }) => {
                migraphx::open_mxr(file, twin.as_ref())
            }
            _ => fail!(InvalidRequest, "the engine {} cannot run this kind of model", self.name()),
        }
    }
}

/// An error with the errors behind it, which is where `dlopen`'s own words are.
fn with_causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
