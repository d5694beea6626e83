//! A load's slow steps, each of which runs on a thread of its own while the loader goes on.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;

use pillion_protocol::{Result, error};

use super::heap::EagerTrimming;
use crate::inspect::Observer;
use crate::registry::Models;

/// Dropping it ends the step as soon as it can be ended, and drops what that has made.
pub struct Job<T> {
    events: mpsc::Receiver<Event<T>>,
    is_dropped: Arc<AtomicBool>,
}

pub enum Event<T> {
    Progress(String),
    Done(Result<T>),
}

/// The step's side.
struct Reporter<T, Review> {
    events: mpsc::Sender<Event<T>>,
    is_dropped: Arc<AtomicBool>,
    review: Review,
}

impl<T: Send + 'static> Job<T> {
    pub fn start(
        models: &Models,
        step: impl FnOnce(&Models, &mut dyn Observer) -> Result<T> + Send + 'static,
    ) -> Self {
        let ((sender, events), is_dropped) = (mpsc::channel(), Arc::<AtomicBool>::default());
        let reporter = || Reporter {
            events: sender.clone(),
            is_dropped: is_dropped.clone(),
            review: models.reviewer(),
        };
        let (mut own, models) = (reporter(), models.clone());
        let thread = thread::Builder::new().name("load".into()).spawn(move || {
            let _trimming = EagerTrimming::begin();
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| step(&models, &mut own)));
            let bug = error!(ModelError, "a bug in pillion stopped the load; please report it");
            own.send(Event::Done(outcome.unwrap_or(Err(bug))));
        });
        if let Err(cause) = thread {
            reporter().send(Event::Done(Err(error!(Overloaded, "cannot start a thread: {cause}"))));
        }
        Self { events, is_dropped }
    }

    pub fn next_event(&self) -> Option<Event<T>> {
        self.events.try_recv().ok()
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        self.is_dropped.store(true, Relaxed);
    }
}

impl<T, Review: Fn()> Reporter<T, Review> {
    fn send(&self, event: Event<T>) {
        let _ = self.events.send(event);
        (self.review)();
    }
}

impl<T, Review: Fn()> Observer for Reporter<T, Review> {
    fn progress(&mut self, text: &str) {
        self.send(Event::Progress(text.into()));
    }

    fn is_wanted(&self) -> bool {
        !self.is_dropped.load(Relaxed)
    }
}

/// Dropping a model waits for the requests that it has accepted.
pub fn in_background(work: impl FnOnce() + Send + 'static) {
    let work = Arc::new(parking_lot::Mutex::new(Some(work)));
    let run = move || work.lock().take().map(|work| work());
    if thread::Builder::new().name("unload".into()).spawn(run.clone()).is_err() {
        run();
    }
}
