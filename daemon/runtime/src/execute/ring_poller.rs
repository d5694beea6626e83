//! Polls the rings of a desk's clients in place of sleeping, while their calls come thick and fast.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_memory::spin::{Cores, Spinner};

use super::Poller;

/// Further clients use their sockets, so that a round of polls stays short.
const WATCHED: usize = 64;
/// A thread that spins reads its sockets this often.
const GLANCE: Duration = Duration::from_micros(40);
/// A ring that has been empty for this long is no longer polled.
const PATIENCE: Duration = Duration::from_millis(1);
/// Between two offers of the core to others, while a GPU's work is about to end.
const POLLS_PER_YIELD: usize = 64;

static CORES: LazyLock<Cores> = LazyLock::new(Cores::available);
static CORES_TAKEN: AtomicUsize = AtomicUsize::new(0);

/// A source of requests that has a ring.
pub trait RingFeed: Send + Sync {
    /// Reads what the ring has. From now on its client does not wake anyone.
    fn poll(&self, vigil: &RingPoller) -> Polled;

    /// It will not be polled again, unless it introduces itself again.
    fn release(&self, vigil: &RingPoller, is_expected_back: bool);
}

#[derive(Clone, Copy, PartialEq)]
pub enum Polled {
    Nothing,
    News,
    /// It has closed, or moved to another desk.
    Gone,
}

/// Whoever has polled must see to it that there is a further poll, or else [`RingPoller::end`].
pub struct RingPoller {
    introduced: Mutex<Vec<Weak<dyn RingFeed>>>,
    has_introduced: AtomicBool,
    is_watching: AtomicBool,
    state: Mutex<State>,
}

struct State {
    /// Each with whether it has had news lately.
    watched: Vec<(Arc<dyn RingFeed>, bool)>,
    /// Trades places with `introduced`.
    spare: Vec<Weak<dyn RingFeed>>,
    spinner: Spinner,
    /// Present while the thread spins from one brief batch to the next.
    core: Option<CoresTaken>,
    glanced: Instant,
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
        let taken = Self::new(2);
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
        let (introduced, has_introduced, is_watching, watched, spare) = Default::default();
        let state = State { watched, spare, spinner, core: None, glanced: now, pruned: now };
        Self { introduced, has_introduced, is_watching, state: Mutex::new(state) }
    }

    /// Gives whether there is room for it.
    pub fn introduce(&self, feed: Weak<dyn RingFeed>) -> bool {
        let mut introduced = self.introduced.lock();
        self.has_introduced.store(true, Relaxed);
        introduced.len() < WATCHED && {
            introduced.push(feed);
            true
        }
    }

    /// In place of [`Poller::sleep`], and with the same promises. It may return for no reason.
    pub fn wait<Guard>(&self, poller: &Poller, guard: Guard, now: Instant) {
        let has_clients = self.is_watching.load(Relaxed) || self.has_introduced.load(Relaxed);
        let Some(mut state) = has_clients.then(|| self.state.try_lock()).flatten() else {
            return poller.sleep(guard);
        };
        if !(state.spinner.is_worthwhile() && state.has_a_core()) {
            state.core = None;
            if state.watched.is_empty() {
                drop(state);
                return poller.sleep(guard);
            }
            drop(guard);
            return self.release_all(&mut state);
        }
        let awake = poller.stay_awake(guard);
        self.review(&mut state, now);
        let State { watched, spinner, glanced, .. } = &mut *state;
        let mut glance = |now| glance(poller, glanced, now);
        glance(now);
        let has_news = spinner.spin(|now| {
            now.into_iter().for_each(&mut glance);
            self.poll_each(watched) | awake.was_rung()
        });
        if !has_news {
            self.release_all(&mut state);
        }
    }

    /// Whether there is a core to spin on until a GPU's work ends.
    pub fn may_spin(&self) -> bool {
        let state = &mut *self.state.lock();
        let may_spin = !CORES.are_rationed && state.has_a_core();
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
            glance(poller, &mut state.glanced, now);
            let mut has_news =
                || is_done() || self.poll_each(&mut state.watched) || awake.was_rung();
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
        if !self.is_watching.load(Relaxed) {
            self.state.try_lock().into_iter().for_each(|mut state| state.core = None);
            return poller.sleep(guard);
        }
        drop(guard);
        let state = &mut *self.state.lock();
        state.watched.iter_mut().for_each(|(_, is_lively)| *is_lively = true);
        self.release_all(state);
    }

    /// For a thread that may never come to wait: reads the rings, and now and then the sockets.
    pub fn keep_up(&self, poller: &Poller, now: Instant) {
        self.poll(now);
        let mut state = self.state.lock();
        if now > state.glanced + PATIENCE {
            glance(poller, &mut state.glanced, now);
        }
    }

    /// For a thread that goes from one batch to the next.
    pub fn poll(&self, now: Instant) {
        if let Some(mut state) =
            self.is_watching.load(Relaxed).then(|| self.state.try_lock()).flatten()
        {
            self.review(&mut state, now);
            self.poll_each(&mut state.watched);
        }
    }

    /// Sends every client back to its socket.
    pub fn end(&self) {
        if self.is_watching.load(Relaxed) {
            self.release_all(&mut self.state.lock());
        }
    }

    fn poll_each(&self, watched: &mut Vec<(Arc<dyn RingFeed>, bool)>) -> bool {
        let mut has_news = false;
        watched.retain_mut(|(feed, is_lively)| {
            let polled = feed.poll(self);
            *is_lively |= polled == Polled::News;
            has_news |= polled == Polled::News;
            polled != Polled::Gone
        });
        has_news
    }

    /// Takes in newcomers, and lets go of those who have fallen silent.
    fn review(&self, state: &mut State, now: Instant) {
        let State { watched, spare, pruned, .. } = state;
        self.is_watching.store(true, Relaxed);
        if now > *pruned + PATIENCE {
            *pruned = now;
            let silent = watched.extract_if(.., |(_, is_lively)| !std::mem::take(is_lively));
            silent.for_each(|(feed, _)| feed.release(self, false));
        }
        if self.has_introduced.load(Relaxed) {
            self.has_introduced.store(false, Relaxed);
            std::mem::swap(spare, &mut self.introduced.lock());
            for feed in spare.drain(..).filter_map(|feed| feed.upgrade()) {
                match watched.len() < WATCHED {
                    true => watched.push((feed, false)),
                    false => feed.release(self, false),
                }
            }
        }
    }

    fn release_all(&self, state: &mut State) {
        state.watched.drain(..).for_each(|(feed, is_lively)| feed.release(self, is_lively));
        state.core = None;
        self.is_watching.store(false, Relaxed);
    }
}

fn glance(poller: &Poller, last: &mut Instant, now: Instant) {
    if now > *last + GLANCE {
        *last = now;
        poller.read_waiting();
    }
}

impl State {
    fn has_a_core(&mut self) -> bool {
        self.core = self.core.take().or_else(CoresTaken::for_spinning);
        self.core.is_some() && CORES_TAKEN.load(Relaxed) <= CORES.count
    }
}
