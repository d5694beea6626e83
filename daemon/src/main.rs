//! The `pillion` program: the daemon and its command line. docs/architecture.md follows a request
//! through these modules.

mod child;
mod cli;
mod compile;
mod config;
mod connection;
mod engine;
mod execute;
mod gpus;
mod models;
mod onnx;
mod request;
mod schedule;
mod tensor;
#[cfg(test)]
mod testing;

use std::io::Write;

fn main() {
    // ONNX Runtime's wheel reports usage to its maker unless told not to, before it is loaded.
    // SAFETY: no other thread exists yet.
    unsafe { std::env::set_var("ORT_DISABLE_TELEMETRY", "1") };
    let status = cli::run();
    let _ = std::io::stdout().flush();
    // An engine's thread may still be running, which its library's exit handlers do not survive.
    // SAFETY: the call has no preconditions.
    unsafe { libc::_exit(status) }
}
