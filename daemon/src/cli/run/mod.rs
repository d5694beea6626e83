//! `pillion run`: becomes a program whose onnxruntime sessions are the daemon's.

mod daemon;
mod hook;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{self, PathBuf};
use std::process::Command;

use anyhow::{Context, bail};
use pillion_protocol::socket_path;
use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};

const PROGRAM_VARIABLE: &str = "PILLION_RUN_PROGRAM";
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
    hook::make_private_folder(own_folder)?;

    let mut command = Command::new(program);
    command.args(rest).env("PYTHONPATH", hook::python_path(own_folder)?);
    command.envs(chosen.iter().map(|path| ("PILLION_SOCKET", path)));
    let (connection, is_ours) = daemon::connect_or_start(chosen.as_deref())?;
    // Sessions start it again if it is stopped. One that someone else runs is theirs to start.
    match std::env::current_exe().ok().filter(|_| is_ours) {
        Some(own) => command.env(PROGRAM_VARIABLE, own),
        None => command.env_remove(PROGRAM_VARIABLE),
    };
    // The program and its children inherit it, so the daemon is not idle while any of them lives.
    let inherited = fcntl_dupfd_cloexec(&connection, FIRST_SPARE_DESCRIPTOR).unwrap_or(connection);
    fcntl_setfd(&inherited, FdFlags::empty())?;
    Err(command.exec()).with_context(|| format!("cannot run {program:?}"))
}
