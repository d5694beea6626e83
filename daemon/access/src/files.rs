//! Opens a file for a client only if that client could open it itself.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Component, Path};

use rustix::fs::{self, FileType, OFlags};

use super::credentials::Credentials;

/// With the bits that it needs in a file's mode.
#[derive(Clone, Copy)]
pub enum Mode {
    Read = 0o4,
    ReadWrite = 0o6,
}

const SEARCH: u32 = 0o1;

/// `path` must be absolute, and lead to a regular file through no symlink. There is no reason for a
/// refusal, since that would tell what exists.
pub fn open_as(credentials: &Credentials, path: &Path, mode: Mode) -> Option<File> {
    // Each step is checked on the very thing that was found, and nothing is opened for real yet.
    let look = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut found = fs::open("/", look, fs::Mode::empty()).ok()?;
    for step in path.strip_prefix("/").ok()?.components() {
        let Component::Normal(name) = step else { return None };
        allows(credentials, &found, FileType::Directory, SEARCH)?;
        found = fs::openat(&found, name, look, fs::Mode::empty()).ok()?;
    }
    allows(credentials, &found, FileType::RegularFile, mode as u32)?;
    // What these show depends on who reads them.
    if fs::fstatfs(&found).ok()?.f_type == libc::PROC_SUPER_MAGIC {
        return None;
    }
    File::options().read(true).write(matches!(mode, Mode::ReadWrite)).open(link(&found)).ok()
}

fn allows(credentials: &Credentials, found: &OwnedFd, kind: FileType, bits: u32) -> Option<()> {
    let status = fs::fstat(found).ok()?;
    let has_acl =
        || fs::getxattr(link(found), "system.posix_acl_access", &mut [0_u8; 0][..]).is_ok();
    let granted = match credentials.uid {
        0 => bits,
        uid if uid == status.st_uid => status.st_mode >> 6,
        // It may deny what the mode grants.
        _ if has_acl() => 0,
        _ if credentials.gids.contains(&status.st_gid) => status.st_mode >> 3,
        _ => status.st_mode,
    };
    (FileType::from_raw_mode(status.st_mode) == kind && granted & bits == bits).then_some(())
}

fn link(found: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", found.as_raw_fd())
}
