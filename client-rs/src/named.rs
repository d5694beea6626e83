//! POSIX shared memory. The client opens it, as a name may mean something else to the daemon.

use std::os::fd::OwnedFd;

use pillion_memory::{Error as MemoryError, Region};
use pillion_protocol::{Error, ErrorKind, Result};

pub(crate) fn open(name: &str) -> Result<OwnedFd> {
    Region::open_named(name).map_err(|failure| {
        let number = match &failure {
            MemoryError::Os { cause, .. } => cause.raw_os_error(),
            _ => None,
        };
        let kind = match number {
            Some(libc::ENOENT) => ErrorKind::NotFound,
            Some(libc::EACCES | libc::EPERM) => ErrorKind::PermissionDenied,
            Some(libc::ENOMEM | libc::EMFILE | libc::ENFILE) => ErrorKind::Overloaded,
            _ => ErrorKind::InvalidRequest,
        };
        Error::formatted(kind, format_args!("{failure}"))
    })
}
