//! `pillion run`: becomes a program whose ONNX Runtime sessions are the daemon's.

mod daemon;
mod hook;
pub mod preload;
mod static_link;
pub mod summary;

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
    /// Leave LD_PRELOAD and ORT_DYLIB_PATH alone, and so share only Python's sessions
    #[arg(long)]
    no_preload: bool,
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
    if let Some(library) = preload::find().filter(|_| !arguments.no_preload) {
        preload::arrange(&mut command, &library, own_folder)?;
    }
    let (connection, is_ours) = daemon::connect_or_start(chosen.as_deref())?;
    // Sessions start it again if it is stopped. One that someone else runs is theirs to start.
    match std::env::current_exe().ok().filter(|_| is_ours) {
        Some(own) => command.env(PROGRAM_VARIABLE, own),
        None => command.env_remove(PROGRAM_VARIABLE),
    };
    let is_quiet = std::env::var_os("PILLION_QUIET").is_some_and(|it| !it.is_empty());
    // The command matters more than its summary, which a kernel before 5.3 cannot have.
    let summary = if is_quiet { None } else { summary::start(program).ok().flatten() };
    command.envs(summary.iter().map(|name| (summary::VARIABLE, name)));
    // The program and its children inherit it, so the daemon is not idle while any of them lives.
    let inherited = fcntl_dupfd_cloexec(&connection, FIRST_SPARE_DESCRIPTOR).unwrap_or(connection);
    fcntl_setfd(&inherited, FdFlags::empty())?;
    let cause = command.exec();
    if let Some(name) = &summary {
        summary::cancel(name);
    }
    Err(cause).with_context(|| format!("cannot run {program:?}"))
}
