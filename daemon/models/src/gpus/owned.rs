//! Which of the machine's GPUs are the daemon's.

use std::sync::OnceLock;

use pillion_config::Selector;
use pillion_engine::Backend;
use pillion_engine_migraphx::Migraphx;
use pillion_memory::device::{Api, Description, Gpu};
use pillion_protocol::device::Address;
use pillion_protocol::{Result, error, fail};
use pillion_runtime::gpu_load::Busy;
use pillion_runtime::observe::DeviceStatus;
use pillion_tensor::memory_error;

enum Selection {
    Named(Vec<Selector>),
    All,
}

static SELECTION: OnceLock<Selection> = OnceLock::new();
static OWNED: [OnceLock<Vec<Gpu>>; 2] = [const { OnceLock::new() }; 2];

/// Call it before any GPU is used. Without it, the daemon owns all that are not left out.
pub fn select(devices: Vec<Selector>) {
    SELECTION.get_or_init(|| Selection::Named(devices));
}

/// For a child process, whose parent has chosen its GPU.
pub fn select_all() {
    SELECTION.get_or_init(|| Selection::All);
}

/// Whether it is used only when it is named. Beside a discrete GPU, an integrated one is slow, and
/// ROCm often has no kernels for it.
pub fn is_left_out(gpu: Gpu, seen: &[Gpu]) -> bool {
    gpu.description().is_integrated && seen.iter().any(|other| !other.description().is_integrated)
}

pub fn are_selected() -> bool {
    matches!(SELECTION.get(), Some(Selection::Named(named)) if !named.is_empty())
}

/// At least one.
pub fn owned(api: Api) -> Result<&'static [Gpu]> {
    if let Some(gpus) = OWNED[api as usize].get() {
        return Ok(gpus);
    }
    if api == Api::Hip {
        // The HIP runtime must be the one that MIGraphX links, so MIGraphX loads it if it can.
        let _ = Migraphx::Gpu.probe();
    }
    let seen = api.gpus().map_err(memory_error)?;
    let gpus = choose(seen)?;
    Ok(OWNED[api as usize].get_or_init(|| {
        // For CUDA this takes memory on the GPU, so it is left to the loop of one that is used.
        for &gpu in gpus.iter().filter(|_| api == Api::Hip) {
            if let Err(cause) = pillion_gpu::sleep_in_waits(gpu) {
                tracing::warn!("a thread that waits for {gpu} will spin: {cause}");
            }
        }
        gpus
    }))
}

fn choose(seen: &[Gpu]) -> Result<Vec<Gpu>> {
    let mut gpus = seen.to_vec();
    match SELECTION.get() {
        Some(Selection::All) => {}
        Some(Selection::Named(named)) => {
            if named.is_empty() {
                fail!(NotFound, "`devices` is empty, so the daemon uses no GPU");
            }
            let is_missing = |selector: &&Selector| !seen.iter().any(|&gpu| selector.matches(gpu));
            if let Some(missing) = named.iter().find(is_missing) {
                fail!(NotFound, "`devices` names {missing}, but this process sees {seen:?}");
            }
            gpus.retain(|&gpu| named.iter().any(|selector| selector.matches(gpu)));
        }
        None => {
            for gpu in gpus.extract_if(.., |gpu| is_left_out(*gpu, seen)) {
                tracing::info!(
                    "{gpu} is an integrated GPU, so it is used only if `devices` names it"
                );
            }
        }
    }
    Ok(gpus)
}

/// AMD's, or else NVIDIA's.
pub fn of_any_api() -> Result<&'static [Gpu]> {
    owned(Api::Hip).or_else(|error| owned(Api::Cuda).map_err(|_| error))
}

pub fn find(Address { api, pci }: &Address) -> Result<Gpu> {
    let gpus = owned(*api)?;
    gpus.iter().copied().find(|gpu| gpu.description().pci == *pci).ok_or_else(|| {
        error!(
            NotFound,
            "the daemon does not use the GPU at {pci}, only {gpus:?}; put the memory on one of \
             those, or give the daemon that GPU with --devices and in its container"
        )
    })
}

/// Those that have been opened.
pub fn status() -> Vec<DeviceStatus> {
    let describe = |&gpu: &Gpu| {
        let Description { api, ordinal, pci, name, architecture, memory, .. } = gpu.description();
        DeviceStatus {
            api: api.name().into(),
            number: *ordinal,
            pci_address: pci.clone(),
            name: name.clone(),
            architecture: architecture.clone(),
            total_bytes: *memory,
            free_bytes: gpu.free_memory().ok(),
            running_batches: Busy::count(gpu),
        }
    };
    OWNED.iter().filter_map(OnceLock::get).flatten().map(describe).collect()
}
