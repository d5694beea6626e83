//! The one thread that keeps deadlines, so that no client's message or engine's run makes one late.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::completions::{Completions, survive};

type Action = Box<dyn FnOnce(&mut Completions) + Send>;
/// When it is due, and a number of its own.
type Key = (Instant, u64);

static PENDING: Mutex<BTreeMap<Key, Action>> = Mutex::new(BTreeMap::new());
static IS_SOONER: Condvar = Condvar::new();

/// Dropping it cancels its action, unless that has begun.
pub struct Alarm(Key);

/// Does nothing the second time.
pub fn start() -> std::io::Result<()> {
    static IS_STARTED: AtomicBool = AtomicBool::new(false);
    if !IS_STARTED.swap(true, Relaxed) {
        std::thread::Builder::new().name("alarm".into()).spawn(run)?;
    }
    Ok(())
}

/// `action` must not block.
pub fn after(delay: Duration, action: impl FnOnce(&mut Completions) + Send + 'static) {
    schedule(Instant::now() + delay, Box::new(action));
}

/// As [`Completions::scope`], for a caller that may hold locks. The alarm thread delivers them.
pub fn deliver_elsewhere<T>(work: impl FnOnce(&mut Completions) -> T) -> T {
    let mut own = Completions::default();
    let outcome = work(&mut own);
    if !own.is_empty() {
        after(Duration::ZERO, move |done| done.append(&mut own));
    }
    outcome
}

impl Alarm {
    /// `action` must not block.
    pub fn at(due: Instant, action: impl FnOnce(&mut Completions) + Send + 'static) -> Self {
        Self(schedule(due, Box::new(action)))
    }

    pub fn due(&self) -> Instant {
        self.0.0
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // The action is dropped after the lock.
        let _action = PENDING.lock().remove(&self.0);
    }
}

fn schedule(due: Instant, action: Action) -> Key {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let (key, mut pending) = ((due, NEXT.fetch_add(1, Relaxed)), PENDING.lock());
    if pending.first_key_value().is_none_or(|(&first, _)| key < first) {
        IS_SOONER.notify_one();
    }
    pending.insert(key, action);
    key
}

fn run() {
    // By default the kernel may add 50 µs to each sleep.
    let _ = rustix::thread::set_current_timer_slack(Some(std::num::NonZero::<u64>::MIN));
    let mut pending = PENDING.lock();
    loop {
        let Some(first) = pending.first_entry() else {
            IS_SOONER.wait(&mut pending);
            continue;
        };
        let (due, _) = *first.key();
        if due > Instant::now() {
            IS_SOONER.wait_until(&mut pending, due);
        } else {
            let action = first.remove();
            MutexGuard::unlocked(&mut pending, || survive(|| Completions::scope(action)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn actions_run_in_order_unless_they_are_cancelled() {
        let ((sender, fired), now) = (mpsc::channel(), Instant::now());
        let set = |millis| {
            let sender = sender.clone();
            Alarm::at(now + Duration::from_millis(millis), move |_| sender.send(millis).unwrap())
        };
        let _kept = [3_600_000, 1, 3].map(set);
        let cancelled = set(3_000_000).0;
        assert!(!PENDING.lock().contains_key(&cancelled));
        start().unwrap();
        assert_eq!([fired.recv(), fired.recv()], [Ok(1), Ok(3)]);
        // The thread now sleeps until the last.
        let _sooner = set(4);
        assert_eq!(fired.recv(), Ok(4));
    }
}
