//! Where a model came from, which is all that it takes to load it again.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use pillion_access::Credentials;
use pillion_config::is_builtin;
use pillion_protocol::{PIPELINE, Result, error, fail};
use pillion_repository::Listing;
use serde::{Deserialize, Serialize};

use crate::files::{Source, read};
use crate::inspect::CheckResults;

#[derive(Clone, Default, Serialize, Deserialize)]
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
    /// Only sessions have asked for it, so it goes after the last of them.
    pub is_session: bool,
    /// The fingerprints of earlier models of its name, whose sessions get this one.
    pub stands_for: Vec<u64>,
    /// Someone asked for it to take its name, as a `load` or `SIGHUP` does and a start does not.
    /// Only then do handles to another model of that name follow.
    pub is_swap: bool,
    /// Present if it has been served before: its files must still have this content.
    pub fingerprint: Option<u64>,
    /// What its sandbox load found, which holds while this digest and engine stay the same.
    pub checked: Option<(([u8; 32], String), CheckResults)>,
    /// Present for a model of a repository, or a worker.
    pub listing: Option<Arc<Listing>>,
}

impl Origin {
    pub fn new(path: &Path, settings: &str) -> Self {
        Self { path: path.into(), settings: settings.into(), is_swap: true, ..Self::default() }
    }

    /// After it has come from another process, with its file's descriptor beside it.
    pub fn set_file(&mut self, file: Option<OwnedFd>) {
        self.file = file.map(|file| Arc::new(file.into()));
    }

    pub fn path(&self) -> &Path {
        Path::new(&self.path)
    }

    pub fn is_pipeline(&self) -> bool {
        self.path == PIPELINE
    }

    /// Fails unless `found` is the fingerprint that it had.
    pub(crate) fn check_content(&self, found: u64) -> Result<()> {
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
    pub(crate) fn holding(&self, source: &Source) -> Self {
        let read =
            source.file().filter(|it| !source.has_external_weights() && it.path == self.path());
        Self { file: self.file.clone().or(read.map(|file| file.file.clone())), ..self.clone() }
    }

    /// A folder for copies is made in `scratch`.
    pub(crate) fn read(&self, scratch: &Path) -> read::Read {
        let (path, file) = (self.path(), self.file.as_deref().map(File::try_clone).transpose());
        let file = file.map_err(|it| error!(Overloaded, "cannot keep the model's file: {it}"))?;
        if let Some(worker) = self.listing.as_ref().and_then(|listing| listing.worker.as_ref()) {
            return read::as_worker(worker, path, file, scratch);
        }
        match self.loader.as_ref().filter(|loader| !loader.is_at_home() && !is_builtin(path)) {
            Some(user) => read::as_user(user, path, file, scratch),
            None => Ok((Source::read(path, file)?, None)),
        }
    }
}
