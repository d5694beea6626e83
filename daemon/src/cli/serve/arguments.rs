//! The arguments of `pillion serve`, which the supervisor and its child both get.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use pillion_config::{Address, Choice, FrigateAddress, LogFormat, parse_time};

use crate::cli::bench::parse_duration;
use crate::cli::place::PlaceFlags;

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
    /// The most work on a device at once while clients compete, unless a longer batch gains more
    /// [default: 10ms]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub slice: Option<Duration>,
    /// Serve KServe v2 over HTTP here: a port on loopback, or such as 0.0.0.0:8000 [default: nowhere]
    #[arg(long, value_name = "ADDR")]
    pub http: Option<Address>,
    /// Serve KServe v2 over gRPC here [default: nowhere]
    #[arg(long, value_name = "ADDR")]
    pub grpc: Option<Address>,
    /// Let those callers register shared memory, which lets them name any that the daemon can open
    #[arg(long)]
    pub allow_client_shm: bool,
    /// Take only those callers who send the word in this file as a bearer token [default: take all]
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Let those callers load AMD's workers from here, as from a repository. Repeat it for more
    #[arg(long, value_name = "FOLDER")]
    pub worker_folder: Vec<PathBuf>,
    /// Be Frigate's detector here: ipc://PATH, a port on loopback, or tcp://IP:PORT. With no ADDR,
    /// where Frigate looks by itself [default: nowhere]
    #[arg(long, value_name = "ADDR")]
    pub frigate: Option<Option<FrigateAddress>>,
    /// Serve /metrics, /ready and /live here, such as 127.0.0.1:9464 [default: nowhere]
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<SocketAddr>,
    /// How the log on standard error is written [default: text]
    #[arg(long, value_name = "FORMAT")]
    pub log_format: Option<LogFormat>,
    /// Write a timeline of requests and batches, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    #[command(flatten)]
    pub place: PlaceFlags,
}

fn parse_idle_time(text: &str) -> anyhow::Result<Duration> {
    let time = parse_duration(text)?;
    anyhow::ensure!(!time.is_zero(), "expected a time above zero, such as 30s");
    Ok(time)
}
