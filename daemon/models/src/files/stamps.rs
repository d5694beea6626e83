//! Tells whether a model's files are still as they were read, where possible without reading them.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pillion_engine::{ModelFile, hash_file};
use pillion_protocol::{Result, fail};

use super::source::Source;

/// File systems keep coarse times, so a file that has just been written can change and keep them.
const SETTLING: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    inode: (u64, u64),
    len: u64,
    written: (i64, i64),
    /// Renaming it changes this too, and nobody can set it.
    changed: (i64, i64),
}

/// Files with these stamps have the content that was read.
#[derive(Clone, PartialEq)]
pub struct Stamps {
    model: Stamp,
    weights: Vec<(PathBuf, Stamp)>,
}

/// Notices a change between a model's readers: the loader, its children and the engines.
/// A file with no descriptor is one of weights, which they open by name.
pub struct Contents(Vec<(PathBuf, Option<Arc<File>>, Evidence)>);

enum Evidence {
    Stamp(Stamp),
    Hash(blake3::Hash),
}

impl Stamp {
    fn of(it: &Metadata) -> Self {
        let (written, changed) = ((it.mtime(), it.mtime_nsec()), (it.ctime(), it.ctime_nsec()));
        Self { inode: (it.dev(), it.ino()), len: it.len(), written, changed }
    }

    /// `None` unless it was last changed well before `read_at`.
    fn settled(file: &File, read_at: SystemTime) -> Option<Self> {
        let stamp = Self::of(&file.metadata().ok()?);
        let (seconds, nanoseconds) = stamp.changed;
        let changed = Duration::new(seconds.try_into().ok()?, nanoseconds.try_into().ok()?);
        (changed + SETTLING < read_at.duration_since(UNIX_EPOCH).ok()?).then_some(stamp)
    }
}

impl Stamps {
    /// `source` was read and hashed after `read_at`.
    pub fn new(source: &Source, read_at: SystemTime) -> Option<Self> {
        let Source::Onnx(model) = source else { return None };
        let stamp = |(name, opened): (&PathBuf, Result<(_, File)>)| {
            Some((name.clone(), Stamp::settled(&opened.ok()?.1, read_at)?))
        };
        let weights = model.facts.external.files.keys().zip(model.external_files());
        let weights = weights.map(stamp).collect::<Option<_>>()?;
        Some(Self { model: Stamp::settled(&model.file.file, read_at)?, weights })
    }

    /// For a client's descriptor. `folder` is given if the client may read all that lies there.
    pub fn are_those_of(&self, file: &File, folder: Option<&Path>) -> bool {
        let is_same = |(name, stamp): &(PathBuf, Stamp)| {
            let found = folder.and_then(|folder| folder.join(name).metadata().ok());
            found.is_some_and(|it| Stamp::of(&it) == *stamp)
        };
        file.metadata().is_ok_and(|it| Stamp::of(&it) == self.model)
            // A descriptor can be had for a file that its holder cannot read.
            && file.read_exact_at(&mut [0], 0).is_ok()
            && self.weights.iter().all(is_same)
    }
}

impl Contents {
    /// `source` was read after `read_at`, and has been neither rewritten nor hashed.
    pub fn new(source: &Source, read_at: SystemTime) -> Result<Self> {
        let twin = source.onnx().filter(|_| source.facts().is_none()).map(|twin| &twin.file);
        let of_bytes = |ModelFile { path, file, bytes }: &ModelFile| {
            let stamp = Stamp::settled(file, read_at).map(Evidence::Stamp);
            (
                path.clone(),
                Some(file.clone()),
                stamp.unwrap_or_else(|| Evidence::Hash(blake3::hash(bytes))),
            )
        };
        let mut all: Vec<_> = source.file().into_iter().chain(twin).map(of_bytes).collect();
        for opened in
            source.onnx().filter(|_| twin.is_none()).iter().flat_map(|it| it.external_files())
        {
            let (path, file) = opened?;
            let stamp = Stamp::settled(&file, read_at).map(Evidence::Stamp);
            let Some(evidence) = stamp.or_else(|| hash_file(&file).ok().map(Evidence::Hash)) else {
                fail!(ModelError, "cannot read {path:?}");
            };
            all.push((path, None, evidence));
        }
        Ok(Self(all))
    }

    pub fn confirm(&self) -> Result<()> {
        for (path, file, evidence) in &self.0 {
            let is_same = |file: &File| match evidence {
                Evidence::Hash(hash) => hash_file(file).is_ok_and(|now| now == *hash),
                Evidence::Stamp(stamp) => file
                    .metadata()
                    .is_ok_and(|now| Stamp { changed: stamp.changed, ..Stamp::of(&now) } == *stamp),
            };
            let by_name = || File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
            if !file.as_deref().map_or_else(|| by_name().is_ok_and(|it| is_same(&it)), is_same) {
                fail!(
                    ModelError,
                    "{:?} or its weights changed on disk during the load; load it again once they \
                     are written",
                    self.0[0].0
                );
            }
        }
        Ok(())
    }
}
