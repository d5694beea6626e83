//! Polls the rings of a poll group's clients in place of sleeping, while their calls keep coming.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_memory::spin::{Cores, Spinner};

use super::poller::Poller;

/// Further clients use their sockets, so that a round of polls stays short.
const RINGS: usize = 64;
/// A thread that spins reads its sockets this often.
const SOCKET_INTERVAL: Duration = Duration::from_micros(40);
/// And one that goes from one batch to the next, this often.
const BUSY_SOCKET_INTERVAL: Duration = Duration::from_millis(1);
/// A ring that has been empty for this long is no longer polled.
const IDLE_TIMEOUT: Duration = Duration::from_millis(1);
/// Between two offers of the core to others, while a GPU's work is about to end.
const POLLS_PER_YIELD: usize = 64;

static CORES: LazyLock<Cores> = LazyLock::new(Cores::available);
static CORES_TAKEN: AtomicUsize = AtomicUsize::new(0);

/// A source of requests that has a ring.
pub trait RingSource: Send + Sync {
    /// Reads what the ring has. From now on its client does not wake anyone.
    fn poll(&self, rings: &RingPoller) -> Polled;

    /// It will not be polled again, unless it registers again.
    fn release(&self, rings: &RingPoller, is_expected_back: bool);
}

#[derive(Clone, Copy, PartialEq)]
pub enum Polled {
    Nothing,
    News,
    /// It has closed, or moved to another poll group.
    Gone,
}

/// Whoever has polled must see to it that there is a further poll, or else [`RingPoller::end`].
pub struct RingPoller {
    registered: Mutex<Vec<Weak<dyn RingSource>>>,
    has_registered: AtomicBool,
    is_polling: AtomicBool,
    state: Mutex<State>,
}

struct State {
    /// Each with whether it has had news lately.
    sources: Vec<(Arc<dyn RingSource>, bool)>,
    /// Is swapped with `registered`.
    spare: Vec<Weak<dyn RingSource>>,
    spinner: Spinner,
    /// Present while the thread spins from one brief batch to the next.
    core: Option<CoresTaken>,
    pruned: Instant,
}

/// Cores that the daemon's threads have work for, and that no spinning may therefore take.
pub struct CoresTaken(usize);

impl CoresTaken {
    pub fn new(count: usize) -> Self {
        CORES_TAKEN.fetch_add(count, Relaxed);
        Self(count)
    }

    /// One for a spinning thread and one for its client, if there are two to spare.
    pub fn for_spinning() -> Option<Self> {
        Self::if_spare(2)
    }

    pub fn if_spare(count: usize) -> Option<Self> {
        let taken = Self::new(count);
        (CORES_TAKEN.load(Relaxed) <= CORES.count).then_some(taken)
    }
}

impl Drop for CoresTaken {
    fn drop(&mut self) {
        CORES_TAKEN.fetch_sub(self.0, Relaxed);
    }
}

impl RingPoller {
    pub(super) fn new() -> Self {
        let (now, spinner) = (Instant::now(), Spinner::new(*CORES));
        let (registered, has_registered, is_polling, sources, spare) = Default::default();
        let state = State { sources, spare, spinner, core: None, pruned: now };
        Self { registered, has_registered, is_polling, state: Mutex::new(state) }
    }

    /// Gives whether there is room for it.
    pub fn register(&self, source: Weak<dyn RingSource>) -> bool {
        let mut registered = self.registered.lock();
        self.has_registered.store(true, Relaxed);
        registered.len() < RINGS && {
            registered.push(source);
            true
        }
    }

    /// In place of [`Poller::sleep`], and with the same promises. It may return for no reason.
    pub fn wait<Guard>(&self, poller: &Poller, guard: Guard, now: Instant) {
        let has_clients = self.is_polling.load(Relaxed) || self.has_registered.load(Relaxed);
        let Some(mut state) = has_clients.then(|| self.state.try_lock()).flatten() else {
            return poller.sleep(guard);
        };
        if !(state.spinner.is_worthwhile() && state.has_a_core()) {
            state.core = None;
            if state.sources.is_empty() {
                drop(state);
                return poller.sleep(guard);
            }
            drop(guard);
            return self.release_all(&mut state);
        }
        let awake = poller.stay_awake(guard);
        self.spin_with(&mut state, poller, now, || awake.was_woken());
    }

    /// Whether its clients have lately sent by ring.
    pub fn is_polling(&self) -> bool {
        self.is_polling.load(Relaxed)
    }

    /// Reads the rings until one has news or `is_done`, and gives whether that came. It never sleeps.
    pub fn spin(&self, poller: &Poller, now: Instant, is_done: impl Fn() -> bool) -> bool {
        self.state.try_lock().is_some_and(|mut state| {
            state.spinner.is_worthwhile()
                && state.has_a_core()
                && self.spin_with(&mut state, poller, now, is_done)
        })
    }

    fn spin_with(
        &self,
        state: &mut State,
        poller: &Poller,
        now: Instant,
        is_done: impl Fn() -> bool,
    ) -> bool {
        self.review(state, now);
        let State { sources, spinner, .. } = state;
        poller.read_every(SOCKET_INTERVAL, now);
        let has_news = spinner.spin(|now| {
            now.into_iter().for_each(|now| poller.read_every(SOCKET_INTERVAL, now));
            self.poll_each(sources) | is_done()
        });
        if !has_news {
            self.release_all(state);
        }
        has_news
    }

    /// Whether there is a core to spin on until a GPU's work ends.
    pub fn may_spin(&self) -> bool {
        let state = &mut *self.state.lock();
        let may_spin = !CORES.has_quota && state.has_a_core();
        state.core.take_if(|_| !may_spin);
        may_spin
    }

    /// As [`RingPoller::wait`], and also returns at `end` or once `is_done`. Gives when that last said no.
    pub fn spin_until<Guard>(
        &self,
        poller: &Poller,
        guard: Guard,
        end: Instant,
        is_done: impl Fn() -> bool,
    ) -> Instant {
        let (awake, mut now) = (poller.stay_awake(guard), Instant::now());
        let state = &mut *self.state.lock();
        self.review(state, now);
        while now < end {
            poller.read_every(SOCKET_INTERVAL, now);
            let mut has_news =
                || is_done() || self.poll_each(&mut state.sources) || awake.was_woken();
            if (0..POLLS_PER_YIELD).any(|_| has_news()) {
                break;
            }
            rustix::thread::sched_yield();
            now = Instant::now();
        }
        now
    }

    /// As [`RingPoller::wait`] with no spin, for clients who are waiting for their answers.
    pub fn sleep<Guard>(&self, poller: &Poller, guard: Guard) {
        if !self.is_polling.load(Relaxed) {
            self.state.try_lock().into_iter().for_each(|mut state| state.core = None);
            return poller.sleep(guard);
        }
        drop(guard);
        let state = &mut *self.state.lock();
        state.sources.iter_mut().for_each(|(_, is_active)| *is_active = true);
        self.release_all(state);
    }

    /// For a thread that may never come to wait: reads the rings, and now and then the sockets.
    pub fn keep_up(&self, poller: &Poller, now: Instant) {
        poller.read_every(BUSY_SOCKET_INTERVAL, now);
        self.poll(now);
    }

    /// For a thread that goes from one batch to the next.
    pub fn poll(&self, now: Instant) {
        if let Some(mut state) =
            self.is_polling.load(Relaxed).then(|| self.state.try_lock()).flatten()
        {
            self.review(&mut state, now);
            self.poll_each(&mut state.sources);
        }
    }

    /// Sends every client back to its socket.
    pub fn end(&self) {
        if self.is_polling.load(Relaxed) {
            self.release_all(&mut self.state.lock());
        }
    }

    fn poll_each(&self, sources: &mut Vec<(Arc<dyn RingSource>, bool)>) -> bool {
        let mut has_news = false;
        sources.retain_mut(|(source, is_active)| {
            let polled = source.poll(self);
            *is_active |= polled == Polled::News;
            has_news |= polled == Polled::News;
            polled != Polled::Gone
        });
        has_news
    }

    /// Adds the rings that have registered, and releases the idle ones.
    fn review(&self, state: &mut State, now: Instant) {
        let State { sources, spare, pruned, .. } = state;
        self.is_polling.store(true, Relaxed);
        if now > *pruned + IDLE_TIMEOUT {
            *pruned = now;
            let silent = sources.extract_if(.., |(_, is_active)| !std::mem::take(is_active));
            silent.for_each(|(source, _)| source.release(self, false));
        }
        if self.has_registered.load(Relaxed) {
            self.has_registered.store(false, Relaxed);
            std::mem::swap(spare, &mut self.registered.lock());
            for source in spare.drain(..).filter_map(|source| source.upgrade()) {
                match sources.len() < RINGS {
                    true => sources.push((source, false)),
                    false => source.release(self, false),
                }
            }
        }
    }

    fn release_all(&self, state: &mut State) {
        state.sources.drain(..).for_each(|(source, is_active)| source.release(self, is_active));
        state.core = None;
        self.is_polling.store(false, Relaxed);
    }
}

impl State {
    fn has_a_core(&mut self) -> bool {
        self.core = self.core.take().or_else(CoresTaken::for_spinning);
        self.core.is_some() && CORES_TAKEN.load(Relaxed) <= CORES.count
    }
}
