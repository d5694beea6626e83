//! `pillion run`: becomes a program whose onnxruntime sessions are the daemon's.

mod daemon;
mod hook;

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail};
use pillion_protocol::socket_path;
use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};

/// Shell scripts take the lowest descriptors without asking.
const FIRST_SPARE_DESCRIPTOR: i32 = 100;

#[derive(clap::Args)]
pub struct Arguments {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Returns only if the command could not be started.
pub fn run(arguments: &Arguments, socket: Option<PathBuf>) -> anyhow::Result<()> {
    let [program, rest @ ..] = &arguments.command[..] else { bail!("expected a command") };
    // The program may change its folder.
    let chosen = socket_path::chosen(socket.as_deref()).map(path::absolute).transpose()?;
    // This is the default socket's folder too.
    let own_folder = path::absolute(socket_path::per_user().with_file_name(""))?;
    let own_folder = own_folder.components().as_path();
    make_private_folder(own_folder)?;

    let mut command = Command::new(program);
    command.args(rest).env("PYTHONPATH", hook::python_path(own_folder)?);
    command.envs(chosen.iter().map(|path| ("PILLION_SOCKET", path)));
    let connection = daemon::connect_or_start(chosen.as_deref())?;
    // The program and its children inherit it, so the daemon is not idle while any of them lives.
    let inherited = fcntl_dupfd_cloexec(&connection, FIRST_SPARE_DESCRIPTOR).unwrap_or(connection);
    fcntl_setfd(&inherited, FdFlags::empty())?;
    Err(command.exec()).with_context(|| format!("cannot run {program:?}"))
}

/// Whoever can write there can have the program run their code.
fn make_private_folder(folder: &Path) -> anyhow::Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    let metadata = made.and_then(|()| fs::symlink_metadata(folder)).with_context(|| {
        format!("cannot make {folder:?}; set XDG_RUNTIME_DIR to your own folder")
    })?;
    let is_own = metadata.uid() == rustix::process::geteuid().as_raw();
    if !is_own || !metadata.is_dir() || metadata.mode() & 0o022 != 0 {
        bail!(
            "{folder:?} must be a folder that only this user can write; remove it, or set \
             XDG_RUNTIME_DIR to your own folder"
        );
    }
    Ok(())
}
