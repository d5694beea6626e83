//! What is installed in a machine.

use std::path::{self, Path, PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    /// The ROCm release whose behaviour the stand-ins take on, such as "7.1.1".
    pub rocm: String,
    pub gpus: Vec<GpuSpec>,
    /// Whether `hipMemCreate` and its family work.
    pub has_virtual_memory: bool,
    /// A folder from `scripts/unpack-migraphx --gpu`, whose MIGraphX replaces the stand-in.
    pub real_migraphx: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuSpec {
    /// Such as "0000:03:00.0".
    pub pci: String,
    /// Such as "gfx1100" or "gfx942:sramecc+:xnack-".
    pub arch: String,
    #[serde(default = "usual_compute_units")]
    pub compute_units: u32,
    /// In bytes.
    pub memory: usize,
    /// Whether it is part of the processor, and shares the host's memory.
    #[serde(default)]
    pub is_integrated: bool,
}

fn usual_compute_units() -> u32 {
    48
}

impl Spec {
    /// Each GPU is a gfx1100 with 4 GiB. They are on buses 03, 0b, 13 and so on: the second has a
    /// letter in it, as HIP and CUDA write those in different cases.
    pub fn new(rocm: &str, gpu_count: usize) -> Spec {
        let gpu = |index| GpuSpec {
            pci: format!("0000:{:02x}:00.0", 3 + 8 * index),
            arch: "gfx1100".to_owned(),
            compute_units: usual_compute_units(),
            memory: 4 << 30,
            is_integrated: false,
        };
        let gpus = (0..gpu_count).map(gpu).collect();
        Spec { rocm: rocm.to_owned(), gpus, has_virtual_memory: true, real_migraphx: None }
    }

    /// Makes that GPU a desktop processor's own: a gfx1036.
    pub fn with_integrated(mut self, index: usize) -> Spec {
        (self.gpus[index].arch, self.gpus[index].is_integrated) = ("gfx1036".to_owned(), true);
        self
    }

    /// Start processes with [`Machine::command`](crate::Machine::command).
    pub fn with_real_migraphx(self, unpacked: impl AsRef<Path>) -> Spec {
        Spec { real_migraphx: Some(path::absolute(unpacked).unwrap()), ..self }
    }

    /// The release as numbers, to compare with the likes of `(7, 1, 0)`.
    pub fn release(&self) -> (u32, u32, u32) {
        let mut parts = self.rocm.split('.').map(|part| part.parse().unwrap());
        let mut next = || parts.next().unwrap_or(0);
        (next(), next(), next())
    }

    /// HIP's own major and minor version. ROCm 10.0 followed 7.14, and its HIP is 7.15. ROCm 11 and
    /// later are made up, as releases that pillion does not know: each has a new major version.
    pub fn hip_version(&self) -> (u32, u32) {
        match self.release() {
            (10, minor, _) => (7, 15 + minor),
            (major @ 11.., minor, _) => (major - 3, minor),
            (major, minor, _) => (major, minor),
        }
    }

    pub fn hip_soname(&self) -> String {
        format!("libamdhip64.so.{}", self.hip_version().0)
    }
}
