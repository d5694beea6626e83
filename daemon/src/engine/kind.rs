//! The engines, and how each opens a model.

use std::sync::Arc;

use pillion_memory::device::{Api, Gpu};
use pillion_protocol::{Result, fail};
use serde::{Deserialize, Serialize};

use super::{Opened, Source, migraphx, onnxruntime};
use crate::config::Settings;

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

    /// `gpu` is given for an engine that runs on one.
    pub fn open(self, source: &Source, gpu: Option<Gpu>) -> Result<Arc<dyn Opened>> {
        self.open_with(source, gpu, &Settings::default())
    }

    pub fn open_with(
        self,
        source: &Source,
        gpu: Option<Gpu>,
        settings: &Settings,
    ) -> Result<Arc<dyn Opened>> {
        match (self, source) {
            (Self::Builtin, Source::Builtin(model)) => Ok(model.open()),
            (Self::Onnxruntime | Self::OnnxruntimeCuda, Source::Onnx(model)) => {
                onnxruntime::open(model, gpu, settings.keep_memory)
            }
            (Self::Migraphx | Self::MigraphxRef, Source::Onnx(model)) => {
                migraphx::open_onnx(model, gpu)
            }
            (Self::Migraphx | Self::MigraphxRef, Source::Mxr { mxr, twin }) => {
                migraphx::open_mxr(mxr, twin.as_ref().map(|twin| &twin.facts.signature), gpu)
            }
            _ => fail!(InvalidRequest, "the engine {} cannot run this kind of model", self.name()),
        }
    }
}
