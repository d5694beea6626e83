//! The back ends that this program has, and which of them reads which kind of model.

mod source;

use std::sync::Arc;

use pillion_engine::{Backend, Model, Options};
use pillion_engine_migraphx::{self as migraphx, Migraphx};
use pillion_engine_ort::OnnxRuntime;
use pillion_memory::device::{Api, Gpu};
use pillion_protocol::{Result, fail};
use serde::{Deserialize, Serialize};

pub use self::source::Source;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Builtin,
    Migraphx,
    MigraphxRef,
    Onnxruntime,
    OnnxruntimeCuda,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Builtin => "builtin",
            Self::Migraphx => "migraphx",
            Self::MigraphxRef => "migraphx-ref",
            Self::Onnxruntime => "onnxruntime",
            Self::OnnxruntimeCuda => "onnxruntime-cuda",
        }
    }

    /// Of its GPUs, if it runs on any.
    pub fn api(self) -> Option<Api> {
        match self {
            Self::Migraphx => Some(Api::Hip),
            Self::OnnxruntimeCuda => Some(Api::Cuda),
            Self::Builtin | Self::MigraphxRef | Self::Onnxruntime => None,
        }
    }

    /// Fails unless its libraries are there.
    pub fn probe(self) -> Result<()> {
        self.backend().map_or(Ok(()), Backend::probe)
    }

    /// `gpu` is given for an engine that runs on one.
    pub fn load(
        self,
        source: &Source,
        gpu: Option<Gpu>,
        options: Options,
    ) -> Result<Arc<dyn Model>> {
        match (self.backend(), source) {
            (None, Source::Builtin(model)) => Ok(model.open()),
            (Some(backend), Source::Onnx(model)) => backend.load(model, gpu, options),
            (_, Source::Mxr { mxr, twin })
                if matches!(self, Self::Migraphx | Self::MigraphxRef) =>
            {
                migraphx::load_mxr(mxr, twin.as_deref(), gpu)
            }
            _ => fail!(InvalidRequest, "the engine {} cannot run this kind of model", self.name()),
        }
    }

    fn backend(self) -> Option<&'static dyn Backend> {
        match self {
            Self::Builtin => None,
            Self::Migraphx => Some(&Migraphx::Gpu),
            Self::MigraphxRef => Some(&Migraphx::Ref),
            Self::Onnxruntime => Some(&OnnxRuntime::Cpu),
            Self::OnnxruntimeCuda => Some(&OnnxRuntime::Cuda),
        }
    }
}
