//! `pillion serve`: its arguments, and the supervisor's reading of them.

mod child;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use pillion_config::{
    Address, Choice, Config, LogFormat, Port, Settings, has_extension, is_builtin, parse_time,
};
use pillion_models::Origin;
use pillion_models::supervisor_link;
use pillion_protocol::{PIPELINE, socket_path};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::catalog::{self, Listed};
use super::place::PlaceFlags;
use crate::observe::start_log;
use crate::supervise::{self, Reading, Setup};

const DEFAULT_CONFIG: &str = "pillion.toml";

#[derive(clap::Args)]
pub struct Arguments {
    /// A model file (.onnx, .mxr), a folder of them, a Triton or AMD repository, builtin:identity or builtin:noop
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The configuration [default: ./pillion.toml, which must be yours or root's]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The engine for models that name none [default: auto]
    #[arg(long)]
    engine: Option<Choice>,
    /// Threads for one run on the CPU [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Exit after this long with no client, such as 30s [default: never]
    #[arg(long, value_name = "TIME", value_parser = parse_idle_time)]
    idle_exit: Option<Duration>,
    /// The most work on a device at once while clients compete, unless a longer batch gains more
    /// [default: 10ms]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    slice: Option<Duration>,
    /// Serve KServe v2 over HTTP here: a port on loopback, or such as 0.0.0.0:8000 [default: nowhere]
    #[arg(long, value_name = "ADDR")]
    http: Option<Address>,
    /// Serve KServe v2 over gRPC here [default: nowhere]
    #[arg(long, value_name = "ADDR")]
    grpc: Option<Address>,
    /// Let those callers register shared memory, which lets them name any that the daemon can open
    #[arg(long)]
    allow_client_shm: bool,
    /// Take only those callers who send the word in this file as a bearer token [default: take all]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Let those callers load AMD's workers from here, as from a repository. Repeat it for more
    #[arg(long, value_name = "FOLDER")]
    worker_folder: Vec<PathBuf>,
    /// Serve /metrics, /ready and /live here, such as 127.0.0.1:9464 [default: nowhere]
    #[arg(long, value_name = "ADDR")]
    metrics: Option<SocketAddr>,
    /// How the log on standard error is written [default: text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// Write a timeline of requests and batches, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    place: PlaceFlags,
}

fn parse_idle_time(text: &str) -> anyhow::Result<Duration> {
    let time = super::bench::parse_duration(text)?;
    if time.is_zero() {
        bail!("expected a time above zero, such as 30s");
    }
    Ok(time)
}

/// Gives the exit status.
pub fn run(arguments: Arguments, socket: Option<PathBuf>) -> anyhow::Result<i32> {
    if supervisor_link::is_child() {
        return child::run(&arguments);
    }
    let activated = supervise::take_socket().context("socket activation")?;
    let Arguments { paths, config, metrics, http, grpc, log_format, trace, .. } = arguments;
    if let Some(toml) = paths.iter().find(|path| has_extension(path, "toml")) {
        bail!("{toml:?} is not a model; pass a configuration with --config");
    }
    let is_named = config.is_some();
    // A file that has gone missing since must not read as a configuration with nothing in it.
    let config = config.or(Some(PathBuf::from(DEFAULT_CONFIG)).filter(|path| path.exists()));
    let reading = read(config.as_deref(), is_named, &paths)?;
    start_log(log_format.or(reading.config.log_format).unwrap_or_default());
    // Each client takes a descriptor, and the usual soft limit is 1,024.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    let read_again = move || {
        let found = Some(Path::new(DEFAULT_CONFIG)).filter(|path| path.exists());
        let reading = read(config.as_deref().or(found), is_named, &paths)?;
        let files = reading.listed.values().filter(|origin| origin.listing.is_none());
        for path in files.map(Origin::path).filter(|path| !is_builtin(path)) {
            path.metadata().with_context(|| format!("cannot read {path:?}"))?;
        }
        Ok(reading)
    };
    let ports = [
        (Port::Metrics, metrics.or(reading.config.metrics)),
        (Port::Http, http.or(reading.config.gateway.http).map(|address| address.0)),
        (Port::Grpc, grpc.or(reading.config.gateway.grpc).map(|address| address.0)),
    ];
    let setup = Setup {
        socket: socket_path::chosen(socket.as_deref()).or(reading.config.socket.clone()),
        activated,
        ports: ports.into_iter().filter_map(|(port, address)| Some((port, address?))).collect(),
        trace,
        read_again: Box::new(read_again),
    };
    supervise::run(setup, reading)
}

fn read(path: Option<&Path>, is_named: bool, paths: &[PathBuf]) -> anyhow::Result<Reading> {
    let read = if is_named { Config::read } else { Config::read_if_own };
    let config = path.map(read).transpose()?.unwrap_or_default();
    let origin = |(name, Listed { path, settings, listing })| {
        (name, Origin { listing, ..Origin::new(&path, &settings.text) })
    };
    let models = catalog::list(paths, &config, &Settings::default())?.into_iter().map(origin);
    let pipeline =
        |(name, text): (&String, &String)| (name.clone(), Origin::new(Path::new(PIPELINE), text));
    let listed = models.chain(config.pipeline_texts.iter().map(pipeline)).collect();
    Ok(Reading { path: path.map(Path::to_owned), config, listed })
}
