//! Who owns a request, and where its memory waits for the next one.

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_protocol::{Error, error};

use super::Request;

const SPARES: usize = 64;
/// A request with more inputs or outputs is not kept as a spare.
const SPARE_TENSORS: usize = 32;

/// A request in flight. It is answered when the last clone is dropped.
#[derive(Clone)]
pub struct Shared(Option<Arc<Request>>);

/// Keeps answered requests, so that steady ones allocate nothing.
pub struct RequestPool {
    /// It keeps one request whole, for [`Spare::renew`], in place of many empty ones.
    is_for_repeats: bool,
    spares: Mutex<Vec<Spare>>,
}

/// An answered request, which nothing else refers to.
pub struct Spare(pub(super) Arc<Request>);

impl Shared {
    pub(super) fn new(request: Arc<Request>) -> Self {
        Self(Some(request))
    }

    /// Its deadline has passed, which its caller hears now even if an engine has it.
    pub fn expire(self, place: &str) {
        self.fail_at_once(error!(DeadlineExceeded, "the timeout passed {place}"));
    }

    pub fn fail_at_once(self, error: Error) {
        let mut state = self.state.lock();
        if state.failure.is_none() {
            state.failure = Some(error.clone());
            drop(state);
            if self.0.as_ref().is_some_and(|request| Arc::strong_count(request) > 1) {
                self.caller.forewarn(self.ticket, &error);
            }
        }
    }
}

impl Deref for Shared {
    type Target = Request;

    fn deref(&self) -> &Request {
        self.0.as_deref().expect("it is only taken in `drop`")
    }
}

impl Drop for Shared {
    /// If the last two owners go at once, neither gets here, and the request's own `drop` answers.
    fn drop(&mut self) {
        let Some(mut last) = self.0.take().filter(|all| Arc::strong_count(all) == 1) else {
            return;
        };
        let Some(request) = Arc::get_mut(&mut last) else { return };
        request.answer();
        let berth = request.berth.take();
        if let Some(berth) = berth.filter(|berth| berth.make_spare(request)) {
            berth.put(Spare(last));
        }
    }
}

impl RequestPool {
    pub fn for_any() -> Arc<Self> {
        Arc::new(Self { is_for_repeats: false, spares: Mutex::default() })
    }

    pub fn for_repeats() -> Arc<Self> {
        Arc::new(Self { is_for_repeats: true, spares: Mutex::default() })
    }

    pub fn take(&self) -> Option<Spare> {
        self.spares.lock().pop()
    }

    /// Gives whether it is worth keeping.
    fn make_spare(&self, request: &mut Request) -> bool {
        request.checked.take();
        if self.is_for_repeats {
            return request.is_renewable();
        }
        request.inputs.clear();
        request.outputs.clear();
        request.sources.clear();
        request.inputs.capacity().max(request.outputs.capacity()) <= SPARE_TENSORS
    }

    fn put(&self, spare: Spare) {
        let mut spares = self.spares.lock();
        if spares.len() < if self.is_for_repeats { 1 } else { SPARES } {
            spares.push(spare);
        }
    }
}
