//! Where a model came from, which is all that it takes to load it again.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pillion_access::{Credentials, Mode, open_as};
use pillion_config::is_builtin;
use pillion_engine::ModelFile;
use pillion_protocol::{Error, PIPELINE, Result, error, fail};
use pillion_repository::{Listing, Worker};
use serde::{Deserialize, Serialize};

use super::files::PrivateFolder;
use super::sandbox_load::Findings;
use crate::backends::{Kind, Source};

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
    /// Someone asked for it to take its name, as a `load` or `SIGHUP` does and a start does not.
    /// Only then do handles to another model of that name follow.
    pub is_swap: bool,
    /// Present if it has been served before: its files must still have this content.
    pub fingerprint: Option<u64>,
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
            is_swap: true,
            fingerprint: None,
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

    /// Fails unless `found` is the fingerprint that it had.
    pub(super) fn check_content(&self, found: u64) -> Result<()> {
        if self.fingerprint.is_some_and(|loaded| loaded != found) {
            fail!(
                NotFound,
                "{:?} or its weights have changed on disk since it was loaded; load it again to \
                 serve the new content",
                self.path()
            );
        }
        Ok(())
    }

    /// With the open file of `source`, which is this very version whatever is renamed over it later.
    pub(super) fn holding(&self, source: &Source) -> Self {
        let is_whole = source.facts().is_none_or(|facts| facts.external.files.is_empty());
        let read = source.file().filter(|file| is_whole && file.path == self.path());
        Self { file: self.file.clone().or(read.map(|file| file.file.clone())), ..self.clone() }
    }

    /// With the folder that must live as long as the source, if there is one. It is made in `scratch`.
    pub(super) fn read(&self, scratch: &Path) -> Result<(Source, Option<PrivateFolder>)> {
        let file = self.file.as_deref().map(File::try_clone).transpose();
        let file =
            file.map_err(|cause| error!(Overloaded, "cannot keep the model's file: {cause}"))?;
        if let Some(worker) = self.listing.as_ref().and_then(|listing| listing.worker.as_ref()) {
            return read_for_worker(worker, self.path(), file, scratch);
        }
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
) -> Result<(Source, Option<PrivateFolder>)> {
    let open = |path: &Path| open_as(stranger, &path.canonicalize().ok()?, Mode::Read);
    let file = file
        .or_else(|| stranger.shares_mounts.then(|| open(path))?)
        .ok_or_else(|| refusal(stranger, path))?;
    let folder = path.parent().unwrap_or(path);
    let shared = shared_folder(stranger, path, &file);
    let is_in_sight = |real: &PathBuf| {
        stranger.shares_mounts || shared.as_ref().is_some_and(|shared| real.starts_with(shared))
    };
    read_apart(path, file, scratch, &|relative| {
        let wanted = folder.join(relative);
        let real = wanted.canonicalize().ok().filter(is_in_sight);
        let source = real.and_then(|real| open_as(stranger, &real, Mode::Read));
        source.ok_or_else(|| refusal(stranger, &wanted))
    })
}

/// Whoever calls the gateway is a stranger too, and may read only the worker's folders.
fn read_for_worker(
    worker: &Worker,
    path: &Path,
    file: Option<File>,
    scratch: &Path,
) -> Result<(Source, Option<PrivateFolder>)> {
    let beside = |relative: &Path| worker.open(&path.with_file_name(relative));
    let read = |path: &Path, file: Option<File>| {
        read_apart(path, file.map_or_else(|| worker.open(path), Ok)?, scratch, &beside)
    };
    match read(path, file)? {
        (Source::Mxr { mxr, .. }, _) => {
            Ok(match Source::twins(path).find_map(|twin| read(&twin, None).ok()) {
                Some((Source::Onnx(twin), folder)) => {
                    (Source::Mxr { mxr, twin: Some(twin) }, folder)
                }
                _ => (Source::Mxr { mxr, twin: None }, None),
            })
        }
        onnx => Ok(onnx),
    }
}

/// Reads `file`, and beside it only the weights that `open` gives for their relative paths.
fn read_apart(
    path: &Path,
    file: File,
    scratch: &Path,
    open: &dyn Fn(&Path) -> Result<File>,
) -> Result<(Source, Option<PrivateFolder>)> {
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

    let private = PrivateFolder::new(scratch)?;
    for relative in weights.into_keys() {
        private.add(&relative, open(&relative)?)?;
    }
    Ok((private.add_model(&model)?, Some(private)))
}

/// The folder's real path, if the very file that the stranger sent lies there: then both see it.
fn shared_folder(stranger: &Credentials, path: &Path, file: &File) -> Option<PathBuf> {
    let identity = |file: &File| file.metadata().ok().map(|file| (file.dev(), file.ino()));
    let real = path.parent()?.canonicalize().ok()?;
    let there = open_as(stranger, &real.join(path.file_name()?), Mode::Read)?;
    (identity(&there)? == identity(file)?).then_some(real)
}

fn refusal(stranger: &Credentials, path: &Path) -> Error {
    error!(
        PermissionDenied,
        "the daemon does not open {path:?} for user {}: that user must be able to read it, and from \
         another container it must lie in the model's folder, which is mounted at the same path",
        stranger.uid
    )
}
