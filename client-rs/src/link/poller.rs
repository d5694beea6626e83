//! The one descriptor that an event loop watches.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use crate::event_fd::EventFd;

/// Readable when a socket has bytes, or room that a backlog waits for; when a deadline has
/// passed; or when another thread has read replies.
pub(crate) struct Poller {
    epoll: OwnedFd,
    timer: OwnedFd,
    event: EventFd,
}

// The calls whose results are ignored have no way left to fail.
impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let event = EventFd::new()?;
        for source in [timer.as_fd(), event.as_fd()] {
            epoll::add(&epoll, source, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(Self { epoll, timer, event })
    }

    pub fn watch(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, socket, EventData::new_u64(0), EventFlags::IN)?)
    }

    pub fn unwatch(&self, socket: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, socket);
    }

    pub fn watch_for_room(&self, socket: BorrowedFd<'_>, wanted: bool) {
        let events = if wanted { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        let _ = epoll::modify(&self.epoll, socket, EventData::new_u64(0), events);
    }

    /// Also forgets that the previous deadline passed.
    pub fn set_deadline(&self, deadline: Option<Instant>) {
        // A timer set to zero is off.
        let left = |at: Instant| at.duration_since(Instant::now()).max(Duration::from_nanos(1));
        let it_value = timespec(deadline.map_or(Duration::ZERO, left));
        let setting = Itimerspec { it_value, it_interval: timespec(Duration::ZERO) };
        let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
    }

    pub fn wake(&self) {
        self.event.signal();
    }

    pub fn reset(&self) {
        self.event.reset();
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }
}

pub(crate) fn timespec(duration: Duration) -> Timespec {
    Timespec::try_from(duration).unwrap_or(Timespec { tv_sec: i64::MAX, tv_nsec: 0 })
}
