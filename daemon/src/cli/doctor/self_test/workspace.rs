//! The self-test's temporary folder, which an interrupt removes too.

use std::{fs, thread};

use anyhow::Result;
use pillion_protocol::socket_path;
use signal_hook::iterator::Signals;
use tempfile::TempDir;

use super::model;

pub const MODEL_FILE: &str = "model.onnx";
pub const SOCKET_FILE: &str = "socket";

pub fn create() -> Result<TempDir> {
    let folder = TempDir::with_prefix("pillion-doctor-")?;
    socket_path::address(&folder.path().join(SOCKET_FILE))?;
    remove_when_interrupted(&folder)?;
    fs::write(folder.path().join(MODEL_FILE), model::encode())?;
    Ok(folder)
}

fn remove_when_interrupted(folder: &TempDir) -> Result<()> {
    let mut signals = Signals::new([libc::SIGINT, libc::SIGTERM])?;
    let folder = folder.path().to_owned();
    thread::Builder::new().spawn(move || {
        let Some(number) = signals.forever().next() else { return };
        let _ = fs::remove_dir_all(folder);
        signal_hook::low_level::exit(128 + number)
    })?;
    Ok(())
}
