//! Compiled programs on disk, as `v1/KEY.CHECKSUM.mxr`, and their verdicts as `v1/KEY.json`. Each
//! program is a plain MIGraphX file, and there is no index, so daemons can share the folder and a copy
//! of it works. They hold weights, so only their owner may read them.

use std::env;
use std::fs::{self, DirEntry, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use pillion_config::has_extension;
use pillion_engine::ModelFile;

const FORMAT: &str = "v1";
const DEFAULT_SIZE: ByteSize = ByteSize::gib(20);
/// Room for several thousand.
const VERDICTS_SIZE: u64 = 2 << 20;
const TEMPORARY: &str = ".draft-";
/// A temporary file this old has lost its writer.
const ABANDONED: Duration = Duration::from_secs(60 * 60);

#[derive(Clone)]
pub struct Cache {
    /// `None` for a user with no home.
    folder: Option<PathBuf>,
    size: ByteSize,
}

impl Cache {
    pub fn new(folder: Option<PathBuf>, size: Option<ByteSize>) -> Self {
        let variable = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let users = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let default = || variable("PILLION_CACHE_DIR").or_else(|| Some(users()?.join("pillion")));
        Self { folder: folder.or_else(default), size: size.unwrap_or(DEFAULT_SIZE) }
    }

    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// An entry that is damaged counts as missing, and is removed.
    pub fn find(&self, key: &str) -> Option<ModelFile> {
        self.entries(key).find_map(|path| {
            let shown = &*path.to_string_lossy();
            let warn = |cause: &io::Error| tracing::warn!(path = shown, "cannot read: {cause}");
            let file = File::open(&path).inspect_err(warn).ok()?;
            // For `trim`. It fails in a read-only cache, which is never trimmed.
            let _ = file.set_modified(SystemTime::now());
            let file = ModelFile::read(&path, file).ok();
            if !file.as_ref().is_some_and(|file| path.ends_with(name(key, &file.bytes))) {
                tracing::warn!(path = shown, "a compiled program is damaged, and will be rebuilt");
                let _ = fs::remove_file(&path);
                return None;
            }
            file
        })
    }

    pub fn find_verdict(&self, key: &str) -> Option<Vec<u8>> {
        let path = self.folder()?.join(FORMAT).join(key).with_extension("json");
        let file = File::open(path).ok()?;
        let _ = file.set_modified(SystemTime::now());
        io::read_to_string(file).ok().map(String::into_bytes)
    }

    pub fn store_verdict(&self, key: &str, verdict: &[u8]) -> io::Result<()> {
        let folder = self.prepare()?;
        trim(&folder, "json", VERDICTS_SIZE)?;
        write(&folder, &format!("{key}.json"), verdict)
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries(key).next().is_some()
    }

    pub fn forget(&self, key: &str) {
        self.entries(key).for_each(|path| _ = fs::remove_file(path));
    }

    pub fn store(&self, key: &str, program: &[u8]) -> io::Result<()> {
        let folder = self.prepare()?;
        let (size, most) = (ByteSize(program.len() as u64), self.size);
        let too_large = || io::Error::other(format!("it has {size}, and `cache_size` is {most}"));
        trim(&folder, "mxr", most.0.checked_sub(size.0).ok_or_else(too_large)?)?;
        write(&folder, &name(key, program), program)
    }

    /// Earlier releases left their entries readable by all.
    pub fn close_to_others(&self) {
        for path in self.entries("") {
            let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
            if let Ok(file) = File::options().read(true).custom_flags(flags).open(&path)
                && file.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o077 != 0)
            {
                make_private(&file, path.parent().unwrap_or(&path));
            }
        }
    }

    /// Fails if nothing could be stored.
    pub fn check_writable(&self) -> io::Result<()> {
        tempfile::tempfile_in(self.prepare()?).map(drop)
    }

    fn prepare(&self) -> io::Result<PathBuf> {
        let unset = || io::Error::other("no cache folder is set; give --cache-dir");
        let folder = self.folder().ok_or_else(unset)?;
        let entries = folder.join(FORMAT);
        if !entries.is_dir() {
            fs::create_dir_all(&entries)?;
            let _ = lchown(&entries, Some(folder.metadata()?.uid()), None);
        }
        Ok(entries)
    }

    fn entries(&self, key: &str) -> impl Iterator<Item = PathBuf> {
        let entries = self.folder().and_then(|folder| folder.join(FORMAT).read_dir().ok());
        let has_key = move |entry: &DirEntry| entry.file_name().to_string_lossy().starts_with(key);
        let paths = entries.into_iter().flatten().flatten().filter(has_key).map(|it| it.path());
        paths.filter(|path| has_extension(path, "mxr"))
    }
}

fn write(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    let mut file = tempfile::Builder::new().prefix(TEMPORARY).tempfile_in(folder)?;
    file.write_all(bytes)?;
    make_private(file.as_file(), folder);
    file.as_file().sync_all()?;
    file.persist(folder.join(name))?;
    Ok(())
}

/// What root compiles into a daemon's folder becomes that daemon's. Nobody else can give a file
/// away, and some file systems have no modes or cannot be written.
fn make_private(file: &File, folder: &Path) {
    let _ = file.set_permissions(Permissions::from_mode(0o600));
    if let (Ok(own), Ok(folder)) = (file.metadata(), folder.metadata())
        && (own.uid(), own.nlink()) == (0, 1)
    {
        let _ = fchown(file, Some(folder.uid()), None);
    }
}

fn name(key: &str, program: &[u8]) -> String {
    format!("{key}.{}.mxr", &blake3::hash(program).to_hex()[..32])
}

/// Removes the least recently used files of one kind until the rest take at most `room` bytes.
fn trim(folder: &Path, extension: &str, room: u64) -> io::Result<()> {
    let mut entries = Vec::new();
    for entry in folder.read_dir()?.flatten() {
        let Ok(metadata) = entry.metadata() else { continue };
        let (name, used) = (entry.file_name().to_string_lossy().into_owned(), metadata.modified()?);
        if has_extension(name.as_ref(), extension) {
            entries.push((used, metadata.len(), entry.path()));
        } else if name.starts_with(TEMPORARY) && used.elapsed().is_ok_and(|age| age > ABANDONED) {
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
    fn an_entry_is_for_the_owner_of_the_cache_alone() {
        let folder = tempfile::tempdir().unwrap();
        // Only root can do this.
        let _ = lchown(folder.path(), Some(4001), None);
        let cache = Cache::new(Some(folder.path().into()), None);
        cache.store("key", b"weights").unwrap();
        let entry = cache.entries("key").next().unwrap().metadata().unwrap();
        let owner = folder.path().metadata().unwrap().uid();
        assert_eq!((entry.mode() & 0o777, entry.uid()), (0o600, owner));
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
