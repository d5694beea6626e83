//! Answers that wait until their thread has let go of its locks.
//!
//! Whoever is through with a request adds it to the [`Completions`] of the loop that called it. That
//! loop delivers them, which sends replies and starts the next steps of pipelines. A request can have
//! several holders, and the last to be delivered answers it, so no engine can still touch its memory.
//!
//! A thread takes locks in this order, and delivers under none but the first two:
//!
//! 1. a poll group's rings
//! 2. a session: the reading side of a connection
//! 3. the table of models
//! 4. a provider pool, or a response cache and then one of its flights
//! 5. the list of devices, or a provider queue's record of its lent thread
//! 6. one device, with its scheduler
//! 7. a queue's direct calls
//! 8. a request; a step's comes before its pipeline's, and a model's before its sequence and then the
//!    sequence's caller's
//! 9. its sink: the writing side of a connection, or a pipeline's run
//! 10. those under which no other is taken: meters, pools of requests, pollers, program tables, the
//!     holders of models, a model's sequences by id, and pending alarms
//!
//! An engine runs under none of these. Its thread may hold a queue's `InlineExecutor` or an instance's
//! graphs, which other models' threads only try to lock.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

pub trait Completion: Send + Sync {
    /// What follows from it goes in `done`.
    fn deliver(self: Arc<Self>, done: &mut Completions);
}

/// A queue whose batches any thread can run.
pub trait InlineQueue: Send + Sync {
    /// Gives whether a batch was ready that this thread could take, and so has run. `home` is the
    /// queue that this thread returns to.
    fn run_inline(&self, home: Option<&dyn InlineQueue>, done: &mut Completions) -> bool;

    /// Whether its batches wait for another process, and so may take any time.
    fn is_remote(&self) -> bool {
        false
    }

    /// On one of its own threads: calls `wait`, if the queue can do without that thread for any time.
    fn lend_thread(&self, _wait: &mut dyn FnMut()) {}

    /// Has one of its own threads look for work.
    fn wake(&self);

    /// Wakes the queues of its device that waited for an inline run to end.
    fn wake_neighbours(&self);
}

#[derive(Default)]
pub struct Completions {
    ready: VecDeque<Arc<dyn Completion>>,
    defers_wakes: bool,
    /// They have been given requests, and nobody has been woken for those.
    deferred: Vec<Arc<dyn InlineQueue>>,
}

/// The most batches of other models that a thread runs before it sees to its own work again.
const INLINE_RUNS: usize = 32;

impl Completions {
    /// For a caller that holds no lock, and has no loop of its own.
    pub fn scope<T>(work: impl FnOnce(&mut Self) -> T) -> T {
        let mut done = Self::default();
        let outcome = work(&mut done);
        done.deliver();
        outcome
    }

    /// As [`Completions::scope`], for a thread that would only wait for the answer. It runs what
    /// `work` has queued if that is brief, since waking another thread would take longer.
    pub fn scope_inline<T>(work: impl FnOnce(&mut Self) -> T) -> T {
        let mut done = Self { defers_wakes: true, ..Self::default() };
        let outcome = work(&mut done);
        done.deliver_without_waking();
        done.run_deferred(None);
        outcome
    }

    pub fn push(&mut self, completion: Arc<dyn Completion>) {
        self.ready.push_back(completion);
    }

    pub fn append(&mut self, other: &mut Self) {
        self.ready.append(&mut other.ready);
    }

    pub fn is_empty(&self) -> bool {
        self.ready.is_empty()
    }

    #[inline]
    pub fn deliver(&mut self) {
        while let Some(completion) = self.ready.pop_front() {
            survive(|| completion.deliver(self));
        }
    }

    /// The steps that follow from one batch are all queued before any starts, and so can share a
    /// batch again. [`Completions::run_deferred`] must follow.
    pub(crate) fn deliver_without_waking(&mut self) {
        self.defers_wakes = true;
        self.deliver();
        self.defers_wakes = false;
    }

    /// For a queue that has been given a request.
    pub(crate) fn wake(&mut self, queue: &Arc<impl InlineQueue + 'static>) {
        if !self.defers_wakes {
            queue.wake();
        } else if !self.deferred.iter().any(|known| is_same(&**known, &**queue)) {
            self.deferred.push(queue.clone());
        }
    }

    /// In place of [`Completions::run_deferred`], for a thread that must call no engine.
    pub(crate) fn wake_deferred(&mut self) {
        self.deferred.drain(..).for_each(|queue| queue.wake());
    }

    pub(crate) fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Runs one of the deferred queues, wakes the rest, and goes on with what follows. `home` is
    /// the queue that this thread returns to.
    pub(crate) fn run_deferred(&mut self, home: Option<&dyn InlineQueue>) {
        let (mut runs, mut last) = (0, None::<Arc<dyn InlineQueue>>);
        while let Some(queue) = self.deferred.pop() {
            self.wake_deferred();
            let is_home = home.is_some_and(|home| is_same(home, &*queue));
            if queue.is_remote() {
                last.take().iter().for_each(|queue| queue.wake_neighbours());
            }
            if !is_home && runs < INLINE_RUNS && queue.run_inline(home, self) {
                (runs, last) = (runs + 1, Some(queue));
            } else {
                queue.wake();
            }
        }
        last.iter().for_each(|queue| queue.wake_neighbours());
    }
}

fn is_same(one: &dyn InlineQueue, other: &dyn InlineQueue) -> bool {
    std::ptr::addr_eq(one, other)
}

/// `None` after a panic, which must not end a thread that others depend on.
pub(crate) fn survive<T>(work: impl FnOnce() -> T) -> Option<T> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    outcome
        .inspect_err(|_| tracing::error!("a batch was lost to a bug in pillion; please report it"))
        .ok()
}
