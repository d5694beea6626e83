use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

/// A descriptor that becomes readable after a delay.
pub struct Timer(OwnedFd);

impl Timer {
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self(time::timerfd_create(TimerfdClockId::Monotonic, flags)?))
    }

    /// Replaces any earlier setting.
    pub fn set(&self, delay: Duration) {
        // A timer set to zero is off.
        let it_value = Timespec::try_from(delay.max(Duration::from_nanos(1))).unwrap_or_default();
        let setting = Itimerspec { it_value, it_interval: Timespec::default() };
        let _ = time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting);
    }

    /// Makes it unreadable again if it has gone off.
    pub fn acknowledge(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
