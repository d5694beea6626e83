//! The command line.

pub mod bench;
mod catalog;
mod check;
mod check_repository;
pub mod compile;
pub mod doctor;
mod infer;
pub mod inputs;
mod inspect;
mod load;
mod manual;
pub mod npy;
mod output;
mod place;
mod progress;
mod run;
mod running;
mod serve;
mod settings;
pub mod shapes;
mod socket;
mod status;
mod top;

use std::io::{self, Write};
use std::path::PathBuf;

use clap::{CommandFactory, Parser, Subcommand};
use pillion_protocol::printable;

use self::socket::Socket;

const EXAMPLES: &str = "\
Examples:
  pillion run -- python app.py   Share the models of a program that uses ONNX Runtime
  pillion serve model.onnx       Serve a model to pillion's clients
  pillion doctor                 Find out why a GPU is not used";

/// Lets many processes share models on a GPU or the CPU, and batches their requests
#[derive(Parser)]
#[command(name = "pillion", version, after_help = EXAMPLES)]
struct Cli {
    #[command(flatten)]
    socket: Socket,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon
    Serve(serve::Arguments),
    /// Run a program with its ONNX Runtime sessions in the daemon, which starts if need be
    Run(run::Arguments),
    /// Show the daemon's models and clients
    Status(status::Arguments),
    /// Show the load of each device, model and client, live
    Top(top::Arguments),
    /// Load a model, in place of any other of its name
    Load(load::Arguments),
    /// Remove a model, once its waiting requests are answered
    Unload {
        /// The model's name
        name: String,
    },
    /// Run a model on .npy or .npz files
    Infer(infer::Arguments),
    /// Measure a model's latency, throughput and batch sizes
    Bench(bench::Arguments),
    /// Say whether models load and can be batched, and draw pipelines (needs no daemon)
    Check(check::Arguments),
    /// Compile models for an AMD GPU ahead of time (needs no daemon)
    Compile(compile::Arguments),
    /// Check the GPU's driver, libraries and surroundings, and say how to fix each
    Doctor(doctor::Arguments),
    /// Writes man pages and shell completions below a `share` folder.
    #[command(hide = true)]
    Manual { share: PathBuf },
    /// The process that says what was shared when the command of `run` ends.
    #[command(hide = true)]
    Summary { program: PathBuf },
    /// The daemon's child process that compiles one program.
    #[command(hide = true)]
    Build { task: String, path: PathBuf },
    /// The daemon's child process that opens and checks a model.
    #[command(hide = true)]
    SandboxLoad { task: String, path: PathBuf },
    /// The doctor's child process that loads one library.
    #[command(hide = true)]
    Probe { task: String, path: PathBuf },
    /// The doctor's child process that is the self-test's client.
    #[command(hide = true)]
    SelfTest { task: String, path: PathBuf },
}

/// Gives the exit status.
pub fn run() -> i32 {
    let Cli { socket, command } = Cli::parse();
    if !matches!(command, Command::Run(_)) {
        // SAFETY: no other thread exists yet.
        unsafe { run::preload::undo() };
    }
    let outcome = match command {
        Command::Serve(arguments) => match serve::run(arguments, socket.socket) {
            Ok(status) => return status,
            Err(error) => Err(error),
        },
        Command::Run(arguments) => run::run(&arguments, socket.socket),
        Command::Status(arguments) => status::run(&arguments, &socket),
        Command::Top(arguments) => top::run(&arguments, &socket),
        Command::Load(arguments) => load::run(&arguments, &socket),
        Command::Unload { name } => {
            socket.connect().and_then(|client| client.unload(&name)).map_err(Into::into)
        }
        Command::Infer(arguments) => infer::run(&arguments, &socket),
        Command::Bench(arguments) => bench::run(&arguments, &socket),
        Command::Check(arguments) => check::run(&arguments),
        Command::Compile(arguments) => compile::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments, &socket),
        Command::Manual { share } => manual::write(Cli::command(), &share),
        Command::Summary { program } => run::summary::collect(&program),
        Command::Probe { task, .. } => doctor::probe::run_child(&task),
        Command::SelfTest { task, path } => doctor::self_test::client::run(&task, &path),
        Command::Build { task, path } => pillion_models::compile::child::serve(&task, &path),
        Command::SandboxLoad { task, path } => pillion_models::sandbox_load::serve(&task, &path),
    };
    let Err(error) = outcome else { return 0 };
    let reader_left = |cause: &io::Error| cause.kind() == io::ErrorKind::BrokenPipe;
    if !error.downcast_ref().is_some_and(reader_left) {
        let _ = writeln!(io::stderr(), "error: {}", printable(&format!("{error:#}")));
    }
    1
}
