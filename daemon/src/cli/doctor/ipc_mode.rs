//! Which of ROCm's two ways of sharing memory by IPC handle is in force, and whether it can work.

use super::finding::{Finding, Subject};
use super::host::KernelDriver;
use super::probe::{Release, name_of};

pub const VARIABLE: &str = "HSA_ENABLE_IPC_MODE_LEGACY";
const FIRST_WITH_DMA_BUF: Release = (6, 3);
const FIRST_TO_PREFER_DMA_BUF: Release = (7, 2);

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum IpcMode {
    Legacy,
    DmaBuf,
}

impl IpcMode {
    pub fn of(release: Release, setting: Option<&str>) -> Self {
        match setting {
            _ if release < FIRST_WITH_DMA_BUF => Self::Legacy,
            Some("1") => Self::Legacy,
            Some("0") => Self::DmaBuf,
            _ if release < FIRST_TO_PREFER_DMA_BUF => Self::Legacy,
            _ => Self::DmaBuf,
        }
    }

    /// The assignment that selects it.
    pub fn setting(self) -> String {
        format!("{VARIABLE}={}", u8::from(self == Self::Legacy))
    }
}

pub fn check(release: Release, setting: Option<&str>, driver: &KernelDriver) -> Finding {
    let (subject, mode) = (Subject("IPC mode"), IpcMode::of(release, setting));
    let (rocm, has_choice) = (name_of(release), release >= FIRST_WITH_DMA_BUF);
    let found = match setting {
        _ if !has_choice => format!("{mode}, the only one of {rocm}"),
        Some("0" | "1") => format!("{mode}, by {}", mode.setting()),
        _ => format!("{mode}, the default of {rocm}"),
    };
    match setting {
        _ if mode == IpcMode::Legacy && *driver == KernelDriver::Mainline => {
            let upgrade = if has_choice { "" } else { "install ROCm 6.3 or later, and " };
            subject.warning(
                format!("{found}; IPC handles are reported to fail in it with the kernel's own amdgpu"),
                format!("{upgrade}set {VARIABLE}=0 for the daemon and every client, or install amdgpu-dkms"),
            )
        }
        Some("0") if !has_choice => subject.warning(
            format!("{found}, which ignores {VARIABLE}=0"),
            format!("unset {VARIABLE}, or install ROCm 6.3 or later"),
        ),
        None | Some("0" | "1") => subject.ok(found),
        Some(other) => subject.warning(
            format!("probably {found}, since {VARIABLE} is {other:?}"),
            "set it to 1 for legacy or 0 for dma-buf, the same for the daemon and every client",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::super::finding::Level::{Ok, Warning};
    use super::*;

    #[test]
    fn the_release_the_setting_and_the_driver_decide() {
        let dkms = &KernelDriver::Dkms { version: "6.10.5".into() };
        let mainline = &KernelDriver::Mainline;
        for (release, setting, driver, level, words) in [
            ((6, 2), None, dkms, Ok, "legacy, the only one"),
            ((6, 2), Some("0"), dkms, Warning, "ignores"),
            ((6, 2), Some("0"), mainline, Warning, "install ROCm 6.3 or later, and set"),
            ((7, 0), None, dkms, Ok, "legacy, the default of ROCm 7.0"),
            ((7, 0), None, mainline, Warning, "set HSA_ENABLE_IPC_MODE_LEGACY=0"),
            ((7, 0), Some("0"), mainline, Ok, "dma-buf, by HSA_ENABLE_IPC_MODE_LEGACY=0"),
            ((7, 2), None, mainline, Ok, "dma-buf, the default"),
            ((7, 16), None, mainline, Ok, "dma-buf, the default of ROCm 10.1"),
            ((7, 2), Some("1"), mainline, Warning, "amdgpu-dkms"),
            ((7, 2), Some("true"), dkms, Warning, "\"true\""),
        ] {
            check(release, setting, driver).assert(level, &[words]);
        }
    }
}
