//! Where an idle thread sleeps: on the sockets that its next request is likely to come from.
//!
//! Waking a second thread costs as much as the socket does, so an idle engine thread reads its
//! clients' requests itself. While all of a model's threads compute, the reader thread stands in.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

const ALARM: u64 = u64::MAX;
const EVENTS_AT_ONCE: usize = 32;

/// A source of requests that any thread can read.
pub trait Feed: Send + Sync {
    /// Reads some of what has come, without blocking. There may be nothing.
    fn read(&self);
}

pub struct Watchlist {
    epoll: OwnedFd,
    /// Both are edge-triggered and never read.
    bell: OwnedFd,
    timer: OwnedFd,
    /// By descriptor.
    feeds: Mutex<BTreeMap<u64, Weak<dyn Feed>>>,
    sleepers: AtomicUsize,
    /// Watches this list whenever it has no attendants.
    stand_in: Option<Arc<Watchlist>>,
    attendants: Mutex<usize>,
}

/// While it lives, its thread will soon be back in [`Watchlist::sleep`].
pub struct Attendance<'a>(&'a Watchlist);

impl Watchlist {
    /// Starts the reader thread, and gives its list.
    pub fn start_reader() -> io::Result<Arc<Self>> {
        let list = Self::new(None)?;
        let watched = list.clone();
        std::thread::Builder::new().name("reader".into()).spawn(move || {
            loop {
                watched.sleep(());
            }
        })?;
        Ok(list)
    }

    pub fn with_stand_in(stand_in: &Arc<Self>) -> io::Result<Arc<Self>> {
        let list = Self::new(Some(stand_in.clone()))?;
        stand_in.add(list.epoll.as_fd(), Arc::<Self>::downgrade(&list))?;
        Ok(list)
    }

    fn new(stand_in: Option<Arc<Self>>) -> io::Result<Arc<Self>> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        for source in [bell.as_fd(), timer.as_fd()] {
            epoll::add(&epoll, source, EventData::new_u64(ALARM), EventFlags::IN | EventFlags::ET)?;
        }
        let (feeds, sleepers, attendants) = Default::default();
        Ok(Arc::new(Self { epoll, bell, timer, feeds, sleepers, stand_in, attendants }))
    }

    pub fn add(&self, source: BorrowedFd<'_>, feed: Weak<dyn Feed>) -> io::Result<()> {
        let mut feeds = self.feeds.lock();
        epoll::add(&self.epoll, source, EventData::new_u64(key(source)), EventFlags::IN)?;
        feeds.insert(key(source), feed);
        Ok(())
    }

    pub fn remove(&self, source: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, source);
        self.feeds.lock().remove(&key(source));
    }

    pub fn attend(&self) -> Attendance<'_> {
        let mut attendants = self.attendants.lock();
        *attendants += 1;
        if *attendants == 1 {
            self.ask_stand_in_for(EventFlags::empty());
        }
        Attendance(self)
    }

    /// Sleeps until something happens, and reads the feeds that have news. `guard` is released
    /// once [`Watchlist::ring`] would wake this thread.
    pub fn sleep<Guard>(&self, guard: Guard) {
        self.sleepers.fetch_add(1, Ordering::SeqCst);
        drop(guard);
        self.read_feeds(None, || _ = self.sleepers.fetch_sub(1, Ordering::SeqCst));
    }

    /// Wakes one sleeper, if there is one.
    pub fn ring(&self) {
        if self.sleepers.load(Ordering::SeqCst) > 0 {
            let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
        }
    }

    /// Wakes one sleeper after `delay`, in place of any earlier such order.
    pub fn ring_after(&self, delay: Duration) {
        // A timer set to zero is off.
        let it_value = Timespec::try_from(delay.max(Duration::from_nanos(1))).unwrap_or_default();
        let setting = Itimerspec { it_value, it_interval: Timespec::default() };
        let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
    }

    /// Gives whether the bell or the timer went off.
    fn read_feeds(&self, timeout: Option<&Timespec>, on_waking: impl FnOnce()) -> bool {
        let mut space = [MaybeUninit::uninit(); EVENTS_AT_ONCE];
        let woken = epoll::wait(&self.epoll, &mut space, timeout);
        on_waking();
        // Only a signal makes the wait fail.
        let Ok((events, _)) = woken else { return false };
        for event in &*events {
            let feed = self.feeds.lock().get(&event.data.u64()).and_then(Weak::upgrade);
            if let Some(feed) = feed {
                feed.read();
            }
        }
        events.iter().any(|event| event.data.u64() == ALARM)
    }

    fn ask_stand_in_for(&self, events: EventFlags) {
        if let Some(stand_in) = &self.stand_in {
            let data = EventData::new_u64(key(self.epoll.as_fd()));
            // Changing an entry that exists cannot fail.
            let _ = epoll::modify(&stand_in.epoll, &self.epoll, data, events);
        }
    }
}

impl Feed for Watchlist {
    fn read(&self) {
        // An attendant may have come back meanwhile, and the alarm was for it.
        if self.read_feeds(Some(&Timespec::default()), || ()) {
            self.ring();
        }
    }
}

impl Drop for Watchlist {
    fn drop(&mut self) {
        self.stand_in.iter().for_each(|stand_in| stand_in.remove(self.epoll.as_fd()));
    }
}

impl Drop for Attendance<'_> {
    fn drop(&mut self) {
        let mut attendants = self.0.attendants.lock();
        *attendants -= 1;
        if *attendants == 0 {
            self.0.ask_stand_in_for(EventFlags::IN);
        }
    }
}

fn key(source: BorrowedFd<'_>) -> u64 {
    source.as_raw_fd() as u64
}
