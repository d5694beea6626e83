//! What the simulation asks of the host's virtual memory.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, ptr};

use libc::{MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, c_int};

pub const PAGE: usize = 4096;

/// Fresh memory holds this in every byte: a NaN in each float type, and -1 as an index.
pub const JUNK: u8 = 0xff;

pub struct Mapping {
    pub address: usize,
    bytes: usize,
}

impl Mapping {
    pub fn of_file(file: &File, bytes: usize) -> Mapping {
        Mapping::new(bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.as_raw_fd()).unwrap()
    }

    pub fn of_junk(bytes: usize) -> Option<Mapping> {
        let mapping = Mapping::new(bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1)?;
        // SAFETY: the mapping is new, writable and this long.
        unsafe { (mapping.address as *mut u8).write_bytes(JUNK, bytes) };
        Some(mapping)
    }

    fn new(bytes: usize, protection: c_int, flags: c_int, fd: c_int) -> Option<Mapping> {
        // SAFETY: the kernel picks the place, so nothing is replaced.
        let address = unsafe { libc::mmap(ptr::null_mut(), bytes, protection, flags, fd, 0) };
        (address != libc::MAP_FAILED).then(|| Mapping { address: address as usize, bytes })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and work that uses it either owns it or has been ruled out.
        unsafe { libc::munmap(self.address as *mut _, self.bytes) };
    }
}

/// The range that device pointers come from. The host faults if it touches one.
pub struct DeviceAddresses {
    range: Mapping,
    next: AtomicUsize,
}

impl DeviceAddresses {
    const ALIGNMENT: usize = 2 << 20;

    pub fn reserve() -> DeviceAddresses {
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        let range = Mapping::new(8 << 40, libc::PROT_NONE, flags, -1).unwrap();
        let next = AtomicUsize::new(range.address.next_multiple_of(Self::ALIGNMENT));
        DeviceAddresses { range, next }
    }

    /// No address is given out twice, and a gap follows each range, so a stray pointer hits nothing.
    pub fn take(&self, bytes: usize) -> Option<usize> {
        let step = bytes.checked_add(PAGE)?.checked_next_multiple_of(Self::ALIGNMENT)?;
        let advance = |next: usize| next.checked_add(step).filter(|&end| self.contains(end));
        self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, advance).ok()
    }

    pub fn contains(&self, address: usize) -> bool {
        address.wrapping_sub(self.range.address) < self.range.bytes
    }
}

/// Faults pages in as pinning does. The error is `EFAULT` past the end of a file, `ENOMEM` where
/// nothing is mapped, and `EINVAL` without permission. It needs Linux 5.14.
pub fn populate(address: usize, bytes: usize, for_writing: bool) -> io::Result<()> {
    let advice = if for_writing { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    let lead = address % PAGE;
    // SAFETY: this advice changes no contents, whatever the range.
    match unsafe { libc::madvise((address - lead) as *mut _, bytes.saturating_add(lead), advice) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The inode of the file that is mapped at an address; 0 for anonymous memory.
pub fn inode_at(address: usize) -> Option<u64> {
    fs::read_to_string("/proc/self/maps").unwrap().lines().find_map(|line| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        range.contains(&address).then(|| line.split(' ').nth(4)?.parse().ok())?
    })
}
