//! What a daemon needs beyond a client: a thread for the calls that wait for a whole device, and
//! an end to the process after a fault.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{OnceLock, mpsc};

use super::driver::{Cause, Failure, Outcome};
use crate::Error;

type Chore = Box<dyn FnOnce() + Send>;

/// Without one, memory is released by whichever thread drops it, and none is pinned.
pub struct Service {
    /// The most bytes of shared memory that are pinned at once.
    pub pin_limit: usize,
    /// Whether named regions are pinned too. One that shrinks during a copy faults the GPU.
    pub pins_named: bool,
    pub on_fault: fn(&Failure),
}

pub(super) static SERVICE: OnceLock<Service> = OnceLock::new();
static PENDING: AtomicUsize = AtomicUsize::new(0);

impl Service {
    /// Call it once, before any region is mapped. Its thread starts with the first chore.
    pub fn install(self) {
        let _ = SERVICE.set(self);
    }
}

/// Runs `chore`, which may wait for all of a device's work, where no request waits for it.
pub fn release(chore: impl FnOnce() + Send + 'static) {
    static QUEUE: OnceLock<mpsc::Sender<Chore>> = OnceLock::new();
    if SERVICE.get().is_none() {
        return chore();
    }
    let queue = QUEUE.get_or_init(|| {
        let (queue, chores) = mpsc::channel();
        // Without the thread, sending fails.
        spawn("releaser", Box::new(move || chores.into_iter().for_each(run)));
        queue
    });
    PENDING.fetch_add(1, Ordering::Relaxed);
    if let Err(mpsc::SendError(chore)) = queue.send(Box::new(chore)) {
        run(chore);
    }
}

/// Gives whether the thread has started. Not generic, so that libpillion has one copy of it.
#[inline(never)]
pub fn spawn(name: &str, work: Chore) -> bool {
    std::thread::Builder::new().name(name.into()).spawn(work).is_ok()
}

fn run(chore: Chore) {
    chore();
    PENDING.fetch_sub(1, Ordering::Relaxed);
}

pub fn pending_releases() -> usize {
    PENDING.load(Ordering::Relaxed)
}

pub(super) fn watch<T>(outcome: Outcome<T>) -> Result<T, Error> {
    outcome.map_err(|failure| {
        if let Some(service) = SERVICE.get().filter(|_| failure.cause == Cause::Fault) {
            (service.on_fault)(&failure);
        }
        Error::Device(failure)
    })
}
