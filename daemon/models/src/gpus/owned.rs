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

static SELECTION: OnceLock<Vec<Selector>> = OnceLock::new();
static OWNED: [OnceLock<Vec<Gpu>>; 2] = [const { OnceLock::new() }; 2];

/// Call it before any GPU is used. Without it, the daemon owns all that it sees.
pub fn select(devices: Vec<Selector>) {
    SELECTION.get_or_init(|| devices);
}

pub fn are_selected() -> bool {
    SELECTION.get().is_some_and(|selection| !selection.is_empty())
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
    let mut gpus = seen.to_vec();
    if let Some(selection) = SELECTION.get() {
        if selection.is_empty() {
            fail!(NotFound, "`devices` is empty, so the daemon uses no GPU");
        }
        let is_missing = |selector: &&Selector| !seen.iter().any(|&gpu| selector.matches(gpu));
        if let Some(missing) = selection.iter().find(is_missing) {
            fail!(NotFound, "`devices` names {missing}, but this process sees {seen:?}");
        }
        gpus.retain(|&gpu| selection.iter().any(|selector| selector.matches(gpu)));
    }
    Ok(OWNED[api as usize].get_or_init(|| gpus))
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
