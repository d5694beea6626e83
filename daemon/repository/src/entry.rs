//! What a repository or a worker asks the daemon to load.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pillion_config::{Config, Settings};
use pillion_protocol::PIPELINE;

use super::listing::{Dialect, Listing};
use super::worker::{self, Worker};

/// What one name is loaded from.
#[derive(Debug, PartialEq)]
pub struct Entry {
    pub name: String,
    pub path: PathBuf,
    /// A model's settings, or a pipeline's definition.
    pub table: toml::Table,
    pub listing: Listing,
}

/// Which of a model's files are looked at.
#[derive(Clone, Copy, Default)]
pub struct Scope {
    /// Only its configuration, at that.
    pub is_config_only: bool,
    /// Of AMD's, in place of the default one.
    pub version: Option<u64>,
}

impl Entry {
    /// Under the listing's plain name.
    pub(super) fn new(listing: Listing, path: PathBuf, table: toml::Table) -> Self {
        Self { name: listing.name.clone(), path, table, listing }
    }

    pub(super) fn refused(mut listing: Listing, reason: String) -> Self {
        listing.refuse(reason);
        let folder = listing.folder().to_owned();
        Self::new(listing, folder, toml::Table::new())
    }

    pub fn of_worker(worker: Worker, endpoint: &str) -> Self {
        let (path, table) = (worker.file(), worker.settings());
        let (name, dialect, worker) = (endpoint.into(), Dialect::Amd, Some(worker));
        let mut listing = Listing { name, version: 1, dialect, worker, ..Listing::default() };
        listing.config.platform = worker::MIGRAPHX.into();
        Self::new(listing, path, table)
    }

    pub fn is_pipeline(&self) -> bool {
        self.path == Path::new(PIPELINE)
    }

    /// The models that it uses, if it is a pipeline.
    pub fn steps(&self) -> impl Iterator<Item = &str> {
        let steps = self.table.get("steps").and_then(toml::Value::as_table).into_iter().flatten();
        steps.filter_map(|(_, step)| step.get("model")?.as_str())
    }

    /// The table of its name in `pillion.toml` wins over what the repository says.
    pub fn settings(mut self, config: &Config) -> (Settings, Arc<Listing>) {
        let own = config.models.get(&*self.name).or(config.models.get(&*self.listing.name));
        let is_on_an_engine = !self.is_pipeline() && !self.listing.is_python();
        match own.map(|own| own.text.parse::<toml::Table>().unwrap_or_default()) {
            Some(own) if is_on_an_engine => self.table.extend(own),
            Some(_) => {
                self.listing.warn("its table in pillion.toml is ignored, as no engine runs it")
            }
            None => {}
        }
        self.size_cache(config.response_cache.map_or(0, |size| size.0));
        let text = self.table.to_string();
        let settings =
            if is_on_an_engine { Settings::parse(&text) } else { Ok(Settings::default()) };
        let settings = settings.inspect_err(|error| self.listing.refuse(error.message()));
        (Settings { text, ..settings.unwrap_or_default() }, Arc::new(self.listing))
    }

    /// As in Triton, a model's `response_cache` counts only if the server has one too.
    fn size_cache(&mut self, bytes: u64) {
        if self.listing.is_python() {
            self.listing.cache_bytes = bytes;
        }
        let is_enabled = self.listing.config.response_cache.is_some_and(|cache| cache.enable);
        match bytes {
            _ if !is_enabled || self.table.contains_key("cache") => {}
            0 => self.listing.warn(
                "`response_cache` is off, as in Triton without `--cache-config`; set \
                 `response_cache = \"64 MiB\"` in pillion.toml",
            ),
            _ => _ = self.table.insert("cache".into(), format!("{bytes} B").into()),
        }
    }
}
