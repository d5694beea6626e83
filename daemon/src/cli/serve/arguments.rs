//! The arguments of `pillion serve`, which the supervisor and its child both get.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use pillion_config::{Address, Choice, FrigateAddress, LogFormat, parse_time};

use crate::cli::bench::parse_duration;
use crate::cli::place::PlaceFlags;

const OTHER_CLIENTS: &str = "Other servers' clients";
const MONITORING: &str = "Monitoring";

#[derive(clap::Args)]
pub struct Arguments {
    /// A model file (.onnx, .mxr), a folder of them, a Triton or AMD repository, builtin:identity or builtin:noop
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// The configuration [default: ./pillion.toml, which must be yours or root's]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The engine for models that name none [default: auto]
    #[arg(long)]
    pub engine: Option<Choice>,
    /// Threads for one run on the CPU [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// Exit after this long with no client, such as 30s [default: never]
    #[arg(long, value_name = "TIME", value_parser = parse_idle_time)]
    pub idle_exit: Option<Duration>,
    /// While clients compete, batches are cut to about this time, so that each gets its turn
    /// [default: 10ms]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub slice: Option<Duration>,
    #[command(flatten)]
    pub place: PlaceFlags,
    /// Serve Triton's and KServe's clients over HTTP here: a port on loopback, or an address such as 0.0.0.0:8000
    #[arg(long, value_name = "ADDR", help_heading = OTHER_CLIENTS)]
    pub http: Option<Address>,
    /// Serve them over gRPC here
    #[arg(long, value_name = "ADDR", help_heading = OTHER_CLIENTS)]
    pub grpc: Option<Address>,
    /// Let HTTP and gRPC callers register shared memory. They can then reach any that the daemon can open
    #[arg(long, help_heading = OTHER_CLIENTS)]
    pub allow_client_shm: bool,
    /// Refuse HTTP and gRPC callers who do not send the bearer token in this file
    #[arg(long, value_name = "FILE", help_heading = OTHER_CLIENTS)]
    pub token_file: Option<PathBuf>,
    /// Let AMD Inference Server's clients load models from this folder. Repeat it for more
    #[arg(long, value_name = "FOLDER", help_heading = OTHER_CLIENTS)]
    pub worker_folder: Vec<PathBuf>,
    /// Be Frigate's detector here: ipc://PATH, a port on loopback, or tcp://IP:PORT. With no ADDR,
    /// Frigate's default address
    #[arg(long, value_name = "ADDR", help_heading = OTHER_CLIENTS)]
    pub frigate: Option<Option<FrigateAddress>>,
    /// Serve /metrics, /ready and /live here, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDR", help_heading = MONITORING)]
    pub metrics: Option<SocketAddr>,
    /// How the log on standard error is written [default: text]
    #[arg(long, value_name = "FORMAT", help_heading = MONITORING)]
    pub log_format: Option<LogFormat>,
    /// Write a timeline of requests and batches, which Perfetto opens
    #[arg(long, value_name = "FILE", help_heading = MONITORING)]
    pub trace: Option<PathBuf>,
}

fn parse_idle_time(text: &str) -> anyhow::Result<Duration> {
    let time = parse_duration(text)?;
    anyhow::ensure!(!time.is_zero(), "expected a time above zero, such as 30s");
    Ok(time)
}
