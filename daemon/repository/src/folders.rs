//! Finds the models, versions and files of a repository.

use std::path::{Component, Path, PathBuf};

use itertools::Itertools;
use pillion_config::{FILE_BYTES, diagnose, has_extension};

/// Whether it holds models' folders, or is one.
pub fn is_repository(path: &Path) -> bool {
    is_model(path) || children(path).iter().any(|child| is_model(child))
}

pub fn model_folders(repository: &Path) -> Vec<PathBuf> {
    let folders: Vec<_> = children(repository).into_iter().filter(|it| it.is_dir()).collect();
    // A model's own subfolders can look like anything.
    let is_one = repository.join("config.pbtxt").exists() || !folders.iter().any(|it| is_model(it));
    if is_one && is_model(repository) { vec![repository.to_owned()] } else { folders }
}

fn is_model(folder: &Path) -> bool {
    let folder = innermost(folder);
    let is_named = |name| folder.join(name).is_file();
    is_named("config.pbtxt") || is_named("config.toml") || !versions(&folder).is_empty()
}

/// AMD's may lie in a second folder of the same name.
pub(super) fn innermost(folder: &Path) -> PathBuf {
    let inner = folder.join(folder.file_name().unwrap_or_default());
    let is_nested = config_file(folder).is_none() && config_file(&inner).is_some();
    if is_nested { inner } else { folder.to_owned() }
}

pub(super) fn config_file(folder: &Path) -> Option<PathBuf> {
    let usual = ["config.toml", "config.pbtxt"].map(|name| folder.join(name));
    let is_foreign =
        |file: &Path| file.ends_with("pillion.toml") || file.ends_with("pyproject.toml");
    let others = children(folder).into_iter();
    let others = others.filter(|file| has_extension(file, "toml") && !is_foreign(file));
    usual.into_iter().chain(others).find(|file| file.is_file())
}

/// In rising order. As in Triton, a number with a leading zero is none.
pub(super) fn versions(folder: &Path) -> Vec<u64> {
    let number = |path: PathBuf| {
        let name = path.file_name()?.to_str()?;
        name.parse().ok().filter(|number: &u64| number.to_string() == name && path.is_dir())
    };
    children(folder).into_iter().filter_map(number).sorted().collect()
}

/// Sorted, and without hidden ones.
pub(super) fn children(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let shown = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    shown.map(|entry| entry.path()).sorted().collect()
}

/// A file that a configuration names, which may not lead out of `folder`.
pub(super) fn inside(folder: &Path, name: &str) -> Result<PathBuf, String> {
    let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    let is_inside = Path::new(name).components().all(stays);
    is_inside.then(|| folder.join(name)).ok_or_else(|| format!("{name:?} lies outside {folder:?}"))
}

/// With plain line ends, since a comment would run on past a lone CR.
pub(super) fn read_text(file: &Path) -> Result<String, String> {
    let text = diagnose::read(file, FILE_BYTES).map_err(|cause| format!("{cause:#}"))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
