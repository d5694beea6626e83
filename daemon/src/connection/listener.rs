use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use pillion_protocol::socket_path;
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::{UnixListener, UnixStream};

/// A listening socket that only this user can connect to. Its file goes when it is dropped.
pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl Listener {
    /// With no path, this user's default.
    pub fn bind(chosen: Option<PathBuf>) -> anyhow::Result<Self> {
        let path = chosen.clone().unwrap_or_else(socket_path::per_user);
        let address = socket_path::address(&path)?;
        let listen = || -> anyhow::Result<_> {
            let folder = path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
            let mode = if chosen.is_some() { 0o755 } else { 0o700 };
            DirBuilder::new().recursive(true).mode(mode).create(folder)?;
            if chosen.is_none()
                && fs::symlink_metadata(folder)?.uid() != rustix::process::geteuid().as_raw()
            {
                bail!("its folder belongs to another user; choose a path with --socket");
            }
            // Two daemons that start together must not both find the old file stale.
            let _lock = lock(folder)?;
            remove_if_stale(&path, &address)?;
            let socket = new_socket()?;
            // On Linux the file takes the socket's mode, so it is never open to others.
            rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
            net::bind(&socket, &address)?;
            net::listen(&socket, i32::MAX)?;
            Ok((UnixListener::from_std(socket.into())?, fs::metadata(&path)?.ino()))
        };
        let (socket, inode) = listen().with_context(|| format!("cannot listen at {path:?}"))?;
        Ok(Self { socket, path, inode })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) async fn accept(&self) -> io::Result<UnixStream> {
        Ok(self.socket.accept().await?.0)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if fs::metadata(&self.path).is_ok_and(|metadata| metadata.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn lock(folder: &Path) -> anyhow::Result<File> {
    let folder = File::open(folder)?;
    for _ in 0..500 {
        match folder.try_lock() {
            Err(fs::TryLockError::WouldBlock) => {
                std::thread::sleep(std::time::Duration::from_millis(10))
            }
            // Some file systems have no locks, and only the race is lost there.
            _ => return Ok(folder),
        }
    }
    bail!("another process holds a lock on its folder")
}

fn remove_if_stale(path: &Path, address: &SocketAddrUnix) -> anyhow::Result<()> {
    let Ok(metadata) = fs::symlink_metadata(path) else { return Ok(()) };
    if !metadata.file_type().is_socket() {
        bail!("a file that is not a socket is there; remove it or choose another path");
    }
    match net::connect(new_socket()?, address) {
        Err(Errno::CONNREFUSED) => Ok(fs::remove_file(path)?),
        Ok(()) | Err(Errno::AGAIN) => {
            bail!("a daemon is already listening there; stop it or choose another path")
        }
        Err(cause) => bail!("cannot tell whether the socket there is in use: {cause}"),
    }
}

fn new_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?)
}
