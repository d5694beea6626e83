//! The Unix socket that clients connect to, and its file.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use pillion_config::Config;
use pillion_protocol::{Envelope, Error, Sender, socket_path, wire};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::Pid;
use tokio::net::UnixListener;

/// For locks and sockets that are about to be let go of.
const RETRY_AFTER: Duration = Duration::from_millis(10);
const RETRIES: usize = 500;

/// A listening socket, which at first only this user can connect to. Its file goes when it is dropped.
pub struct Listener {
    pub socket: Arc<File>,
    pub path: PathBuf,
    /// `None` where the file is systemd's.
    inode: Option<u64>,
    is_default: bool,
    has_failed: bool,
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
            Ok((socket, fs::metadata(&path)?.ino()))
        };
        let (socket, inode) = listen().with_context(|| format!("cannot listen at {path:?}"))?;
        Ok(Self {
            socket: Arc::new(socket.into()),
            path,
            inode: Some(inode),
            is_default: chosen.is_none(),
            has_failed: false,
        })
    }

    /// For a socket from systemd, whose unit says who can connect.
    pub fn adopt(socket: OwnedFd) -> anyhow::Result<Self> {
        let path = || {
            let is_stream = net::sockopt::socket_type(&socket).ok()? == SocketType::STREAM;
            (is_stream && net::sockopt::socket_acceptconn(&socket).ok()?).then_some(())?;
            let address = SocketAddrUnix::try_from(net::getsockname(&socket).ok()?).ok()?;
            Some(PathBuf::from(OsStr::from_bytes(address.path_bytes()?)))
        };
        let path = path()
            .context("expected a `ListenStream=` with a path, and `Accept=no`, from systemd")?;
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self {
            socket: Arc::new(socket.into()),
            path,
            inode: None,
            is_default: false,
            has_failed: false,
        })
    }

    /// A file that has taken its place may be a successor's, and is left alone.
    pub fn has_lost_its_file(&self) -> bool {
        self.inode.is_some() && !self.path.try_exists().unwrap_or(true)
    }

    pub fn bind_again(&mut self, config: &Config) -> anyhow::Result<()> {
        let new = Self::bind((!self.is_default).then(|| self.path.clone()))?;
        new.set_access(config)?;
        // The new file may have the old one's number.
        self.inode = None;
        *self = new;
        Ok(())
    }

    /// Gives whether it is the first.
    pub fn note_failure(&mut self) -> bool {
        !std::mem::replace(&mut self.has_failed, true)
    }

    /// Applies `socket_group` and `socket_mode`.
    pub fn set_access(&self, config: &Config) -> anyhow::Result<()> {
        let Some(inode) = self.inode else {
            if config.socket_mode.is_some() || config.socket_group.is_some() {
                tracing::warn!(
                    "`socket_mode` and `socket_group` are ignored; set them in the socket's unit"
                );
            }
            return Ok(());
        };
        let (path, group) = (&self.path, config.socket_group.map(|group| group.0));
        let mode =
            config.socket_mode.map_or(if group.is_some() { 0o660 } else { 0o600 }, |mode| mode.0);
        let set = || {
            let now = fs::symlink_metadata(path)?;
            if now.ino() != inode {
                return Err(io::Error::other("another file has taken its place"));
            }
            let own = (now.mode() & 0o077 != 0).then(|| rustix::process::getegid().as_raw());
            if let Some(group) = group.or(own) {
                std::os::unix::fs::lchown(path, None, Some(group))?;
            }
            if now.mode() & 0o777 != mode {
                fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
            }
            Ok(())
        };
        set().with_context(|| format!("cannot set the group and mode of {path:?}"))?;
        let folder = path.parent().and_then(|folder| folder.metadata().ok());
        if mode & 0o077 != 0 && folder.is_some_and(|folder| folder.mode() & 0o011 == 0) {
            tracing::warn!(
                "no other user can enter the folder of {path:?}; choose another `socket`"
            );
        } else if mode & 0o077 == 0 && config.names_other_users() {
            tracing::warn!(
                "no other user can connect until `socket_mode` or `socket_group` is set"
            );
        }
        Ok(())
    }

    /// Never returns.
    pub async fn refuse_all(&self, reason: &Error) {
        let socket = self.socket.try_clone().map(OwnedFd::from);
        let listener = socket.and_then(|socket| UnixListener::from_std(socket.into()));
        while let Ok(listener) = &listener
            && let Ok((client, _)) = listener.accept().await
        {
            let _ = Sender::default().send(client.as_fd(), Envelope::default(), |builder| {
                wire::Failure::encode(builder, reason)
            });
        }
        std::future::pending().await
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if fs::metadata(&self.path).is_ok_and(|metadata| Some(metadata.ino()) == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn lock(folder: &Path) -> anyhow::Result<File> {
    let folder = File::open(folder)?;
    for _ in 0..RETRIES {
        match folder.try_lock() {
            Err(fs::TryLockError::WouldBlock) => std::thread::sleep(RETRY_AFTER),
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
    let mut pid = None;
    for _ in 0..RETRIES {
        let socket = new_socket()?;
        match net::connect(&socket, address) {
            Err(Errno::CONNREFUSED) => return Ok(fs::remove_file(path)?),
            // The child of a supervisor that was killed holds the socket for a moment longer.
            Ok(()) if has_lost_its_owner(&socket) => std::thread::sleep(RETRY_AFTER),
            Ok(()) | Err(Errno::AGAIN) => {
                pid = owner(&socket);
                break;
            }
            Err(cause) => bail!("cannot tell whether the socket there is in use: {cause}"),
        }
    }
    let how = pid.map(|pid| format!(" (process {})", pid.as_raw_nonzero())).unwrap_or_default();
    bail!(
        "a daemon is already listening there{how}; stop it or choose another path. One that \
         `pillion run` started exits by itself, 30 s after its last client"
    )
}

/// `None` in another PID namespace.
fn owner(socket: &OwnedFd) -> Option<Pid> {
    Pid::from_raw(socket_path::peer(socket.as_fd()).ok()?.pid)
}

fn has_lost_its_owner(socket: &OwnedFd) -> bool {
    owner(socket).is_some_and(|pid| rustix::process::test_kill_process(pid) == Err(Errno::SRCH))
}

fn new_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?)
}
