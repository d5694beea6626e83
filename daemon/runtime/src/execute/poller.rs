//! Where an idle thread sleeps: on the sockets that its next request is likely to come from.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::time::Timespec;

use super::timer::Timer;

const ALARM: u64 = u64::MAX;
const EVENTS_AT_ONCE: usize = 32;
/// Beside 0, the states of the thread that waits without sleeping.
const AWAKE: u8 = 1;
const WOKEN: u8 = 2;

/// A source of requests that any thread can read.
pub trait EventSource: Send + Sync {
    /// Reads some of what has come, without blocking. There may be nothing.
    fn read(&self);
}

pub struct Poller {
    epoll: OwnedFd,
    /// Both are edge-triggered and never read.
    event_fd: OwnedFd,
    timer: Timer,
    /// By descriptor.
    sources: Mutex<BTreeMap<u64, Weak<dyn EventSource>>>,
    sleepers: AtomicUsize,
    spinner: AtomicU8,
    created: Instant,
    /// When a busy thread last read the sources, in nanoseconds from `created`.
    last_read: AtomicU64,
}

/// While it lives, [`Poller::wake`] makes no system call. Its owner must then look for work.
pub struct Awake<'a>(&'a AtomicU8);

impl Poller {
    /// Starts a thread that does nothing but read, and gives its poller.
    pub fn start(thread: &str) -> io::Result<Arc<Self>> {
        let poller = Self::new()?;
        let watched = poller.clone();
        std::thread::Builder::new().name(thread.into()).spawn(move || {
            loop {
                watched.sleep(());
            }
        })?;
        Ok(poller)
    }

    pub fn new() -> io::Result<Arc<Self>> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let event_fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let timer = Timer::new()?;
        for source in [event_fd.as_fd(), timer.as_fd()] {
            epoll::add(&epoll, source, EventData::new_u64(ALARM), EventFlags::IN | EventFlags::ET)?;
        }
        let (created, (sources, sleepers, spinner, last_read)) =
            (Instant::now(), Default::default());
        Ok(Arc::new(Self {
            epoll,
            event_fd,
            timer,
            sources,
            sleepers,
            spinner,
            created,
            last_read,
        }))
    }

    pub fn add(&self, fd: BorrowedFd<'_>, source: Weak<dyn EventSource>) -> io::Result<()> {
        self.add_for(EventFlags::IN, fd, source)
    }

    /// Its source is read once, when the other end of the socket has closed.
    pub fn await_hang_up(
        &self,
        socket: BorrowedFd<'_>,
        source: Weak<dyn EventSource>,
    ) -> io::Result<()> {
        self.add_for(EventFlags::RDHUP | EventFlags::ONESHOT, socket, source)
    }

    fn add_for(
        &self,
        events: EventFlags,
        fd: BorrowedFd<'_>,
        source: Weak<dyn EventSource>,
    ) -> io::Result<()> {
        let mut sources = self.sources.lock();
        epoll::add(&self.epoll, fd, EventData::new_u64(key(fd)), events)?;
        sources.insert(key(fd), source);
        Ok(())
    }

    pub fn remove(&self, fd: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, fd);
        self.sources.lock().remove(&key(fd));
    }

    /// Stops or resumes watching a source that has been added.
    pub fn set_paused(&self, fd: BorrowedFd<'_>, is_paused: bool) {
        let events = if is_paused { EventFlags::empty() } else { EventFlags::IN };
        // Changing an entry that exists cannot fail.
        let _ = epoll::modify(&self.epoll, fd, EventData::new_u64(key(fd)), events);
    }

    /// Sleeps until something happens, and reads the sources that have news. `guard` is released
    /// once [`Poller::wake`] would wake this thread.
    pub fn sleep<Guard>(&self, guard: Guard) {
        self.sleepers.fetch_add(1, Ordering::SeqCst);
        drop(guard);
        self.read_sources(None, || _ = self.sleepers.fetch_sub(1, Ordering::SeqCst));
    }

    /// For one thread at a time, in place of [`Poller::sleep`].
    pub fn stay_awake<Guard>(&self, guard: Guard) -> Awake<'_> {
        self.spinner.store(AWAKE, Ordering::Release);
        drop(guard);
        Awake(&self.spinner)
    }

    /// Wakes one waiting thread, if there is one. What it is to find must be under the lock that
    /// it waits with.
    pub fn wake(&self) {
        let spinner = &self.spinner;
        let is_heard = spinner.load(Ordering::Acquire) != 0
            && spinner.compare_exchange(AWAKE, WOKEN, Ordering::AcqRel, Ordering::Acquire)
                != Err(0);
        if !is_heard && self.sleepers.load(Ordering::SeqCst) > 0 {
            let _ = rustix::io::write(&self.event_fd, &1_u64.to_ne_bytes());
        }
    }

    /// Wakes one sleeper after `delay`, in place of any earlier such order.
    pub fn wake_after(&self, delay: Duration) {
        self.timer.set(delay);
    }

    /// For a thread that is not one of the poller's own: reads the sources that have news now.
    pub fn read_waiting(&self) {
        if self.read_sources(Some(&Timespec::default()), || ()) {
            // The alarm was for one of them.
            self.wake();
        }
    }

    /// For a thread that spins or stays busy: [`Poller::read_waiting`], once in each `interval`.
    pub fn read_every(&self, interval: Duration, now: Instant) {
        let now = now.duration_since(self.created).as_nanos() as u64;
        if now > self.last_read.load(Ordering::Relaxed) + interval.as_nanos() as u64 {
            self.last_read.store(now, Ordering::Relaxed);
            self.read_waiting();
        }
    }

    /// Gives whether the eventfd or the timer went off.
    fn read_sources(&self, timeout: Option<&Timespec>, on_waking: impl FnOnce()) -> bool {
        let mut space = [MaybeUninit::uninit(); EVENTS_AT_ONCE];
        let woken = epoll::wait(&self.epoll, &mut space, timeout);
        on_waking();
        // Only a signal makes the wait fail.
        let Ok((events, _)) = woken else { return false };
        for event in &*events {
            let source = self.sources.lock().get(&event.data.u64()).and_then(Weak::upgrade);
            if let Some(source) = source {
                source.read();
            }
        }
        events.iter().any(|event| event.data.u64() == ALARM)
    }
}

impl Awake<'_> {
    pub fn was_woken(&self) -> bool {
        self.0.load(Ordering::Acquire) == WOKEN
    }
}

impl Drop for Awake<'_> {
    fn drop(&mut self) {
        self.0.store(0, Ordering::Release);
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

fn key(fd: BorrowedFd<'_>) -> u64 {
    fd.as_raw_fd() as u64
}
