//! A session's model, kept so that it can be loaded again, in the daemon or in process.

use std::env;
use std::ffi::CString;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};

use memmap2::Mmap;
use ort_sys::{OrtEnv, OrtSession, OrtSessionOptions};
use pillion::raw::error;
use pillion::{Client, LoadOptions, Model};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::real::Owned;
use crate::status::{Result, Status};

/// A model as the program gave it.
#[derive(Clone, Copy)]
pub enum Given<'a> {
    Path(&'a Path),
    Bytes(&'a [u8]),
}

pub struct Source {
    label: String,
    /// Held open, so that a model's file may be deleted or renamed over.
    file: File,
    /// `None` if it was given as bytes.
    path: Option<PathBuf>,
    stamp: Stamp,
}

type Stamp = (u64, u64, u64, i64, i64);

impl Given<'_> {
    pub fn label(self) -> String {
        match self {
            Self::Path(path) => path.display().to_string(),
            Self::Bytes(bytes) => format!("a model of {} bytes", bytes.len()),
        }
    }
}

impl Source {
    pub fn new(given: Given<'_>) -> io::Result<Self> {
        let (file, path) = match given {
            Given::Path(path) => {
                // Opening a FIFO would block.
                let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
                (file, Some(path::absolute(path)?))
            }
            Given::Bytes(bytes) => (keep(bytes)?, None),
        };
        Ok(Self { label: given.label(), stamp: stamp(&file.metadata()?), file, path })
    }

    pub fn label(&self) -> &str {
        &self.label
    }

    pub fn map(&self) -> pillion::Result<Mmap> {
        // SAFETY: the file is ours alone, or one that the program has told ONNX Runtime to read
        // now, and so does not write.
        unsafe { Mmap::map(&self.file) }
            .map_err(|cause| error!(ModelError, "cannot read {}: {cause}", self.label))
    }

    pub fn load(&self, client: &Client, settings: &LoadOptions) -> pillion::Result<Model> {
        match self.unchanged_path()? {
            Some(path) => client.load(path, settings),
            None => client.load_bytes("model.onnx", &self.map()?, settings),
        }
    }

    pub fn open(
        &self,
        env: &Owned<OrtEnv>,
        options: &Owned<OrtSessionOptions>,
    ) -> Result<Owned<OrtSession>> {
        let (env, options) = (env.as_ptr(), options.as_ptr());
        let path = self.unchanged_path()?.unwrap_or_else(|| self.held_path());
        let path = CString::new(path.as_os_str().as_bytes()).map_err(Status::invalid)?;
        // SAFETY: the environment and the options are live, and the path is a C string.
        unsafe { create!(CreateSession(env, path.as_ptr(), options), ReleaseSession) }
    }

    /// Its own comes first, as external weights lie beside that.
    fn unchanged_path(&self) -> pillion::Result<Option<PathBuf>> {
        let Some(own) = &self.path else { return Ok(None) };
        let is_same = |path: &PathBuf| fs::metadata(path).is_ok_and(|it| stamp(&it) == self.stamp);
        [own.clone(), self.held_path()].into_iter().find(is_same).map(Some).ok_or_else(changed)
    }

    fn held_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }
}

pub fn changed() -> pillion::Error {
    error!(
        ModelError,
        "the model must be loaded again, but its file or its external weights have changed since \
         this session opened it; make a new session"
    )
}

/// In a file with no name, on a disk if there is one: a copy in memory would undo the sharing.
fn keep(bytes: &[u8]) -> io::Result<File> {
    let filled = |mut file: File| file.write_all(bytes).map(|()| file);
    let folder = env::var_os("TMPDIR").unwrap_or_else(|| "/var/tmp".into());
    let mut options = File::options();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE);
    let on_disk = options.open(folder).and_then(filled);
    on_disk.or_else(|_| filled(memfd_create("pillion-model", MemfdFlags::CLOEXEC)?.into()))
}

fn stamp(file: &Metadata) -> Stamp {
    (file.dev(), file.ino(), file.size(), file.mtime(), file.mtime_nsec())
}
