//! `pillion serve`: the supervisor's reading of its arguments and configuration.

mod arguments;
mod child;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use pillion_config::{
    Config, FRIGATE_SOCKET, FrigateAddress, Port, Settings, has_extension, is_builtin,
};
use pillion_models::Origin;
use pillion_protocol::{PIPELINE, socket_path};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};

pub use self::arguments::Arguments;
use super::catalog::{self, Listed};
use crate::observe::start_log;
use crate::supervise::{self, CHILD_VARIABLE, Catalog, Setup};

const DEFAULT_CONFIG: &str = "pillion.toml";

/// Gives the exit status.
pub fn run(arguments: Arguments, socket: Option<PathBuf>) -> anyhow::Result<i32> {
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        return child::run(&arguments);
    }
    let activated = supervise::take_socket().context("socket activation")?;
    let Arguments { paths, config, metrics, http, grpc, frigate, log_format, trace, .. } =
        arguments;
    if let Some(toml) = paths.iter().find(|path| has_extension(path, "toml")) {
        bail!("{toml:?} is not a model; pass a configuration with --config");
    }
    let is_named = config.is_some();
    // A file that has gone missing since must not read as a configuration with nothing in it.
    let config = config.or(Some(PathBuf::from(DEFAULT_CONFIG)).filter(|path| path.exists()));
    let catalog = read(config.as_deref(), is_named, &paths)?;
    start_log(log_format.or(catalog.config.log_format).unwrap_or_default());
    // Each client takes a descriptor, and the usual soft limit is 1,024.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    let read_again = move || {
        let found = Some(Path::new(DEFAULT_CONFIG)).filter(|path| path.exists());
        let catalog = read(config.as_deref().or(found), is_named, &paths)?;
        let files = catalog.listed.values().filter(|origin| origin.listing.is_none());
        for path in files.map(Origin::path).filter(|path| !is_builtin(path)) {
            path.metadata().with_context(|| format!("cannot read {path:?}"))?;
        }
        Ok(catalog)
    };
    let frigate = match (frigate, catalog.config.frigate.address.clone()) {
        (Some(None), None) => Some(frigates_default()?),
        (asked, configured) => asked.flatten().or(configured),
    };
    let (frigate_socket, frigate_port) = match frigate {
        Some(FrigateAddress::Ipc(path)) => (Some(path), None),
        Some(FrigateAddress::Tcp(address)) => (None, Some(address)),
        None => (None, None),
    };
    let ports = [
        (Port::Metrics, metrics.or(catalog.config.metrics)),
        (Port::Http, http.or(catalog.config.gateway.http).map(|address| address.0)),
        (Port::Grpc, grpc.or(catalog.config.gateway.grpc).map(|address| address.0)),
        (Port::Frigate, frigate_port),
    ];
    let setup = Setup {
        socket: socket_path::chosen(socket.as_deref()).or(catalog.config.socket.clone()),
        activated,
        frigate_socket,
        ports: ports.into_iter().filter_map(|(port, address)| Some((port, address?))).collect(),
        trace,
        read_again: Box::new(read_again),
    };
    supervise::run(setup, catalog)
}

/// Its folder lies in /tmp, where anyone may have made it, and could then take the socket's place.
fn frigates_default() -> anyhow::Result<FrigateAddress> {
    let path = Path::new(FRIGATE_SOCKET);
    let folder = path.parent().and_then(|folder| folder.symlink_metadata().ok());
    if folder.is_some_and(|folder| ![0, geteuid().as_raw()].contains(&folder.uid())) {
        bail!(
            "the folder of {path:?} belongs to another user; if that is Frigate's, give \
             `--frigate ipc://{FRIGATE_SOCKET}`"
        );
    }
    Ok(FrigateAddress::Ipc(path.into()))
}

fn read(path: Option<&Path>, is_named: bool, paths: &[PathBuf]) -> anyhow::Result<Catalog> {
    let read = if is_named { Config::read } else { Config::read_if_own };
    let config = path.map(read).transpose()?.unwrap_or_default();
    let origin = |(name, Listed { path, settings, listing })| {
        (name, Origin { listing, ..Origin::new(&path, &settings.text) })
    };
    let models = catalog::list(paths, &config, &Settings::default())?.into_iter().map(origin);
    let pipeline =
        |(name, text): (&String, &String)| (name.clone(), Origin::new(Path::new(PIPELINE), text));
    let listed = models.chain(config.pipeline_texts.iter().map(pipeline)).collect();
    Ok(Catalog { path: path.map(Path::to_owned), config, listed })
}
