//! What the machine's files say about it. Tests give a folder of their own as the root.

use std::fs;
use std::path::PathBuf;

use itertools::Itertools;

const AMD_VENDOR: &str = "0x1002";
const NVIDIA_VENDOR: &str = "0x10de";
/// Display controllers, and the accelerators that Instinct cards appear as.
const GPU_CLASSES: [&str; 2] = ["0x03", "0x12"];

pub struct Host {
    root: PathBuf,
}

/// Whose `amdgpu` module the kernel runs.
#[derive(Clone, Debug, PartialEq)]
pub enum KernelDriver {
    Absent,
    Mainline,
    Dkms { version: String },
}

impl Host {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    pub fn path(&self, absolute: &str) -> PathBuf {
        self.root.join(absolute.trim_start_matches('/'))
    }

    /// Empty if it cannot be read.
    pub fn read(&self, absolute: &str) -> String {
        let bytes = fs::read(self.path(absolute)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).trim().to_owned()
    }

    /// The names in a folder, in order.
    pub fn list(&self, absolute: &str) -> Vec<String> {
        let entries = self.path(absolute).read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).sorted().collect()
    }

    /// It leaves out the host's name.
    pub fn describe(&self) -> String {
        let release = self.read("/etc/os-release");
        let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
        let system = system.map_or("an unknown distribution", |name| name.trim_matches('"'));
        let kernel = self.read("/proc/sys/kernel/osrelease");
        format!("{system}, Linux {kernel}, {}", std::env::consts::ARCH)
    }

    pub fn is_container(&self) -> bool {
        let marks = ["/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io"];
        marks.iter().any(|mark| self.path(mark).exists())
    }

    /// Whether or not any library can use it.
    pub fn has_amd_gpu(&self) -> bool {
        self.path("/dev/kfd").exists() || self.has_gpu_of(AMD_VENDOR)
    }

    pub fn has_nvidia_gpu(&self) -> bool {
        self.has_gpu_of(NVIDIA_VENDOR)
    }

    /// WSL shows its GPUs only as `/dev/dxg`.
    pub fn may_have_gpu(&self) -> bool {
        self.has_amd_gpu()
            || self.has_nvidia_gpu()
            || self.kernel_driver() != KernelDriver::Absent
            || self.path("/dev/dxg").exists()
    }

    fn has_gpu_of(&self, vendor: &str) -> bool {
        self.list("/sys/bus/pci/devices").iter().any(|address| {
            let attribute = |name| self.read(&format!("/sys/bus/pci/devices/{address}/{name}"));
            attribute("vendor") == vendor
                && GPU_CLASSES.iter().any(|class| attribute("class").starts_with(class))
        })
    }

    /// `node` is such as `renderD128`. One of an unknown maker counts as AMD's.
    pub fn is_amd_node(&self, node: &str) -> bool {
        ["", AMD_VENDOR].contains(&&*self.read(&format!("/sys/class/drm/{node}/device/vendor")))
    }

    pub fn kernel_driver(&self) -> KernelDriver {
        // Only AMD's own build of the module states a version.
        match self.read("/sys/module/amdgpu/version") {
            version if !version.is_empty() => KernelDriver::Dkms { version },
            _ if self.path("/sys/module/amdgpu").exists() => KernelDriver::Mainline,
            _ => KernelDriver::Absent,
        }
    }

    pub fn group_name(&self, id: u32) -> Option<String> {
        let (groups, id) = (self.read("/etc/group"), id.to_string());
        let line = groups.lines().find(|line| line.split(':').nth(2) == Some(&id))?;
        line.split(':').next().map(str::to_owned)
    }
}

#[cfg(test)]
impl Host {
    /// It lasts as long as the folder.
    pub fn with_files(files: &[(&str, &str)]) -> (tempfile::TempDir, Self) {
        let folder = tempfile::tempdir().unwrap();
        let host = Self::at(folder.path());
        for (path, text) in files {
            fs::create_dir_all(host.path(path).parent().unwrap()).unwrap();
            fs::write(host.path(path), text).unwrap();
        }
        (folder, host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_driver_is_told_by_its_version_file() {
        let driver = |files| Host::with_files(files).1.kernel_driver();
        assert_eq!(driver(&[]), KernelDriver::Absent);
        assert_eq!(driver(&[("/sys/module/amdgpu/refcnt", "1")]), KernelDriver::Mainline);
        assert_eq!(
            driver(&[("/sys/module/amdgpu/version", "6.10.5\n")]),
            KernelDriver::Dkms { version: "6.10.5".into() }
        );
    }

    #[test]
    fn only_amd_graphics_and_accelerators_count_as_its_gpus() {
        let counts = |vendor, class| {
            let files = [
                ("/sys/bus/pci/devices/a/vendor", vendor),
                ("/sys/bus/pci/devices/a/class", class),
            ];
            Host::with_files(&files).1.has_amd_gpu()
        };
        assert!(counts("0x1002\n", "0x030000\n") && counts("0x1002\n", "0x120000\n"));
        assert!(!counts("0x1002\n", "0x040300\n") && !counts("0x10de\n", "0x030200\n"));
    }
}
