//! Lets the thread that has finished one step of a pipeline run the next, if that is brief. Waking
//! that model's own thread would take longer than the step does.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use pillion_protocol::Result;
use smallvec::SmallVec;

use super::model_queue::ModelQueue;
use super::{Executor, Instance, Plan, Reserves};
use crate::crash_record::Recorder;
use crate::request::Shared;

thread_local! {
    static IS_ANSWERING: Cell<bool> = const { Cell::new(false) };
    static HAS_ERRANDS: Cell<bool> = const { Cell::new(false) };
    /// Where this thread has queued requests, and has woken nobody for them yet.
    static ERRANDS: RefCell<Vec<Arc<ModelQueue>>> = RefCell::default();
}

/// What another model's thread needs to run a batch.
pub struct InlineExecutor {
    pub executor: Executor,
    /// Made at the first visit.
    pub recorder: Option<Recorder>,
}

// SAFETY: only its engine is tied to a thread, and `new` takes none that says that it is.
unsafe impl Send for InlineExecutor {}

impl InlineExecutor {
    pub fn new(instance: &Instance, plan: &Arc<Plan>) -> Result<Self> {
        assert!(instance.model.has_roaming_contexts());
        Ok(Self {
            executor: Executor::of(instance, plan, &Reserves::default(), None)?,
            recorder: None,
        })
    }
}

/// Answers a batch. The steps that follow become errands, and so leave together too.
pub fn answer(served: &mut Vec<Shared>) {
    IS_ANSWERING.set(true);
    served.clear();
    IS_ANSWERING.set(false);
}

/// For a thread that is no model's, and would only wait for the answer: it runs what `submit` has
/// queued, if that is brief.
pub fn submit_inline<T>(submit: impl FnOnce() -> T) -> T {
    IS_ANSWERING.set(true);
    let outcome = submit();
    IS_ANSWERING.set(false);
    next_errand().into_iter().for_each(|first| ModelQueue::visit_all(first, None, &mut Vec::new()));
    outcome
}

/// Gives whether this thread will see to it that a request just queued there is run.
pub fn take_errand(station: &Arc<ModelQueue>) -> bool {
    IS_ANSWERING.get() && {
        HAS_ERRANDS.set(true);
        ERRANDS.with_borrow_mut(|errands| {
            if !errands.iter().any(|known| Arc::ptr_eq(known, station)) {
                errands.push(station.clone());
            }
        });
        true
    }
}

/// Wakes the threads of all errands but one, which is left to the caller.
pub fn next_errand() -> Option<Arc<ModelQueue>> {
    HAS_ERRANDS.replace(false).then_some(())?;
    let (own, others): (_, SmallVec<[_; 4]>) =
        ERRANDS.with_borrow_mut(|errands| (errands.pop(), errands.drain(..).collect()));
    others.iter().for_each(|station| station.desk.poller.wake());
    own
}
