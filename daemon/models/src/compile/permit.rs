//! Limits the compiles that run at once, across all models.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// MIGraphX uses every core for one compile. A second place keeps a slow model from stopping all.
const AT_ONCE: usize = 2;
const GLANCE: Duration = Duration::from_millis(100);

static LINE: Mutex<Line> = Mutex::new(Line { running: 0, waiting: BTreeSet::new(), tickets: 0 });
static MOVED: Condvar = Condvar::new();

struct Line {
    running: usize,
    /// Each with its rank and its ticket.
    waiting: BTreeSet<(usize, u64)>,
    tickets: u64,
}

pub struct CompilePermit(pub Instant);

impl CompilePermit {
    /// The lowest `rank` goes first. `None` once `is_wanted` says no.
    pub fn wait(rank: usize, is_wanted: &dyn Fn() -> bool) -> Option<Self> {
        let mut line = LINE.lock();
        line.tickets += 1;
        let place = (rank, line.tickets);
        line.waiting.insert(place);
        let is_next = |line: &Line| line.running < AT_ONCE && line.waiting.first() == Some(&place);
        while !is_next(&line) && is_wanted() {
            MOVED.wait_for(&mut line, GLANCE);
        }
        let turn = is_next(&line).then(|| Self(Instant::now()));
        line.running += usize::from(turn.is_some());
        line.waiting.remove(&place);
        MOVED.notify_all();
        turn
    }
}

impl Drop for CompilePermit {
    fn drop(&mut self) {
        LINE.lock().running -= 1;
        MOVED.notify_all();
    }
}
