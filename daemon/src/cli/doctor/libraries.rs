//! What to make of the libraries and GPUs that the probes found.

use pillion_memory::device::Version;
use pillion_memory::device::hip::FREES_VIRTUAL_MEMORY;

use super::finding::{Finding, Level, Subject};
use super::probe::{Failure, Probed, ProbedGpu, Release, name_of};
use crate::cli::output::size;

const OLDEST_ROCM: Release = (6, 2);
/// That of ROCm 10.1.
const NEWEST_HIP: Release = (7, 16);
/// With less, few models fit.
const LITTLE_MEMORY: usize = 256 << 20;
const READ_DMESG: &str = "look for the driver's errors in `sudo dmesg`";
const NO_REASON: &str = "it gives no reason";
const INSTALL_ROCM: &str =
    "install ROCm 6.2 to 10.1, and set ROCM_PATH if it is not under /opt/rocm";
pub const PASS_NVIDIA_GPUS: &str =
    "`nvidia-smi` must list the GPU; start a container with `--gpus all`";

/// Each can hide GPUs from a process.
pub const GPU_FILTERS: [&str; 3] =
    ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"];

/// `filters` are those of [`GPU_FILTERS`] that are set.
pub fn hip(probed: &Probed, filters: &[&str]) -> Finding {
    let (subject, found) = (Subject("HIP"), describe(probed));
    match (&probed.failure, probed.hip) {
        (_, Some(release)) if release < OLDEST_ROCM => subject.problem(found, INSTALL_ROCM),
        (Some(Failure::NoGpu(why)), _) => {
            let fix = match filters {
                [] => "see to the driver and the files above; `rocminfo` must list the GPU".into(),
                _ => format!("correct or unset {}", filters.join(" and ")),
            };
            subject.problem(format!("{found}, finds no GPU: {why}"), fix)
        }
        (Some(failure), _) => failed(subject, failure, INSTALL_ROCM),
        (None, Some(release)) if release > NEWEST_HIP => subject.warning(
            format!("{found}, is newer than this pillion knows, and is tried"),
            format!(
                "run `pillion doctor --self-test`, and install {} if that fails",
                name_of(NEWEST_HIP)
            ),
        ),
        (None, _) => subject.ok(found),
    }
}

/// `None` for a release that gives back what is released.
pub fn virtual_memory(release: Release) -> Option<Finding> {
    (Version(release.0, release.1, 0) < FREES_VIRTUAL_MEMORY).then(|| {
        Subject("virtual memory").warning(
            format!(
                "{} can keep GPU memory that was shared by descriptor, until the process ends",
                name_of(release)
            ),
            "install ROCm 7.1 or later, or let clients with tensors on a GPU stay connected",
        )
    })
}

/// `hip` is the runtime that a client finds by itself.
pub fn migraphx(probed: &Probed, hip: &Probed) -> Finding {
    let subject = Subject("MIGraphX");
    let linked = probed.hip.map(|(major, minor)| format!(", on HIP {major}.{minor}"));
    let found = describe(probed) + &linked.unwrap_or_default();
    match &probed.failure {
        Some(Failure::GpuTarget(why)) => subject.problem(
            format!("{found}, cannot load its gpu target: {}", why.as_deref().unwrap_or(NO_REASON)),
            "install the library that is named, or put its folder on LD_LIBRARY_PATH; `ldd` on libmigraphx_gpu.so lists all that it needs",
        ),
        Some(Failure::NoGpu(why)) if !hip.gpus.is_empty() => subject.problem(
            format!("{found}, finds no GPU: {why}"),
            "install the MIGraphX of the same ROCm release as the HIP above",
        ),
        // HIP's own line has the fix for that.
        Some(Failure::NoGpu(_)) => subject.ok(found),
        Some(failure) => failed(subject, failure, "install the `migraphx` package of your ROCm release"),
        None if hip.hip.is_some() && hip.hip != probed.hip => subject.warning(
            format!("{found}, which is not the HIP that clients find"),
            "if IPC handles fail, point ROCM_PATH at one release for the daemon and its clients",
        ),
        None => subject.ok(found),
    }
}

/// Where MIGraphX runs the models, it is only missed as the stand-in for a program being compiled.
pub fn onnxruntime(probed: &Probed, is_the_only_engine: bool) -> Finding {
    let fix =
        "run `pip install --force-reinstall onnxruntime`, or set ORT_DYLIB_PATH to its library";
    let finding = plain("ONNX Runtime", probed, fix);
    let worst = if is_the_only_engine { Level::Problem } else { Level::Warning };
    Finding { level: finding.level.min(worst), ..finding }
}

/// For a library that only has to load.
pub fn plain(name: &str, probed: &Probed, fix: &str) -> Finding {
    match &probed.failure {
        Some(failure) => failed(Subject(name), failure, fix),
        None => Subject(name).ok(describe(probed)),
    }
}

pub fn gpu(gpu: &ProbedGpu) -> Finding {
    let subject = format!("GPU {}", gpu.label);
    let subject = Subject(&subject);
    let what = format!("{} ({}) at {}", gpu.name, gpu.architecture, gpu.pci);
    let found = |free| format!("{what}, {} free of {}", size(free), size(gpu.total_bytes));
    match gpu.free_bytes {
        _ if gpu.is_left_out => {
            subject.ok(format!("{what} is integrated, and used only if `--devices` names it"))
        }
        Ok(free @ LITTLE_MEMORY..) => subject.ok(found(free)),
        Ok(free) => subject
            .warning(found(free), "stop what fills it, or leave it out with `serve --devices`"),
        Err(ref why) => subject.problem(format!("{what} does not answer: {why}"), READ_DMESG),
    }
}

fn describe(probed: &Probed) -> String {
    let version = probed.version.clone().unwrap_or_default();
    probed.file.iter().fold(version, |version, file| format!("{version}, from {file}"))
}

fn failed(subject: Subject<'_>, failure: &Failure, fix: &str) -> Finding {
    match failure {
        Failure::Crash(what) => subject.problem(
            format!("the process that loaded it {what}"),
            format!("{READ_DMESG}; if there are none, {fix}"),
        ),
        Failure::GpuTarget(why) => subject.problem(why.as_deref().unwrap_or(NO_REASON), fix),
        Failure::Loading(why) | Failure::NoGpu(why) => {
            // Our own messages end with what to do.
            let (why, fix) = why.rsplit_once("; ").unwrap_or((why, fix));
            subject.problem(why, fix)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seen(free_bytes: Result<usize, String>) -> ProbedGpu {
        let [label, pci, name, architecture] =
            ["hip:0", "0000:03:00.0", "Radeon", "gfx1100"].map(String::from);
        ProbedGpu {
            label,
            pci,
            name,
            architecture,
            total_bytes: 1 << 30,
            free_bytes,
            is_left_out: false,
        }
    }

    fn working(release: Release) -> Probed {
        let (version, gpus) = (Some("1.2.3".into()), vec![seen(Ok(1 << 30))]);
        Probed { version, hip: Some(release), gpus, ..Probed::default() }
    }

    fn failing(failure: Failure) -> Probed {
        Probed { failure: Some(failure), gpus: vec![], ..working((7, 0)) }
    }

    #[test]
    fn hip_must_be_supported_and_see_a_gpu() {
        hip(&working((6, 1)), &[]).assert(Level::Problem, &["install ROCm 6.2"]);
        hip(&working((6, 2)), &[]).assert(Level::Ok, &["1.2.3"]);
        hip(&working((7, 16)), &[]).assert(Level::Ok, &[]);
        hip(&working((7, 17)), &[]).assert(Level::Warning, &["newer", "ROCm 10.1"]);
        let blind = failing(Failure::NoGpu("hipErrorNoDevice".into()));
        hip(&blind, &[]).assert(Level::Problem, &["1.2.3", "hipErrorNoDevice", "rocminfo"]);
        hip(&blind, &["HIP_VISIBLE_DEVICES"]).assert(Level::Problem, &["unset HIP_VISIBLE"]);
    }

    #[test]
    fn migraphx_is_compared_with_the_hip_that_clients_find() {
        let (blind, installed) = (failing(Failure::NoGpu("none".into())), working((7, 1)));
        migraphx(&installed, &installed).assert(Level::Ok, &["on HIP 7.1"]);
        migraphx(&working((6, 4)), &installed).assert(Level::Warning, &["on HIP 6.4", "ROCM_PATH"]);
        migraphx(&blind, &installed).assert(Level::Problem, &["same ROCm release"]);
        migraphx(&blind, &blind).assert(Level::Ok, &[]);
        migraphx(&failing(Failure::GpuTarget(Some("no libMIOpen".into()))), &installed)
            .assert(Level::Problem, &["no libMIOpen", "LD_LIBRARY_PATH"]);
    }

    #[test]
    fn a_message_of_ours_brings_its_own_fix() {
        let missing = failing(Failure::Loading("not found; install it".into()));
        assert_eq!(onnxruntime(&missing, true).fix, "install it");
        onnxruntime(&missing, true).assert(Level::Problem, &[]);
        onnxruntime(&missing, false).assert(Level::Warning, &[]);
    }

    #[test]
    fn a_gpu_must_answer_and_have_room() {
        gpu(&seen(Ok(1 << 29))).assert(Level::Ok, &["gfx1100", "512.00 MiB free of 1.00 GiB"]);
        gpu(&seen(Ok(1 << 20))).assert(Level::Warning, &["--devices"]);
        gpu(&seen(Err("hipErrorUnknown".into()))).assert(Level::Problem, &["hipErrorUnknown"]);
    }
}
