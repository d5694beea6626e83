//! Compiled programs on disk, as `v1/KEY.CHECKSUM.mxr`. Each is a plain MIGraphX file, and there is
//! no index, so daemons can share the folder and a copy of it works.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use pillion_engine::ModelFile;

const FORMAT: &str = "v1";
const DEFAULT_SIZE: ByteSize = ByteSize::gib(20);
const DRAFT: &str = ".draft-";
/// A draft this old has lost its writer.
const ABANDONED: Duration = Duration::from_secs(60 * 60);

#[derive(Clone)]
pub struct Cache {
    /// `None` for a user with no home.
    folder: Option<PathBuf>,
    size: ByteSize,
}

impl Cache {
    pub fn new(folder: Option<PathBuf>, size: Option<ByteSize>) -> Self {
        let variable =
            |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let users =
            || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let folder = folder
            .or_else(|| variable("PILLION_CACHE_DIR"))
            .or_else(|| Some(users()?.join("pillion")));
        Self { folder, size: size.unwrap_or(DEFAULT_SIZE) }
    }

    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// An entry that is damaged counts as missing, and is removed.
    pub fn find(&self, key: &str) -> Option<ModelFile> {
        self.entries(key).find_map(|path| {
            let file = File::open(&path)
                .inspect_err(|cause| {
                    tracing::warn!(path = &*path.to_string_lossy(), "cannot read: {cause}")
                })
                .ok()?;
            // For `trim`. It fails in a read-only cache, which is never trimmed.
            let _ = file.set_modified(SystemTime::now());
            let file = ModelFile::read(&path, file)
                .ok()
                .filter(|file| path.ends_with(name(key, &file.bytes)));
            if file.is_none() {
                tracing::warn!(
                    path = &*path.to_string_lossy(),
                    "a compiled program is damaged, and will be rebuilt"
                );
                let _ = fs::remove_file(&path);
            }
            file
        })
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries(key).next().is_some()
    }

    pub fn forget(&self, key: &str) {
        self.entries(key).for_each(|path| _ = fs::remove_file(path));
    }

    pub fn store(&self, key: &str, program: &[u8]) -> io::Result<()> {
        let folder = self.prepare()?;
        let Some(room) = self.size.0.checked_sub(program.len() as u64) else {
            let size = ByteSize(program.len() as u64);
            return Err(io::Error::other(format!(
                "it has {size}, and `cache_size` is {}",
                self.size
            )));
        };
        trim(&folder, room)?;
        let mut draft = tempfile::Builder::new().prefix(DRAFT).tempfile_in(&folder)?;
        draft.write_all(program)?;
        // The daemon that reads it may be another user.
        draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
        draft.as_file().sync_all()?;
        draft.persist(folder.join(name(key, program)))?;
        Ok(())
    }

    /// Fails if nothing could be stored.
    pub fn check_writable(&self) -> io::Result<()> {
        tempfile::tempfile_in(self.prepare()?).map(drop)
    }

    fn prepare(&self) -> io::Result<PathBuf> {
        let folder = self
            .folder()
            .ok_or_else(|| io::Error::other("no cache folder is set; give --cache-dir"))?;
        fs::create_dir_all(folder.join(FORMAT)).map(|()| folder.join(FORMAT))
    }

    fn entries(&self, key: &str) -> impl Iterator<Item = PathBuf> {
        let entries = self.folder().and_then(|folder| folder.join(FORMAT).read_dir().ok());
        let entries = entries.into_iter().flatten().flatten();
        entries
            .filter(move |entry| entry.file_name().to_string_lossy().starts_with(key))
            .map(|entry| entry.path())
    }
}

fn name(key: &str, program: &[u8]) -> String {
    format!("{key}.{}.mxr", &blake3::hash(program).to_hex()[..32])
}

/// Removes the least recently used entries until the rest take at most `room` bytes.
fn trim(folder: &Path, room: u64) -> io::Result<()> {
    let mut entries = Vec::new();
    for entry in folder.read_dir()?.flatten() {
        let Ok(metadata) = entry.metadata() else { continue };
        let (name, used) = (entry.file_name().to_string_lossy().into_owned(), metadata.modified()?);
        if name.ends_with(".mxr") {
            entries.push((used, metadata.len(), entry.path()));
        } else if name.starts_with(DRAFT) && used.elapsed().is_ok_and(|age| age > ABANDONED) {
            let _ = fs::remove_file(entry.path());
        }
    }
    entries.sort();
    let mut total = 0;
    for (_, len, path) in entries.into_iter().rev() {
        total += len;
        if total > room {
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_entries_make_room() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(Some(folder.path().into()), Some(ByteSize(30)));
        for (age, key) in [(30, "a"), (20, "b"), (10, "c")] {
            cache.store(key, &[1; 10]).unwrap();
            let file = File::open(cache.entries(key).next().unwrap()).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
        }
        assert!(cache.find("a").is_some());
        cache.store("d", &[2; 10]).unwrap();
        assert_eq!(
            ["a", "b", "c", "d"].map(|key| cache.find(key).is_some()),
            [true, false, true, true]
        );
        assert!(cache.store("e", &[3; 31]).unwrap_err().to_string().contains("cache_size"));
        assert!(cache.find("a").is_some());
    }

    #[test]
    fn an_entry_of_the_first_format_is_found() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("v1")).unwrap();
        fs::write(folder.path().join("v1/key.6437b3ac38465133ffb63b75273a8db5.mxr"), "abc")
            .unwrap();
        assert_eq!(Cache::new(Some(folder.path().into()), None).find("key").unwrap().bytes, "abc");
    }
}
