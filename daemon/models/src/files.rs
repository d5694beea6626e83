//! Keeps a change on disk from reaching a model whose files are read more than once.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pillion_engine::{ModelFile, OnnxModel, WEIGHTS_BYTES};
use pillion_protocol::{Error, Result, error};
use tempfile::TempDir;

use super::Decision;
use crate::backends::Source;

/// Copies of a model's files that only the daemon can change. They go when this is dropped.
pub(super) struct PrivateFolder(TempDir);

/// A model's files as the loader first read them. The trial and the engines read them again.
pub(super) struct FirstReading {
    files: Vec<(PathBuf, Arc<File>, blake3::Hash)>,
    digest: blake3::Hash,
}

impl PrivateFolder {
    pub fn new(scratch: &Path) -> Result<Self> {
        let _ = DirBuilder::new().mode(0o700).create(scratch);
        let found = fs::symlink_metadata(scratch).map_err(no_copy)?;
        if !found.is_dir() || found.uid() != rustix::process::geteuid().as_raw() {
            return Err(no_copy(io::Error::other(format!("{scratch:?} is not the daemon's"))));
        }
        TempDir::new_in(scratch).map(Self).map_err(no_copy)
    }

    /// Moves the decision's source to a copy, if its engine goes back to external weights after the
    /// load: MIGraphX for each compile, and ONNX Runtime by mapping those of nodes and subgraphs.
    pub fn if_needed(decision: &mut Decision, scratch: &Path) -> Result<Option<Self>> {
        let Source::Onnx(model) = &decision.source else { return Ok(None) };
        let external = &model.facts.external;
        if external.files.is_empty() || !(external.has_nested_tensors || decision.is_to_compile()) {
            return Ok(None);
        }
        let folder = Self::new(scratch)?;
        decision.source = folder.copy(model)?;
        Ok(Some(folder))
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

    fn copy(&self, model: &OnnxModel) -> Result<Source> {
        for (relative, opened) in model.facts.external.files.keys().zip(model.external_files()) {
            self.add(relative, opened?.1)?;
        }
        let Some(steps) = model.steps() else { return self.add_model(&model.file) };
        // The trial expects the file's own graph, and puts the steps in front of it.
        let file = model.file.file.try_clone().map_err(no_copy)?;
        self.add_model(&ModelFile::read(&model.file.path, file)?)?.behind(steps.clone())
    }
}

impl FirstReading {
    /// `source` has not been rewritten. `digest` is that of what will be served.
    pub fn new(source: Source, digest: blake3::Hash) -> Self {
        let twin = match &source {
            Source::Mxr { twin, .. } => twin.as_ref().map(|twin| &twin.file),
            _ => None,
        };
        let note = |it: &ModelFile| (it.path.clone(), it.file.clone(), blake3::hash(&it.bytes));
        Self { files: source.file().into_iter().chain(twin).map(note).collect(), digest }
    }

    /// Fails unless all who have read the files since found the same. `source` is what is served.
    pub fn confirm(&self, source: &Source) -> Result<()> {
        let changed = |path: &Path| {
            error!(
                ModelError,
                "{path:?} or its weights changed on disk during the load; load it again once they \
                 are written"
            )
        };
        let has_weights = source.facts().is_some_and(|facts| !facts.external.files.is_empty());
        let have_changed = has_weights && source.digest().ok() != Some(self.digest);
        let mut files = self.files.iter();
        let found = files.find(|(_, file, hash)| {
            have_changed || pillion_engine::hash_file(file).ok() != Some(*hash)
        });
        found.map_or(Ok(()), |(path, ..)| Err(changed(path)))
    }
}

fn no_copy(cause: io::Error) -> Error {
    error!(Overloaded, "cannot copy the model's weights: {cause}; give the daemon room in TMPDIR")
}
