//! Reads the model repositories of Triton and of AMD Inference Server into loads of our own, and
//! has the messages of their formats.
//!
//! It reads folders and text. It loads no model and serves nothing.

mod amd;
mod card;
mod ensemble;
mod fields;
mod folders;
mod listing;
mod misnamed;
mod platform;
pub mod ports;
pub mod proto;
#[cfg(test)]
mod tests;
mod triton;
mod tuning;
mod warmup;
mod worker;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pillion_config::{Config, Settings, has_extension};
use pillion_protocol::PIPELINE;

pub use self::card::Card;
pub use self::folders::{is_repository, model_folders};
pub use self::listing::{Dialect, Listing};
pub use self::misnamed::is_tritons_config;
pub use self::triton::judge;
pub use self::warmup::samples;
pub use self::worker::{Value, Worker};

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

/// All that one model's folder serves. It never fails: an entry has the reasons why it is refused.
pub fn read_model(folder: &Path, scope: Scope) -> Vec<Entry> {
    let folder = folders::innermost(folder);
    let (file, mut listing) = (folders::config_file(&folder), Listing::of_folder(&folder));
    misnamed::judge(&mut listing, file.as_deref());
    read_file(listing, file.as_deref(), scope)
}

/// With `file` as the folder's configuration, whatever it is called.
pub fn read_config(folder: &Path, file: &Path, scope: Scope) -> Vec<Entry> {
    read_file(Listing::of_folder(folder), Some(file), scope)
}

fn read_file(listing: Listing, file: Option<&Path>, scope: Scope) -> Vec<Entry> {
    let is_toml = file.is_some_and(|file| has_extension(file, "toml"));
    match file.map(folders::read_text).transpose() {
        Ok(text) => read_text(listing, &text.unwrap_or_default(), is_toml, scope),
        Err(reason) => vec![listing.refused(reason)],
    }
}

pub fn read_text(listing: Listing, text: &str, is_toml: bool, scope: Scope) -> Vec<Entry> {
    let amd = if is_toml { Some(amd::parse_toml(text)) } else { amd::parse_text(text).map(Ok) };
    let read = match amd {
        Some(models) => models.map(|models| amd::read(&listing, &models, scope)),
        None => triton::parse(text).map(|config| triton::read(&listing, config, scope)),
    };
    read.unwrap_or_else(|reason| vec![listing.refused(reason)])
}

impl Entry {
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
