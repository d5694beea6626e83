//! Loads each library in a child process of its own, since a broken driver can crash or hang.

use std::fs::File;
use std::time::Duration;

use pillion_engine_migraphx as migraphx;
use pillion_memory::device::{Api, Gpu};
use pillion_models::child::{self, Child};
use pillion_models::{Engine, gpus};
use serde::{Deserialize, Serialize};

use super::loaded;

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum GpuEngine {
    Migraphx,
    OnnxruntimeCuda,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Library {
    /// By itself, as a client loads it.
    Hip,
    /// With the HIP runtime that it links, as the daemon loads it.
    Migraphx,
    Onnxruntime,
    /// It must have its CUDA provider.
    OnnxruntimeCuda,
    Cuda,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Probed {
    /// `None` if the library did not load.
    pub version: Option<String>,
    pub file: Option<String>,
    /// The major and minor version of the HIP runtime that came with it.
    pub hip: Option<Release>,
    pub gpus: Vec<ProbedGpu>,
    pub failure: Option<Failure>,
}

/// HIP's major and minor version.
pub type Release = (u32, u32);

/// ROCm 10.0 followed 7.14, and HIP's numbers went on as before.
pub fn name_of(release: Release) -> String {
    match release {
        (7, minor @ 15..) => format!("ROCm 10.{}", minor - 15),
        (major @ ..=7, minor) => format!("ROCm {major}.{minor}"),
        (major, minor) => format!("HIP {major}.{minor}"),
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Failure {
    /// The process crashed or hung.
    Crash(String),
    Loading(String),
    /// MIGraphX's, which is a library of its own.
    GpuTarget(Option<String>),
    NoGpu(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ProbedGpu {
    /// Such as `hip:0`.
    pub label: String,
    pub pci: String,
    pub name: String,
    pub architecture: String,
    pub total_bytes: usize,
    pub free_bytes: Result<usize, String>,
    /// The daemon uses it only if it is named.
    pub is_left_out: bool,
}

impl Library {
    pub fn probe(self) -> Probed {
        let crash = |what| Probed { failure: Some(Failure::Crash(what)), ..Probed::default() };
        let start = |input| Child::<Probed>::start("probe", &self, ".".as_ref(), input);
        let mut child = match File::open("/dev/null").and_then(start) {
            Ok(child) => child,
            Err(cause) => return crash(format!("could not start: {cause}")),
        };
        match child.next(TIMEOUT) {
            Ok(mut probed) => {
                if let Some(Failure::GpuTarget(why @ None)) = &mut probed.failure {
                    *why = child.last_error().strip_prefix(": ").map(str::to_owned);
                }
                probed
            }
            Err(ending) => crash(ending + &child.last_error()),
        }
    }
}

/// The child's side of [`Library::probe`].
pub fn run_child(library: &str) -> anyhow::Result<()> {
    child::begin()?;
    let mut probed = Probed::default();
    let no_cuda = |_| Failure::Loading("it has no CUDA provider".into());
    let outcome = match serde_json::from_str(library)? {
        Library::Hip => probed.load_hip(),
        Library::Migraphx => probed.load_migraphx(),
        Library::Onnxruntime => probed.load_onnxruntime(),
        Library::OnnxruntimeCuda => {
            probed.load_onnxruntime().and_then(|()| Engine::CUDA.probe().map_err(no_cuda))
        }
        Library::Cuda => probed.load_cuda(),
    };
    Ok(child::report(&Probed { failure: outcome.err(), ..probed })?)
}

impl Probed {
    fn load_hip(&mut self) -> Result<(), Failure> {
        let listed = self.list_gpus(Api::Hip).map(drop);
        let Some((file, version)) = loaded::hip() else { return listed.map_err(Failure::Loading) };
        let show =
            |packed| format!("{}.{}.{}", release(packed).0, release(packed).1, packed % 100_000);
        self.version = Some(version.map_or("of an unknown version".into(), show));
        (self.file, self.hip) = (Some(file), version.map(release));
        listed.map_err(Failure::NoGpu)
    }

    fn load_migraphx(&mut self) -> Result<(), Failure> {
        let version =
            migraphx::version().map_err(|error| Failure::Loading(error.message().into()))?;
        (self.version, self.file) = (Some(version.into()), loaded::migraphx_file());
        Engine::MIGRAPHX.probe().map_err(|_| Failure::GpuTarget(loaded::migraphx_gpu_error()))?;
        let listed = self.list_gpus(Api::Hip);
        self.hip = loaded::hip().and_then(|(_, version)| version).map(release);
        listed.map(drop).map_err(Failure::NoGpu)
    }

    fn load_onnxruntime(&mut self) -> Result<(), Failure> {
        let name = pillion_engine_ort::check_library()
            .map_err(|error| Failure::Loading(error.message().into()))?;
        let (file, version) = loaded::onnxruntime(name.as_os_str()).unzip();
        (self.file, self.version) = (file, version.or(Some("of an unknown version".into())));
        Ok(())
    }

    fn load_cuda(&mut self) -> Result<(), Failure> {
        let gpus = self.list_gpus(Api::Cuda).map_err(Failure::Loading)?;
        self.version = gpus.first().map(|gpu| gpu.description().runtime.to_string());
        Ok(())
    }

    fn list_gpus(&mut self, api: Api) -> Result<&'static [Gpu], String> {
        let gpus = api.gpus().map_err(|cause| match cause {
            pillion_memory::Error::NoGpu { reason, .. } => reason,
            other => other.to_string(),
        })?;
        self.gpus = gpus.iter().map(|&gpu| ProbedGpu::of(gpu, gpus)).collect();
        Ok(gpus)
    }
}

impl ProbedGpu {
    fn of(gpu: Gpu, seen: &[Gpu]) -> Self {
        let description = gpu.description();
        Self {
            label: format!("{}:{}", description.api.name(), description.ordinal),
            pci: description.pci.clone(),
            name: description.name.clone(),
            architecture: description.architecture.clone(),
            total_bytes: description.memory,
            free_bytes: gpu.free_memory().map_err(|cause| cause.to_string()),
            is_left_out: gpus::is_left_out(gpu, seen),
        }
    }
}

fn release(packed: u32) -> Release {
    (packed / 10_000_000, packed / 100_000 % 100)
}
