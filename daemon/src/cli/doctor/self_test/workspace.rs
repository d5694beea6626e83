//! The self-test's temporary folder, which an interrupt removes too.

use std::{fs, thread};

use anyhow::Result;
use pillion_protocol::socket_path;
use tempfile::TempDir;
use tokio::signal::unix::{SignalKind, signal};

use super::{MODEL_FILE, SOCKET_FILE, model};

pub fn create() -> Result<TempDir> {
    let folder = TempDir::with_prefix("pillion-doctor-")?;
    socket_path::address(&folder.path().join(SOCKET_FILE))?;
    remove_when_interrupted(&folder)?;
    fs::write(folder.path().join(MODEL_FILE), model::encode())?;
    Ok(folder)
}

fn remove_when_interrupted(folder: &TempDir) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let (mut interrupt, mut terminate) = {
        let _context = runtime.enter();
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
    };
    let folder = folder.path().to_owned();
    thread::Builder::new().spawn(move || {
        let number = runtime.block_on(async {
            tokio::select! { _ = interrupt.recv() => libc::SIGINT, _ = terminate.recv() => libc::SIGTERM }
        });
        let _ = fs::remove_dir_all(folder);
        // SAFETY: the call has no preconditions.
        unsafe { libc::_exit(128 + number) }
    })?;
    Ok(())
}
