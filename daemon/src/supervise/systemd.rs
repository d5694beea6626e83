//! Socket activation and readiness. Outside systemd, neither does anything.

use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::bail;
use sd_notify::NotifyState;

/// The first call gives the socket that systemd has passed, if it has.
pub fn take_socket() -> anyhow::Result<Option<OwnedFd>> {
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    let mut passed = sd_notify::listen_fds()?;
    if passed.len() > 1 {
        bail!("expected one socket from systemd, got {}; use --http for a port", passed.len());
    }
    let descriptor = passed.next().filter(|_| !IS_TAKEN.swap(true, Relaxed));
    // SAFETY: it was passed to this very process, is open, and gets no other owner.
    Ok(descriptor.map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) }))
}

pub fn notify(state: NotifyState<'_>) {
    if let Err(cause) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot reach systemd at NOTIFY_SOCKET: {cause}");
    }
}
