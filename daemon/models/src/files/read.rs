//! Reads a model for someone who may not read all that the daemon can.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use pillion_access::{Credentials, Mode, open_as};
use pillion_engine::ModelFile;
use pillion_protocol::{Error, Result, error};
use pillion_repository::Worker;

use super::private_folder::PrivateFolder;
use super::source::Source;

/// With the folder that must live as long as the source, if there is one.
pub type Read = Result<(Source, Option<PrivateFolder>)>;

/// Engines open files beside a model by name, at any time and with the daemon's rights. So another
/// user's model is given a folder of its own, with copies of what that user could read.
pub fn as_user(user: &Credentials, path: &Path, file: Option<File>, scratch: &Path) -> Read {
    let open = |path: &Path| open_as(user, &path.canonicalize().ok()?, Mode::Read);
    let file = file
        .or_else(|| user.shares_mounts.then(|| open(path))?)
        .ok_or_else(|| refusal(user, path))?;
    let folder = path.parent().unwrap_or(path);
    let shared = shared_folder(user, path, &file);
    let is_in_sight = |real: &PathBuf| {
        user.shares_mounts || shared.as_ref().is_some_and(|shared| real.starts_with(shared))
    };
    in_isolation(path, file, scratch, &|relative| {
        let wanted = folder.join(relative);
        let real = wanted.canonicalize().ok().filter(is_in_sight);
        let source = real.and_then(|real| open_as(user, &real, Mode::Read));
        source.ok_or_else(|| refusal(user, &wanted))
    })
}

/// Whoever calls the gateway may read only the worker's folders.
pub fn as_worker(worker: &Worker, path: &Path, file: Option<File>, scratch: &Path) -> Read {
    let beside = |relative: &Path| worker.open(&path.with_file_name(relative));
    let read = |path: &Path, file: Option<File>| {
        in_isolation(path, file.map_or_else(|| worker.open(path), Ok)?, scratch, &beside)
    };
    let (source, folder) = read(path, file)?;
    let Source::Mxr { mxr, .. } = source else { return Ok((source, folder)) };
    Ok(match Source::twins(path).find_map(|twin| read(&twin, None).ok()) {
        Some((Source::Onnx(twin), folder)) => (Source::Mxr { mxr, twin: Some(twin) }, folder),
        _ => (Source::Mxr { mxr, twin: None }, None),
    })
}

/// Reads `file`, and beside it only the weights that `open` gives for their relative paths.
fn in_isolation(
    path: &Path,
    file: File,
    scratch: &Path,
    open: &dyn Fn(&Path) -> Result<File>,
) -> Read {
    let name = path.file_name().ok_or_else(|| error!(InvalidRequest, "{path:?} names no file"))?;
    // No such folder can exist.
    let model = ModelFile::read(&Path::new("/dev/null").join(name), file)?;
    if model.is_mxr() {
        return Ok((Source::of(model)?, None));
    }
    let weights = pillion_onnx::read(model.bytes.clone())?.external.files;
    if weights.is_empty() {
        return Ok((Source::of(model)?, None));
    }
    let private = PrivateFolder::new(scratch)?;
    for relative in weights.into_keys() {
        private.add(&relative, open(&relative)?)?;
    }
    Ok((private.add_model(&model)?, Some(private)))
}

/// The folder's real path, if the very file that the user sent lies there: then both see it.
fn shared_folder(user: &Credentials, path: &Path, file: &File) -> Option<PathBuf> {
    let identity = |file: &File| file.metadata().ok().map(|file| (file.dev(), file.ino()));
    let real = path.parent()?.canonicalize().ok()?;
    let there = open_as(user, &real.join(path.file_name()?), Mode::Read)?;
    (identity(&there)? == identity(file)?).then_some(real)
}

fn refusal(user: &Credentials, path: &Path) -> Error {
    error!(
        PermissionDenied,
        "the daemon does not open {path:?} for user {}: that user must be able to read it, and from \
         another container it must lie in the model's folder, which is mounted at the same path",
        user.uid
    )
}
