//! POSIX shared memory. The client opens it, as a name may mean something else to the daemon.

use std::io;
use std::os::fd::OwnedFd;

use pillion_protocol::{Error, ErrorKind, Result, fail};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::shm;

/// Anyone can put a symlink or a FIFO in /dev/shm.
const NO_DETOURS: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK);

pub(crate) fn open(name: &str) -> Result<OwnedFd> {
    let bare = name.trim_start_matches('/');
    if matches!(bare, "" | "." | "..") || bare.contains(['/', '\0']) {
        fail!(InvalidRequest, "{}", pillion_memory::Error::BadName);
    }
    let flags = shm::OFlags::RDWR | shm::OFlags::from_bits_retain(NO_DETOURS.bits());
    shm::open(bare, flags, Mode::empty()).map_err(|cause| {
        let kind = match cause {
            Errno::NOENT => ErrorKind::NotFound,
            Errno::ACCESS | Errno::PERM => ErrorKind::PermissionDenied,
            Errno::NOMEM | Errno::MFILE | Errno::NFILE => ErrorKind::Overloaded,
            _ => ErrorKind::InvalidRequest,
        };
        Error::new(kind, format!("cannot open it: {}", io::Error::from(cause)))
    })
}
