//! Where a model came from, which is all that it takes to load it again.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pillion_engine::{ModelFile, WEIGHTS_BYTES};
use pillion_protocol::{Error, PIPELINE, Result, error};
use pillion_tensor::signature::fingerprint;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::trial::Findings;
use crate::access::{Credentials, Mode, open_as};
use crate::backends::{Kind, Source};
use crate::config::is_builtin;
use crate::repository::Listing;

#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    pub path: OsString,
    /// Read in place of `path`.
    #[serde(skip)]
    pub file: Option<Arc<File>>,
    /// As TOML.
    pub settings: String,
    /// `None` for the daemon itself.
    pub loader: Option<Credentials>,
    /// Its loader gave no name, so the one that it has says nothing of what it is.
    pub is_unnamed: bool,
    pub known: Option<Known>,
    /// Present for a model of a repository, or a worker.
    pub listing: Option<Arc<Listing>>,
}

/// The outcome of its trial, which holds while its content and engine stay the same.
#[derive(Clone, Serialize, Deserialize)]
pub struct Known {
    pub(super) digest: [u8; 32],
    pub(super) kind: Kind,
    pub(super) findings: Findings,
}

impl Origin {
    pub fn new(path: &Path, settings: &str) -> Self {
        Self {
            path: path.into(),
            file: None,
            settings: settings.into(),
            loader: None,
            is_unnamed: false,
            known: None,
            listing: None,
        }
    }

    /// After it has come from another process, with its file's descriptor beside it.
    pub fn with_file(self, file: Option<OwnedFd>) -> Self {
        Self { file: file.map(|file| Arc::new(file.into())), ..self }
    }

    pub fn path(&self) -> &Path {
        Path::new(&self.path)
    }

    pub fn is_pipeline(&self) -> bool {
        self.path == PIPELINE
    }

    /// Present once it has been served.
    pub fn fingerprint(&self) -> Option<u64> {
        self.known.as_ref().map(|known| fingerprint(&known.digest))
    }

    /// With the folder that must live as long as the source, if there is one. It is made in `scratch`.
    pub(super) fn read(&self, scratch: &Path) -> Result<(Source, Option<TempDir>)> {
        let file = self.file.as_deref().map(File::try_clone).transpose();
        let file =
            file.map_err(|cause| error!(Overloaded, "cannot keep the model's file: {cause}"))?;
        match self.loader.as_ref().filter(|loader| !loader.is_at_home() && !is_builtin(self.path()))
        {
            Some(stranger) => read_for(stranger, self.path(), file, scratch),
            None => Ok((Source::read(self.path(), file)?, None)),
        }
    }
}

/// Engines open files beside a model by name, at any time and with the daemon's rights. So a
/// stranger's model is given a folder of its own, with copies of what the stranger could read.
fn read_for(
    stranger: &Credentials,
    path: &Path,
    file: Option<File>,
    scratch: &Path,
) -> Result<(Source, Option<TempDir>)> {
    let open = |path: &Path| open_as(stranger, &path.canonicalize().ok()?, Mode::Read);
    let file = file
        .or_else(|| stranger.shares_mounts.then(|| open(path))?)
        .ok_or_else(|| refusal(stranger, path))?;
    let name = path.file_name().ok_or_else(|| error!(InvalidRequest, "{path:?} names no file"))?;
    // No such folder can exist.
    let model = ModelFile::read(&Path::new("/dev/null").join(name), file)?;
    let weights = if model.is_mxr() {
        Default::default()
    } else {
        pillion_onnx::read(model.bytes.clone())?.external.files
    };
    if weights.is_empty() {
        return Ok((Source::of(model)?, None));
    }

    let folder = path.parent().unwrap_or(path);
    let shared = shared_folder(stranger, folder, &model);
    let private = private_folder(scratch).map_err(no_copy)?;
    for relative in weights.into_keys() {
        let wanted = folder.join(&relative);
        let is_in_sight = |real: &PathBuf| {
            stranger.shares_mounts || shared.as_ref().is_some_and(|shared| real.starts_with(shared))
        };
        let source = wanted
            .canonicalize()
            .ok()
            .filter(is_in_sight)
            .and_then(|real| open_as(stranger, &real, Mode::Read));
        let (source, copy) =
            (source.ok_or_else(|| refusal(stranger, &wanted))?, private.path().join(relative));
        fs::create_dir_all(copy.parent().unwrap_or(private.path())).map_err(no_copy)?;
        File::create(copy)
            .and_then(|mut copy| io::copy(&mut source.take(WEIGHTS_BYTES), &mut copy))
            .map_err(no_copy)?;
    }
    let copy = private.path().join(name);
    fs::write(&copy, &model.bytes).map_err(no_copy)?;
    Ok((Source::read(&copy, None)?, Some(private)))
}

/// The folder's real path, if the very file that the stranger sent lies there: then both see it.
fn shared_folder(stranger: &Credentials, folder: &Path, model: &ModelFile) -> Option<PathBuf> {
    let identity = |file: &File| file.metadata().ok().map(|file| (file.dev(), file.ino()));
    let real = folder.canonicalize().ok()?;
    let there = open_as(stranger, &real.join(model.path.file_name()?), Mode::Read)?;
    (identity(&there)? == identity(&model.file)?).then_some(real)
}

fn private_folder(scratch: &Path) -> io::Result<TempDir> {
    let _ = DirBuilder::new().mode(0o700).create(scratch);
    let found = fs::symlink_metadata(scratch)?;
    if !found.is_dir() || found.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other(format!("{scratch:?} is not the daemon's")));
    }
    TempDir::new_in(scratch)
}

fn refusal(stranger: &Credentials, path: &Path) -> Error {
    error!(
        PermissionDenied,
        "the daemon does not open {path:?} for user {}: that user must be able to read it, and from \
         another container it must lie in the model's folder, which is mounted at the same path",
        stranger.uid
    )
}

fn no_copy(cause: io::Error) -> Error {
    error!(Overloaded, "cannot copy the model's weights: {cause}; give the daemon room in TMPDIR")
}
