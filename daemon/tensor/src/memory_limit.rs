//! How much more memory the daemon can take before the kernel ends it, and every client's call.

use std::fs;
use std::path::Path;

use bytesize::ByteSize;
use pillion_protocol::{Result, fail};

/// Left for all that is allocated without asking.
const MARGIN: u64 = 48 << 20;

/// For each version of cgroups: how its line starts after the number, where it is mounted, its files
/// with the limit and the use, and how its statistics start.
const CGROUPS: [[&str; 5]; 2] = [
    [":", "/sys/fs/cgroup", "memory.max", "memory.current", ""],
    [
        "memory:",
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_",
    ],
];

/// Fails unless `len` more bytes fit. Gives how many would.
pub fn check_memory(len: usize) -> Result<usize> {
    let machine = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let available = number_after(&machine, "MemAvailable:")
        .map(|kib| ((kib + number_after(&machine, "SwapFree:").unwrap_or(0)) << 10, "the machine"));
    let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limited =
        left_in_cgroups(Path::new("/"), &own).map(|left| (left, "the daemon's container"));
    let Some((left, place)) = available.into_iter().chain(limited).min() else {
        return Ok(usize::MAX);
    };
    let left = left.saturating_sub(MARGIN);
    if len as u64 > left {
        let (len, left) = (ByteSize(len as u64), ByteSize(left));
        fail!(
            Overloaded,
            "it needs another {len} of memory, and {place} has {left} left; send less at once, or \
             give the daemon more memory"
        );
    }
    Ok(left as usize)
}

/// The least that any of `own`, or any above them, has left. The kernel drops files' pages first.
fn left_in_cgroups(root: &Path, own: &str) -> Option<u64> {
    let of_version = |[start, mount, limit, used, prefix]: [&str; 5]| {
        let path = own.lines().find_map(|line| line.split_once(':')?.1.strip_prefix(start))?;
        let left = |group: &Path| {
            let folder = root.join(&mount[1..]).join(group);
            let read = |name| fs::read_to_string(folder.join(name)).ok();
            let number = |name| read(name)?.trim().parse::<u64>().ok();
            let (limit, used, statistics) = (number(limit)?, number(used)?, read("memory.stat")?);
            let files = ["active_file", "inactive_file"]
                .map(|name| number_after(&statistics, &format!("{prefix}{name} ")).unwrap_or(0));
            Some(limit.saturating_sub(used.saturating_sub(files.iter().sum())))
        };
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(left).min()
    };
    CGROUPS.into_iter().filter_map(of_version).min()
}

fn number_after(lines: &str, label: &str) -> Option<u64> {
    lines.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_counts_and_cached_files_are_not_held_against_it() {
        let root = tempfile::tempdir().unwrap();
        for (group, limit, used) in [("pod", "1000", "900"), ("pod/daemon", "max", "700")] {
            let folder = root.path().join("sys/fs/cgroup").join(group);
            fs::create_dir_all(&folder).unwrap();
            let statistics = "anon 600\ninactive_file 200\nactive_file 50\n";
            for (name, text) in [("max", limit), ("current", used), ("stat", statistics)] {
                fs::write(folder.join(format!("memory.{name}")), format!("{text}\n")).unwrap();
            }
        }
        assert_eq!(left_in_cgroups(root.path(), "1:cpu:/\n0::/pod/daemon\n"), Some(350));
        assert_eq!(left_in_cgroups(root.path(), "0::/elsewhere\n"), None);
    }
}
