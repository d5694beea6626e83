//! What /proc says about a process.

use std::fs;
use std::ops::Range;

/// A byte of a file, however it is mapped: the file's inode, and the offset in it.
#[derive(Debug, PartialEq, Eq)]
pub struct FileByte(u64, usize);

/// Each shared mapping's addresses, and its first byte, but for that shared with the supervisor.
pub fn shared_mappings(pid: u32) -> Vec<(Range<usize>, FileByte)> {
    let hex = |text: &str| usize::from_str_radix(text, 16).unwrap();
    let parse = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let (start, end) = fields[0].split_once('-').unwrap();
        let first = FileByte(fields[4].parse().unwrap(), hex(fields[2]));
        fields[1]
            .starts_with("rw")
            .then_some((hex(start)..hex(end), first))
            .filter(|_| fields[1].ends_with('s'))
    };
    fs::read_to_string(format!("/proc/{pid}/maps"))
        .unwrap()
        .lines()
        .filter(|line| !line.contains("crash-record"))
        .filter_map(parse)
        .collect()
}

/// `None` if the address is not in shared memory.
pub fn shared_byte_at(pid: u32, address: usize) -> Option<FileByte> {
    let (range, FileByte(inode, offset)) =
        shared_mappings(pid).into_iter().find(|(range, _)| range.contains(&address))?;
    Some(FileByte(inode, offset + address - range.start))
}

pub fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

pub fn resident_kib(pid: u32) -> u64 {
    kib(pid, "status", "VmRSS:")
}

/// A page that several processes share counts once in the sum of theirs.
pub fn proportional_kib(pid: u32) -> u64 {
    kib(pid, "smaps_rollup", "Pss:")
}

fn kib(pid: u32, file: &str, label: &str) -> u64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(label)).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

/// For all of its live threads: nanoseconds on a CPU, and how often they were given one.
pub fn cpu_use(pid: u32) -> (u64, u64) {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let lines =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    lines.fold((0, 0), |(time, turns), line| {
        let numbers: Vec<u64> =
            line.split_whitespace().map(|number| number.parse().unwrap()).collect();
        (time + numbers[0], turns + numbers[2])
    })
}
