//! The engines that this program has. A new back end is one more line in [`ENGINES`].

use std::sync::Arc;

use pillion_config::Choice;
use pillion_engine::{Backend, Model, Options};
use pillion_engine_migraphx::{self as migraphx, Migraphx};
use pillion_engine_ort::OnnxRuntime;
use pillion_memory::device::{Api, Gpu};
use pillion_protocol::{Result, fail};

use crate::files::Source;
use crate::gpus;

/// Each with the value of the setting `engine` that asks for it.
const ENGINES: &[(Choice, Engine)] = &[
    (Choice::Migraphx, Engine::MIGRAPHX),
    (Choice::MigraphxRef, Engine::MIGRAPHX_REF),
    (Choice::Onnxruntime, Engine::CPU),
    (Choice::OnnxruntimeCuda, Engine::CUDA),
];

/// A back end on one kind of device.
#[derive(Clone, Copy)]
pub struct Engine {
    pub name: &'static str,
    /// Of its GPUs, if it runs on any.
    pub api: Option<Api>,
    /// Whether it runs MIGraphX's programs, of which each shape needs one.
    pub has_programs: bool,
    /// `None` for built-in models.
    backend: Option<&'static dyn Backend>,
}

/// Those that `auto` picks from, or that a load uses beside the one asked for.
impl Engine {
    pub const BUILTIN: Self = Self { name: "builtin", backend: None, ..Self::CPU };
    pub const CPU: Self = Self::new("onnxruntime", None, &OnnxRuntime::Cpu);
    pub const CUDA: Self = Self::new("onnxruntime-cuda", Some(Api::Cuda), &OnnxRuntime::Cuda);
    pub const MIGRAPHX: Self =
        Self { has_programs: true, ..Self::new("migraphx", Some(Api::Hip), &Migraphx::Gpu) };
    pub const MIGRAPHX_REF: Self =
        Self { has_programs: true, ..Self::new("migraphx-ref", None, &Migraphx::Ref) };
}

impl Engine {
    const fn new(name: &'static str, api: Option<Api>, backend: &'static dyn Backend) -> Self {
        Self { name, api, has_programs: false, backend: Some(backend) }
    }

    pub fn named(name: &str) -> Option<Self> {
        ENGINES.iter().map(|&(_, engine)| engine).find(|engine| engine.name == name)
    }

    /// `None` for `auto`.
    pub fn chosen(choice: Choice) -> Option<Self> {
        ENGINES.iter().find(|(own, _)| *own == choice).map(|&(_, engine)| engine)
    }

    /// Whether several threads can run one copy of the weights.
    pub fn shares_weights(self) -> bool {
        self.api.is_none() && !self.has_programs
    }

    /// Fails unless its libraries are there.
    pub fn probe(self) -> Result<()> {
        self.backend.map_or(Ok(()), Backend::probe)
    }

    /// Those that it can run on: at least one, or none if it runs on the CPU.
    pub fn gpus(self) -> Result<&'static [Gpu]> {
        match self.api {
            None => Ok(&[]),
            // HIP comes with its engine, so that is the one to miss first.
            Some(Api::Hip) => self.probe().and_then(|()| gpus::owned(Api::Hip)),
            Some(api) => gpus::owned(api).and_then(|gpus| self.probe().map(|()| gpus)),
        }
    }

    /// `gpu` is given for an engine that runs on one.
    pub fn load(self, of: &Source, gpu: Option<Gpu>, options: Options) -> Result<Arc<dyn Model>> {
        match (self.backend, of) {
            (None, Source::Builtin(model)) => Ok(model.open()),
            (Some(backend), Source::Onnx(model)) => backend.load(model, gpu, options),
            (_, Source::Mxr { mxr, twin }) if self.has_programs => {
                migraphx::load_mxr(mxr, twin.as_deref(), gpu)
            }
            _ => fail!(InvalidRequest, "the engine {} cannot run this kind of model", self.name),
        }
    }
}
