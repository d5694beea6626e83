//! Notices a model's files changing between their readers: the loader, its child and the engines.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use pillion_engine::{ModelFile, hash_file};
use pillion_protocol::{Result, fail};

use super::source::Source;

pub struct FileHashes(Vec<(PathBuf, Arc<File>, blake3::Hash)>);

impl FileHashes {
    /// `source` has not been rewritten.
    pub fn new(source: Source) -> Self {
        let twin = source.onnx().filter(|_| source.facts().is_none()).map(|twin| &twin.file);
        let hash = |it: &ModelFile| (it.path.clone(), it.file.clone(), blake3::hash(&it.bytes));
        Self(source.file().into_iter().chain(twin).map(hash).collect())
    }

    /// `source` is what is served, and had `digest` when it was read.
    pub fn confirm(&self, source: &Source, digest: blake3::Hash) -> Result<()> {
        let has_new_weights = source.has_external_weights() && source.digest().ok() != Some(digest);
        for (path, file, hash) in &self.0 {
            if has_new_weights || hash_file(file).ok() != Some(*hash) {
                fail!(
                    ModelError,
                    "{path:?} or its weights changed on disk during the load; load it again once \
                     they are written"
                );
            }
        }
        Ok(())
    }
}
