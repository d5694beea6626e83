//! What the doctor parses, for the fuzzers and the property tests.

use std::fs;

use pillion_protocol::fuzzing::{Parser, texts};

use super::host::{Host, KernelDriver};
use super::namespaces::Namespaces;
use super::privacy::Privacy;
use super::{ipc_mode, loaded};

pub const HOST_FILES: Parser = Parser {
    check: host_file,
    seeds: || {
        texts(&[
            "\0NAME=Debian\nPRETTY_NAME=\"Debian 13\"\n",
            "\x01root:x:0:\nrender:x:109:ada\n",
            "\x026.10.5\n",
            "\x030x1002\n",
            "\x04A=b\0HSA_ENABLE_IPC_MODE_LEGACY=1\0",
        ])
    },
};
pub const LIBRARY_MAPS: Parser = Parser {
    check: library_maps,
    seeds: || texts(&["1000-2000 r--p 00000000 fe:00 7   /opt/rocm/lib/libmigraphx.so.2\n"]),
};
pub const PRIVACY: Parser =
    Parser { check: privacy, seeds: || texts(&["/home/ada/\nada\n/home/ada/x and /data/ada/lib"]) };

/// The first byte says which file holds the rest.
fn host_file(input: &[u8]) -> bool {
    let Some((&which, bytes)) = input.split_first() else { return false };
    let (folder, text) = (tempfile::tempdir().unwrap(), String::from_utf8_lossy(bytes));
    let host = Host::at(folder.path());
    let write = |path| {
        fs::create_dir_all(host.path(path).parent().unwrap()).unwrap();
        fs::write(host.path(path), bytes).unwrap();
    };
    match which % 5 {
        0 => {
            write("/etc/os-release");
            let description = host.describe();
            assert!(!description.contains('\n'));
            let is_named = !description.starts_with("an unknown distribution");
            assert!(!is_named || text.contains("PRETTY_NAME="));
            is_named
        }
        1 => {
            write("/etc/group");
            let Some(name) = host.group_name(109) else { return false };
            assert!(!name.contains([':', '\n']) && text.contains(&format!("{name}:")));
            assert!(text.contains(":109"));
            true
        }
        2 => {
            write("/sys/module/amdgpu/version");
            let expected = match text.trim() {
                "" => KernelDriver::Mainline,
                version => KernelDriver::Dkms { version: version.into() },
            };
            assert_eq!(host.kernel_driver(), expected);
            true
        }
        3 => {
            write("/sys/class/drm/renderD128/device/vendor");
            let is_amd = host.is_amd_node("renderD128");
            assert_eq!(is_amd, matches!(text.trim(), "" | "0x1002"));
            is_amd
        }
        _ => {
            write("/proc/7/environ");
            let setting = Namespaces::of(&host, "7").ipc_setting.unwrap();
            let entry = format!("\0{}=", ipc_mode::VARIABLE);
            let text = format!("\0{text}");
            let expected = text.split_once(&entry).and_then(|(_, rest)| rest.split('\0').next());
            assert_eq!(setting.as_deref(), expected);
            setting.is_some()
        }
    }
}

fn library_maps(input: &[u8]) -> bool {
    let Some(path) = loaded::gpu_library(&String::from_utf8_lossy(input)) else { return false };
    assert!(path.starts_with('/') && path.contains("/libmigraphx_gpu.so") && !path.contains('\n'));
    true
}

/// A line with a home, a line with a user's name, and a text.
fn privacy(input: &[u8]) -> bool {
    let input = String::from_utf8_lossy(input);
    let [home, name, text] = input.splitn(3, '\n').collect::<Vec<_>>()[..] else { return false };
    let (privacy, home) = (Privacy::new(home, vec![name.into()]), home.trim_end_matches('/'));
    let hidden = privacy.hide(text);
    let secrets = [name, home.rsplit('/').next().unwrap_or(home)];
    if !secrets.iter().any(|secret| !secret.is_empty() && text.contains(secret)) {
        assert_eq!(hidden, text);
    }
    if !["", "/tmp"].contains(&home) {
        assert!(privacy.hide(&format!("{home}/{text}")).starts_with('~'));
    }
    hidden != text
}
