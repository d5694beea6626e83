//! A model's file, read into private memory.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use pillion_protocol::{Error, Result, error, fail};

/// Protobuf's own limit. Larger models keep their weights in external files.
const ONNX_BYTES: u64 = 2 << 30;
/// A .mxr file, or one file of external weights.
pub const WEIGHTS_BYTES: u64 = 64 << 30;

#[derive(Clone)]
pub struct ModelFile {
    /// Need not exist for the daemon, when the client is in another container.
    pub path: PathBuf,
    pub file: Arc<File>,
    pub bytes: Bytes,
}

impl ModelFile {
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(path, open(path)?)
    }

    pub fn read(path: &Path, file: File) -> Result<Self> {
        let limit = if is_mxr(path) { WEIGHTS_BYTES } else { ONNX_BYTES };
        Self::read_at_most(path, file, limit)
    }

    pub fn is_mxr(&self) -> bool {
        is_mxr(&self.path)
    }

    pub(super) fn read_at_most(path: &Path, file: File, limit: u64) -> Result<Self> {
        let len = regular_len(path, &file)?;
        if len == 0 || len > limit {
            fail!(ModelError, "{path:?} has {len} bytes; a model file has 1 to {limit}");
        }
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(len as usize)
            .map_err(|_| error!(Overloaded, "no memory for {path:?}"))?;
        // The file's position is shared with the client that sent it.
        let read = FromStart(&file, 0).take(len).read_to_end(&mut bytes);
        read.map_err(|cause| file_error(path, &cause))?;
        Ok(Self { path: path.to_owned(), file: Arc::new(file), bytes: bytes.into() })
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("/"))
    }

    /// Whether another file has been renamed over it.
    pub(super) fn is_replaced(&self) -> bool {
        self.path.exists() && self.file.metadata().is_ok_and(|ours| ours.nlink() == 0)
    }

    /// Whether the daemon finds this very file at its path.
    pub(super) fn is_at_its_path(&self) -> bool {
        let identity = |metadata: std::fs::Metadata| (metadata.dev(), metadata.ino());
        self.path.metadata().is_ok_and(|there| {
            self.file.metadata().is_ok_and(|ours| identity(ours) == identity(there))
        })
    }
}

struct FromStart<'a>(&'a File, u64);

impl Read for FromStart<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&read| self.1 += read as u64)
    }
}

/// Of what it holds now, wherever its position is.
pub fn hash_file(file: &File) -> io::Result<blake3::Hash> {
    Ok(blake3::Hasher::new().update_reader(FromStart(file, 0))?.finalize())
}

pub(super) fn open(path: &Path) -> Result<File> {
    // Opening a FIFO would block.
    let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    opened.map_err(|cause| file_error(path, &cause))
}

pub(super) fn regular_len(path: &Path, file: &File) -> Result<u64> {
    let metadata = file.metadata().map_err(|cause| file_error(path, &cause))?;
    if !metadata.is_file() {
        fail!(InvalidRequest, "{path:?} is not a regular file");
    }
    Ok(metadata.len())
}

pub(super) fn file_error(path: &Path, cause: &io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::NotFound => error!(NotFound, "{path:?} does not exist"),
        io::ErrorKind::PermissionDenied => {
            error!(PermissionDenied, "cannot read {path:?}: {cause}")
        }
        _ => error!(ModelError, "cannot read {path:?}: {cause}"),
    }
}

fn is_mxr(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("mxr"))
}
