//! What a compile may use. MIGraphX by itself goes by the host's cores, whatever a container's
//! limits are, and before ROCm 7.2 compiles for the first GPU that it sees.

use std::env;
use std::num::NonZero;

use itertools::Itertools;
use pillion_memory::device::Gpu;
use pillion_tensor::check_memory;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// A second place keeps a slow model from stopping all.
const AT_ONCE: usize = 2;
/// Our own margin for a compiler's process. Each of MIGraphX's threads starts one.
const BYTES_FOR_A_THREAD: usize = 512 << 20;
const PARALLEL: &str = "MIGRAPHX_GPU_COMPILE_PARALLEL";
const VISIBLE: &str = "HIP_VISIBLE_DEVICES";

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

fn threads_that_fit() -> usize {
    check_memory(0).unwrap_or(0) / BYTES_FOR_A_THREAD
}

/// How many compiles may run now.
pub fn at_once() -> usize {
    threads_that_fit().clamp(1, AT_ONCE)
}

/// For the child's environment.
pub fn variables(gpu: Option<Gpu>) -> Vec<(&'static str, String)> {
    let set = |name| env::var(name).ok().filter(|value| !value.is_empty());
    // Told to take n threads, MIGraphX takes up to 2n - 1, so two compiles need memory for 4n.
    let threads = cores().div_ceil(2).min(threads_that_fit() / (2 * AT_ONCE)).max(1);
    let parallel = (PARALLEL, set(PARALLEL).unwrap_or_else(|| threads.to_string()));
    let visible = set(VISIBLE).or_else(|| set("CUDA_VISIBLE_DEVICES"));
    let only = |gpu: Gpu| (VISIBLE, entry_for(gpu.description().ordinal, visible.as_deref()));
    gpu.map(only).into_iter().chain([parallel]).collect()
}

/// What names this process's GPU of that number, given the list that it was started with.
fn entry_for(ordinal: usize, visible: Option<&str>) -> String {
    let entry = visible.and_then(|list| list.split(',').map(str::trim).unique().nth(ordinal));
    entry.map_or_else(|| ordinal.to_string(), str::to_owned)
}

/// Under a CPU quota, MIGraphX's other pools would use it up at once on all of the host's cores,
/// and the kernel would then stop the whole container.
pub fn keep_to_own_cores() {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let (mut own, all) = (CpuSet::new(), (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)));
    let mut all = all.collect_vec();
    fastrand::shuffle(&mut all);
    all.into_iter().take(cores()).for_each(|cpu| own.set(cpu));
    let _ = sched_setaffinity(None, &own);
}
