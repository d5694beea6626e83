//! Reads a configuration that nobody has named. It runs commands, so as with git's, it and its
//! folder must be the user's own.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{self, Path};

use anyhow::{Context, bail};

use super::diagnose::{self, FILE_BYTES};

/// Names a folder whose configuration is read whoever owns it.
const SAFE_DIRECTORY: &str = "PILLION_SAFE_DIRECTORY";

/// `path` is in the working folder.
pub fn read_if_own(path: &Path) -> anyhow::Result<String> {
    let whole = path::absolute(path)?;
    let folder = whole.parent().unwrap_or(&whole);
    let safe = std::env::var_os(SAFE_DIRECTORY).filter(|it| Path::new(it).is_absolute());
    if safe.is_some_and(|safe| fs::canonicalize(safe).is_ok_and(|safe| safe == folder)) {
        return diagnose::read(path, FILE_BYTES);
    }
    let unreadable = || format!("cannot read {path:?}");
    let check = |what: &str, metadata: io::Result<Metadata>| {
        let owner = metadata.with_context(unreadable)?.uid();
        if !is_trusted(owner) {
            bail!(
                "{whole:?} is not read, since {what} belongs to user {owner} and it can run \
                 commands; if you trust it, name it with `pillion serve --config`, or set \
                 {SAFE_DIRECTORY} to {folder:?}"
            );
        }
        Ok(())
    };
    check("it", path.symlink_metadata())?;
    check("its folder", fs::metadata("."))?;
    // Opening a FIFO would block.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = file.with_context(unreadable)?;
    check("the file that it leads to", file.metadata())?;
    diagnose::read_open(file, path, FILE_BYTES)
}

/// Root could do anything anyway, and under sudo it acts for the user who called it.
fn is_trusted(owner: u32) -> bool {
    let user = rustix::process::geteuid().as_raw();
    let caller = || std::env::var("SUDO_UID").ok()?.parse().ok();
    [0, user].contains(&owner) || (user == 0 && caller() == Some(owner))
}
