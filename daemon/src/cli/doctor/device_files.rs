//! The kernel driver, and the files through which a process reaches an AMD GPU.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;

use rustix::io::Errno;
use rustix::process::{getegid, getgroups};

use super::finding::{Finding, Level, Subject};
use super::host::{Host, KernelDriver};

const PASS_DEVICES: &str = "start the container with `--device /dev/kfd --device /dev/dri`";
const LOAD_DRIVER: &str =
    "run `sudo modprobe amdgpu`, and read `sudo dmesg | grep -E 'amdgpu|kfd'`";
const GROUP_READS_AND_WRITES: u32 = 0o060;

struct DeviceFile {
    /// `None` if it opens for reading and writing.
    refusal: Option<Errno>,
    mode: u32,
    group: u32,
    group_name: Option<String>,
    is_member: bool,
}

/// Nothing here is a problem once HIP sees a GPU: a user may be given only some of the nodes, and
/// WSL has none.
pub fn check(host: &Host, hip_sees_gpu: bool) -> Vec<Finding> {
    let mut nodes = host.list("/dev/dri");
    nodes.retain(|node| node.starts_with("renderD") && host.is_amd_node(node));
    if nodes.is_empty() {
        nodes.push("renderD*".into());
    }
    let paths = nodes.iter().map(|node| format!("/dev/dri/{node}"));
    let files = ["/dev/kfd".to_owned()].into_iter().chain(paths).map(|path| {
        match DeviceFile::examine(host, &path) {
            Some(file) => file.assess(&path, host.is_container()),
            None if host.is_container() => Subject(&path).problem("missing", PASS_DEVICES),
            None => Subject(&path).problem("missing", LOAD_DRIVER),
        }
    });
    let soften = |finding: Finding| match finding.level {
        Level::Problem if hip_sees_gpu => {
            let found = format!("{}, though HIP sees a GPU", finding.found);
            let fix = format!("only if a GPU is missing below: {}", finding.fix);
            Finding { level: Level::Warning, found, fix, ..finding }
        }
        _ => finding,
    };
    [kernel_driver(host)].into_iter().chain(files).map(soften).collect()
}

pub fn no_gpu() -> Finding {
    Subject("GPU").problem(
        "found none of AMD's or NVIDIA's, so models run on the CPU",
        "none is needed to use the CPU. If there should be one, `pillion doctor --engine migraphx` or \
         `--engine onnxruntime-cuda` says what is missing",
    )
}

fn kernel_driver(host: &Host) -> Finding {
    let subject = Subject("kernel driver");
    match host.kernel_driver() {
        KernelDriver::Mainline => subject.ok("the kernel's own amdgpu"),
        KernelDriver::Dkms { version } => subject.ok(format!("amdgpu {version}, from DKMS")),
        KernelDriver::Absent if host.has_amd_gpu() => {
            subject.problem("amdgpu is not loaded", format!("on the host, {LOAD_DRIVER}"))
        }
        KernelDriver::Absent => subject.problem(
            "amdgpu is not loaded, and no AMD GPU is on the PCI bus",
            "fit one, or pass one to this virtual machine; until then models run on the CPU",
        ),
    }
}

impl DeviceFile {
    fn examine(host: &Host, path: &str) -> Option<Self> {
        let path = host.path(path);
        let opened = File::options().read(true).write(true).open(&path);
        let metadata = match fs::metadata(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return None,
            other => other.ok(),
        };
        let (mode, group) = metadata.map_or((0, 0), |it| (it.mode() & 0o777, it.gid()));
        let mut groups = getgroups().unwrap_or_default().into_iter().chain([getegid()]);
        Some(Self {
            refusal: opened.err().map(|cause| Errno::from_io_error(&cause).unwrap_or(Errno::IO)),
            mode,
            group,
            group_name: host.group_name(group),
            is_member: groups.any(|id| id.as_raw() == group),
        })
    }

    fn assess(&self, path: &str, is_container: bool) -> Finding {
        let Self { refusal, mode, group, .. } = *self;
        let name = self.group_name.clone().unwrap_or_else(|| group.to_string());
        let membership = if self.is_member { "has" } else { "lacks" };
        let rights = format!("mode {mode:03o}, group {name}, which this process {membership}");
        let Some(refusal) = refusal else { return Subject(path).ok(format!("opens; {rights}")) };
        let lets_group_in = mode & GROUP_READS_AND_WRITES == GROUP_READS_AND_WRITES;
        let fix = match refusal {
            // Joining root's group would grant far more than a GPU.
            Errno::ACCESS if !lets_group_in || (group == 0 && !self.is_member) => {
                format!(
                    "on the host, run `sudo chgrp render {path} && sudo chmod g+rw {path}`, and keep that with a udev rule"
                )
            }
            // By number, since a container's names for groups are not the host's.
            Errno::ACCESS if !self.is_member && is_container => {
                format!(
                    "start the container with `--group-add {group}`, or under rootless Podman `--group-add keep-groups`"
                )
            }
            Errno::ACCESS if !self.is_member => {
                format!("run `sudo usermod -aG {name} \"$USER\"`, then log in again")
            }
            Errno::ACCESS => {
                "SELinux or AppArmor forbids it: look for the denial in `sudo journalctl -b`".into()
            }
            Errno::PERM if is_container => format!("mounting it is not enough: {PASS_DEVICES}"),
            Errno::PERM => {
                format!("a cgroup forbids it: in a systemd unit, set `DeviceAllow={path} rw`")
            }
            _ => format!("on the host, {LOAD_DRIVER}"),
        };
        Subject(path).problem(format!("does not open: {refusal}; {rights}"), fix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refused(refusal: Errno) -> DeviceFile {
        let group_name = Some("render".into());
        DeviceFile { refusal: Some(refusal), mode: 0o660, group: 109, group_name, is_member: false }
    }

    #[test]
    fn each_refusal_has_its_own_fix() {
        let denied = || refused(Errno::ACCESS);
        for (file, is_container, fix) in [
            (denied(), false, "usermod -aG render"),
            (denied(), true, "--group-add 109"),
            (DeviceFile { mode: 0o600, ..denied() }, false, "chmod g+rw /dev/kfd"),
            (DeviceFile { group: 0, ..denied() }, false, "chgrp render"),
            (DeviceFile { is_member: true, ..denied() }, false, "SELinux"),
            (refused(Errno::PERM), true, "--device /dev/kfd"),
            (refused(Errno::PERM), false, "DeviceAllow=/dev/kfd"),
            (refused(Errno::NODEV), false, "dmesg"),
        ] {
            file.assess("/dev/kfd", is_container).assert(Level::Problem, &[fix]);
        }
    }

    #[test]
    fn a_healthy_machine_lists_only_amd_nodes() {
        let groups = format!("other:x:65001:\nrender:x:{}:\n", getegid().as_raw());
        let (_folder, host) = Host::with_files(&[
            ("/etc/group", &groups),
            ("/sys/module/amdgpu/version", "6.10.5"),
            ("/dev/kfd", ""),
            ("/dev/dri/card0", ""),
            ("/dev/dri/renderD128", ""),
            ("/dev/dri/renderD129", ""),
            ("/sys/class/drm/renderD128/device/vendor", "0x8086"),
            ("/sys/class/drm/renderD129/device/vendor", "0x1002"),
        ]);
        let [driver, kfd, node] = &check(&host, true)[..] else { panic!() };
        driver.assert(Level::Ok, &["6.10.5"]);
        kfd.assert(Level::Ok, &["group render, which this process has"]);
        assert_eq!((node.level, &*node.subject), (Level::Ok, "/dev/dri/renderD129"));
    }

    #[test]
    fn any_trace_of_a_gpu_keeps_the_full_report() {
        assert!(!Host::with_files(&[("/.dockerenv", "")]).1.may_have_gpu());
        for trace in ["/dev/kfd", "/dev/dxg", "/sys/module/amdgpu/version"] {
            assert!(Host::with_files(&[(trace, "1")]).1.may_have_gpu(), "{trace}");
        }
    }

    #[test]
    fn missing_files_are_a_problem_unless_hip_works() {
        let (_folder, bare) = Host::with_files(&[]);
        check(&bare, false)[0].assert(Level::Problem, &["no AMD GPU", "CPU"]);
        check(&bare, false)[1].assert(Level::Problem, &["missing", "modprobe"]);
        let (_folder, container) = Host::with_files(&[("/.dockerenv", "")]);
        check(&container, false)[2].assert(Level::Problem, &["--device /dev/dri"]);
        check(&container, true)[1].assert(Level::Warning, &["HIP sees a GPU"]);
    }
}
