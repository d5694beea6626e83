//! Reads the model repositories of Triton and of AMD Inference Server into loads of our own, and
//! has the messages of their formats.
//!
//! It reads folders and text. It loads no model and serves nothing. It is apart from `kserve` because
//! `models` runs these models' warm-ups, reshapes and `model.py`.

mod amd;
mod defaults;
mod ensemble;
mod entry;
mod fields;
mod folders;
mod listing;
mod metadata;
mod misnamed;
mod platform;
pub mod ports;
pub mod proto;
pub mod sequences;
#[cfg(test)]
mod tests;
mod triton;
mod tuning;
mod warmup;
mod worker;

use std::path::Path;

use pillion_config::has_extension;

pub use self::defaults::with_defaults;
pub use self::entry::{Entry, Scope};
pub use self::folders::{is_repository, model_folders};
pub use self::listing::{Dialect, Labels, Listing};
pub use self::metadata::Metadata;
pub use self::misnamed::is_tritons_config;
pub use self::triton::validate;
pub use self::warmup::samples;
pub use self::worker::Worker;

/// All that one model's folder serves. It never fails: an entry has the reasons why it is refused.
pub fn read_model(folder: &Path, scope: Scope) -> Vec<Entry> {
    let folder = folders::innermost(folder);
    let (file, mut listing) = (folders::config_file(&folder), Listing::of_folder(&folder));
    misnamed::validate(&mut listing, file.as_deref());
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
        Err(reason) => vec![Entry::refused(listing, reason)],
    }
}

pub fn read_text(listing: Listing, text: &str, is_toml: bool, scope: Scope) -> Vec<Entry> {
    let amd = if is_toml { Some(amd::parse_toml(text)) } else { amd::parse_text(text).map(Ok) };
    let read = match amd {
        Some(models) => models.map(|models| amd::read(&listing, &models, scope)),
        None => triton::parse(text).map(|config| triton::read(&listing, config, scope)),
    };
    read.unwrap_or_else(|reason| vec![Entry::refused(listing, reason)])
}
