use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use pillion_protocol::socket_path;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};

/// All who call the gateway. The kernel gives this number to no user.
pub const GATEWAY_USER: u32 = u32::MAX;
/// All of Frigate's detectors that come over TCP. NFS has the number in between, for nobody.
pub const FRIGATE_USER: u32 = u32::MAX - 2;

/// Who is at the other end of a socket.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Credentials {
    pub uid: u32,
    /// Its own group, and then its further ones.
    pub gids: Vec<u32>,
    /// 0 for a process outside the daemon's PID namespace.
    pub pid: u32,
    /// Its PID namespace. 0 is unknown.
    pub container: u64,
    /// Tells the processes of one container apart.
    pub process: u64,
    /// A path is known to mean the same to it as to the daemon.
    pub shares_mounts: bool,
    /// By the kernel's word, unlike `container`.
    pub is_in_another_container: bool,
}

impl Credentials {
    pub fn of_peer(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let libc::ucred { pid, uid, gid } = socket_path::peer(socket)?;
        let (pid, theirs) = (pid.cast_unsigned(), pid.to_string());
        let mounts = namespace(&theirs, "mnt");
        Ok(Self {
            uid,
            gids: [vec![gid], further_groups(socket)].concat(),
            pid,
            container: namespace(&theirs, "pid").unwrap_or(0),
            process: pid.into(),
            shares_mounts: mounts.is_some() && mounts == namespace("self", "mnt"),
            is_in_another_container: is_in_another_container(pid),
        })
    }

    /// Takes the client's word where the kernel gave none. A lie moves shares within its user only.
    pub fn complete(&mut self, container: u64, process: u32, connection: u64) {
        if self.container == 0 {
            self.container = container;
        }
        if self.process == 0 {
            self.process = if process == 0 { connection << 32 } else { process.into() };
        }
    }

    /// For its user, its container and its process. They are the same after a restart.
    pub fn keys(&self) -> [u64; 3] {
        let mut hasher = blake3::Hasher::new();
        [self.uid.into(), self.container, self.process].map(|part: u64| {
            let hash = hasher.update(&part.to_le_bytes()).finalize();
            // Connections have the numbers below.
            u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]) | 1 << 63
        })
    }

    /// The daemon's user or root, in its container, who could do anything to the daemon anyway.
    pub fn is_operator(&self) -> bool {
        !self.is_in_another_container
            && [0, rustix::process::geteuid().as_raw()].contains(&self.uid)
    }

    /// Whether it could open whatever the daemon can.
    pub fn is_at_home(&self) -> bool {
        self.is_operator() && self.shares_mounts
    }
}

fn namespace(process: &str, kind: &str) -> Option<u64> {
    Some(std::fs::metadata(format!("/proc/{process}/ns/{kind}")).ok()?.ino())
}

/// A process that has an id here is in our PID namespace, or in one nested in it.
fn is_in_another_container(pid: u32) -> bool {
    // Unlike its namespaces, anyone may read this.
    let depth = |process: &str| {
        let status = std::fs::read(format!("/proc/{process}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
        Some(ids.map_or(1, |ids| ids.split_whitespace().count()))
    };
    let Some(process) = Pid::from_raw(pid.cast_signed()) else { return true };
    match depth(&pid.to_string()) {
        Some(theirs) => theirs > depth("self").unwrap_or(1),
        // One that has left its socket to another and ended could be from anywhere. Else /proc
        // hides it.
        None => test_kill_process(process) == Err(Errno::SRCH),
    }
}

fn further_groups(socket: BorrowedFd<'_>) -> Vec<u32> {
    let mut groups = vec![0_u32; 64];
    // After the first call, the length is known.
    for _ in 0..2 {
        let (mut len, place) =
            (size_of_val(&groups[..]) as libc::socklen_t, groups.as_mut_ptr().cast());
        // SAFETY: the place has the length that is given.
        let status = unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                place,
                &mut len,
            )
        };
        groups.resize(len as usize / size_of::<u32>(), 0);
        if status == 0 {
            return groups;
        }
    }
    Vec::new()
}
