//! `pillion doctor`. This process never loads a driver, so it outlives any that is broken.

mod device_files;
mod finding;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod host;
mod ipc_mode;
mod libraries;
mod loaded;
mod namespaces;
mod privacy;
pub mod probe;
mod report;
mod running_daemon;
pub mod self_test;
mod storage;

use std::env;
use std::path::PathBuf;

use pillion_engine_ort::HOW_TO_GET_CUDA;
use pillion_models::compile::Cache;

use self::finding::Finding;
use self::host::Host;
use self::probe::{Failure, GpuEngine, Library, Probed};
use self::report::Report;
use super::socket::Socket;

#[derive(clap::Args)]
pub struct Arguments {
    /// Also run a small model on each GPU, through every kind of region and as a graph
    #[arg(long)]
    self_test: bool,
    /// The engine to check for [default: migraphx, unless there are only NVIDIA GPUs]
    #[arg(long)]
    engine: Option<GpuEngine>,
    /// The compile cache to check [default: $PILLION_CACHE_DIR, else ~/.cache/pillion]
    #[arg(long, value_name = "FOLDER")]
    cache_dir: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, socket: &Socket) -> anyhow::Result<()> {
    let (host, mut report) = (Host::at("/"), Report::new());
    report.line(&format!("pillion {} on {}", env!("CARGO_PKG_VERSION"), host.describe()))?;
    report.line("")?;

    let hip = (arguments.engine != Some(GpuEngine::OnnxruntimeCuda)).then(|| Library::Hip.probe());
    let cuda = match arguments.engine {
        Some(GpuEngine::OnnxruntimeCuda) => Some(Library::Cuda.probe()),
        None if hip.as_ref().is_some_and(|hip| hip.gpus.is_empty()) => Some(Library::Cuda.probe())
            .filter(|cuda| !cuda.gpus.is_empty() || host.has_nvidia_gpu()),
        _ => None,
    };
    // On a machine with only NVIDIA's GPUs, nobody misses ROCm.
    let hip = hip.filter(|_| cuda.is_none() || host.has_amd_gpu());
    // Nor on one with no GPU at all, where installing it would gain nothing.
    let lacks_rocm = |hip: &Probed| matches!(hip.failure, Some(Failure::Loading(_)));
    let has_no_gpu = arguments.engine.is_none()
        && cuda.is_none()
        && !host.may_have_gpu()
        && hip.as_ref().is_some_and(lacks_rocm);
    let hip = hip.filter(|_| !has_no_gpu);
    let migraphx = hip.as_ref().map(|_| Library::Migraphx.probe());

    let mut findings = Vec::from_iter(has_no_gpu.then(device_files::no_gpu));
    if let Some((hip, migraphx)) = hip.as_ref().zip(migraphx.as_ref()) {
        findings.extend(check_rocm(&host, hip, migraphx));
    }
    if let Some(cuda) = &cuda {
        findings.push(libraries::plain("CUDA driver", cuda, libraries::PASS_NVIDIA_GPUS));
        findings.extend(cuda.gpus.iter().map(libraries::gpu));
    }
    let (engine, gpus) = match (migraphx, cuda) {
        (Some(migraphx), _) if !migraphx.gpus.is_empty() => (GpuEngine::Migraphx, migraphx.gpus),
        (_, cuda) => (GpuEngine::OnnxruntimeCuda, cuda.unwrap_or_default().gpus),
    };
    findings.push(match engine {
        GpuEngine::OnnxruntimeCuda if !gpus.is_empty() => {
            libraries::plain("ONNX Runtime", &Library::OnnxruntimeCuda.probe(), HOW_TO_GET_CUDA)
        }
        _ => libraries::onnxruntime(&Library::Onnxruntime.probe(), engine != GpuEngine::Migraphx),
    });
    findings.extend(running_daemon::check(&host, socket, hip.and_then(|hip| hip.hip)));
    findings.extend([
        storage::shared_memory(&host),
        storage::temporary_folder(&env::temp_dir()),
        storage::compile_cache(&Cache::new(arguments.cache_dir.clone(), None)),
    ]);
    findings.iter().try_for_each(|finding| report.add(finding))?;

    if arguments.self_test {
        self_test::run(engine, &gpus, &mut report)?;
    }
    report.finish()
}

fn check_rocm(host: &Host, hip: &Probed, migraphx: &Probed) -> Vec<Finding> {
    let gpus = if migraphx.gpus.is_empty() { &hip.gpus } else { &migraphx.gpus };
    let mut filters = libraries::GPU_FILTERS.to_vec();
    filters.retain(|name| env::var_os(name).is_some());
    let setting = env::var_os(ipc_mode::VARIABLE).map(|value| value.to_string_lossy().into_owned());
    let check_mode = |release| ipc_mode::check(release, setting.as_deref(), &host.kernel_driver());

    let mut findings = device_files::check(host, !gpus.is_empty());
    findings.extend([libraries::hip(hip, &filters), libraries::migraphx(migraphx, hip)]);
    findings.extend(gpus.iter().map(libraries::gpu));
    findings.extend(migraphx.hip.or(hip.hip).map(check_mode));
    findings.extend(migraphx.hip.or(hip.hip).and_then(libraries::virtual_memory));
    findings
}
