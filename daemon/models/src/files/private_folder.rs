//! Keeps a change on disk from reaching an engine that goes back to a model's files.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use pillion_engine::{ModelFile, OnnxModel, WEIGHTS_BYTES};
use pillion_protocol::{Error, Result, error};
use tempfile::TempDir;

use super::source::Source;

/// Copies of a model's files that only the daemon can change. They go when this is dropped.
pub struct PrivateFolder(TempDir);

impl PrivateFolder {
    pub fn new(scratch: &Path) -> Result<Self> {
        let _ = DirBuilder::new().mode(0o700).create(scratch);
        let found = fs::symlink_metadata(scratch).map_err(no_copy)?;
        if !found.is_dir() || found.uid() != rustix::process::geteuid().as_raw() {
            return Err(no_copy(io::Error::other(format!("{scratch:?} is not the daemon's"))));
        }
        TempDir::new_in(scratch).map(Self).map_err(no_copy)
    }

    pub fn add(&self, relative: &Path, weights: File) -> Result<()> {
        let copy = self.0.path().join(relative);
        fs::create_dir_all(copy.parent().unwrap_or(self.0.path()))
            .and_then(|()| File::create(copy))
            .and_then(|mut copy| io::copy(&mut weights.take(WEIGHTS_BYTES), &mut copy))
            .map(drop)
            .map_err(no_copy)
    }

    /// Follows its weights.
    pub fn add_model(&self, model: &ModelFile) -> Result<Source> {
        let copy = self.0.path().join(model.path.file_name().unwrap_or_default());
        fs::write(&copy, &model.bytes).map_err(no_copy)?;
        Source::read(&copy, None)
    }

    pub fn copy(&self, model: &OnnxModel) -> Result<Source> {
        for (relative, opened) in model.facts.external.files.keys().zip(model.external_files()) {
            self.add(relative, opened?.1)?;
        }
        let Some(edits) = model.edits() else { return self.add_model(&model.file) };
        // The sandbox load expects the file's own graph, and edits it.
        let file = model.file.file.try_clone().map_err(no_copy)?;
        self.add_model(&ModelFile::read(&model.file.path, file)?)?.with_edits(edits.clone())
    }
}

fn no_copy(cause: io::Error) -> Error {
    error!(Overloaded, "cannot copy the model's weights: {cause}; give the daemon room in TMPDIR")
}
