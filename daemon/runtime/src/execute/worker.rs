//! What a thread does with the batches of its queue.

use pillion_protocol::{BatchReason, Error, error};

use super::callers::Interrupts;
use crate::completions::Completions;
use crate::request::Shared;

pub type Part = pillion_scheduler::Part<Shared>;

pub trait Worker {
    /// Takes all of `parts`. `on_cpu` is called before the CPU stands in for a GPU.
    fn run(
        &mut self,
        parts: &mut Vec<Part>,
        reason: BatchReason,
        on_cpu: &dyn Fn(),
        done: &mut Completions,
    );

    /// For its next runs.
    fn set_threads(&mut self, _threads: usize) {}

    fn interrupts(&self) -> Option<&Interrupts> {
        None
    }

    /// Whether a request of the last run failed, so that its time is not that of its rows.
    fn take_failure(&mut self) -> bool {
        false
    }

    /// After a panic in [`Worker::run`].
    fn recover(&mut self) {}
}

pub(super) fn finish_all(parts: &mut Vec<Part>, done: &mut Completions) {
    parts.drain(..).for_each(|part| part.request.finish(done));
}

pub(super) fn cannot_start(cause: std::io::Error) -> Error {
    error!(Overloaded, "cannot start an engine thread: {cause}")
}
