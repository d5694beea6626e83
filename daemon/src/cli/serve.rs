use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::bail;
use bytesize::ByteSize;
use pillion_memory::device::Service;
use pillion_protocol::socket_path;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use super::catalog::{self, Listed};
use super::place::PlaceFlags;
use crate::config::{Config, Settings};
use crate::connection::{Listener, Server};
use crate::engine::{self, Choice};
use crate::execute::Watchlist;
use crate::gpus;
use crate::models::{Models, Order};

const DEFAULT_CONFIG: &str = "pillion.toml";
const PINNED_MEMORY: ByteSize = ByteSize::gib(4);
const TIME_TO_DRAIN: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Arguments {
    /// A model file (.onnx, .mxr), a folder of them, builtin:identity or builtin:noop
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The configuration [default: ./pillion.toml, if it exists]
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

pub fn run(arguments: Arguments, socket: Option<PathBuf>) -> anyhow::Result<()> {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    if let Some(toml) = arguments.paths.iter().find(|path| catalog::has_extension(path, "toml")) {
        bail!("{toml:?} is not a model; pass a configuration with --config");
    }
    let config_path = arguments
        .config
        .as_deref()
        .or(Some(Path::new(DEFAULT_CONFIG)).filter(|path| path.exists()));
    let config = config_path.map(Config::read).transpose()?.unwrap_or_default();
    let listed = catalog::list(&arguments.paths, &config, &Settings::default())?;
    let engine = arguments.engine.or(config.engine).unwrap_or_default();
    let cache = arguments.place.apply(&config);
    let pin_limit = config.pinned_memory.unwrap_or(PINNED_MEMORY).0 as usize;
    Service { pin_limit, pins_named: config.pin_named, on_fault: gpus::end_after_fault }.install();
    // GPUs that were asked for by name must be there.
    if engine != Choice::Auto || gpus::are_selected() {
        engine.gpus()?;
    }
    if let Some(threads) =
        arguments.threads.map(usize::from).or(config.threads.map(|count| count.0))
    {
        engine::set_threads(threads);
    }
    // Each client takes a descriptor, and the usual soft limit is 1,024.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut told_to_stop = async || {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        };
        let listener = Listener::bind(socket_path::chosen(socket.as_deref()).or(config.socket))?;
        tracing::info!(socket = ?listener.path(), config = config_path.map(tracing::field::debug), "listening");
        let reader = Watchlist::start_reader()?;
        let models = Models::new(engine, cache, reader.clone())?;
        for (name, Listed { path, settings }) in listed {
            let listener = Box::new(|_: crate::models::Event<'_>| ());
            let order = Order { name: Some(name), path: path.clone(), file: None, settings, is_from_start: true, listener };
            if let Err(error) = models.load(order) {
                tracing::error!(?path, "cannot load: {}", error.message());
            }
        }

        let server = Server::new(models, reader);
        tokio::select! {
            () = server.accept(&listener) => {}
            () = told_to_stop() => {}
            () = server.until_idle_for(arguments.idle_exit.unwrap_or(Duration::MAX)) => {
                tracing::info!("no client has come for the time of --idle-exit");
            }
        }
        // A successor can take the path while this one finishes.
        drop(listener);
        tracing::info!("stopping once the accepted requests are answered");
        tokio::select! {
            () = server.drain() => Ok(()),
            () = told_to_stop() => bail!("stopped by a second signal, with requests unanswered"),
            () = tokio::time::sleep(TIME_TO_DRAIN) => {
                bail!("stopped after {} s, with requests unanswered", TIME_TO_DRAIN.as_secs())
            }
        }
    })
    // Dropping the runtime would wait for engines that may never finish.
    .inspect_err(|_| std::mem::forget(runtime))
}
