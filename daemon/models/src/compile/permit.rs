//! Limits the compiles that run at once, across all models.

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::resources;

const POLL: Duration = Duration::from_millis(100);

static QUEUE: Mutex<Queue> = Mutex::new(Queue { running: 0, waiting: BTreeSet::new(), tickets: 0 });
static MOVED: Condvar = Condvar::new();

struct Queue {
    running: usize,
    /// Each with its rank and its ticket.
    waiting: BTreeSet<(usize, u64)>,
    tickets: u64,
}

pub struct CompilePermit(());

impl CompilePermit {
    /// The lowest `rank` goes first. `None` once `is_wanted` says no.
    pub fn wait(rank: usize, is_wanted: &dyn Fn() -> bool) -> Option<Self> {
        let mut queue = QUEUE.lock();
        queue.tickets += 1;
        let place = (rank, queue.tickets);
        queue.waiting.insert(place);
        let permit = loop {
            if queue.waiting.first() == Some(&place) && queue.running < resources::at_once() {
                break Some(Self(()));
            } else if !is_wanted() {
                break None;
            }
            MOVED.wait_for(&mut queue, POLL);
        };
        queue.running += usize::from(permit.is_some());
        queue.waiting.remove(&place);
        MOVED.notify_all();
        permit
    }
}

impl Drop for CompilePermit {
    fn drop(&mut self) {
        QUEUE.lock().running -= 1;
        MOVED.notify_all();
    }
}
