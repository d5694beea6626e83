//! One sequence's way to its model, and for a `model.py` to its own slot in one instance.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use pillion_protocol::Result;
use pillion_runtime::alarm;
use pillion_runtime::completions::Completions;
use pillion_runtime::endpoint::{Directory, Endpoint};
use pillion_runtime::execute::PollGroup;
use pillion_runtime::request::Shared;
use pillion_tensor::signature::Signature;

use super::seating::Place;
use super::sequences::Sequences;
use crate::registry::{Found, Models};

/// It goes with its sequence, and so only after the last request of that.
pub(super) struct Seat {
    pub models: Models,
    pub model: String,
    pub sequences: Weak<Sequences>,
    pub serial: u64,
}

/// It passes by any response cache, since equal requests of a sequence get different answers.
pub(super) struct Seated<'a> {
    pub model: Found<'a>,
    pub place: Option<Place>,
}

impl Directory for Seat {
    fn with_step(
        &self,
        model: &str,
        action: &mut dyn FnMut(&dyn Endpoint) -> Result<()>,
    ) -> Result<()> {
        let place = self.sequences.upgrade().and_then(|it| it.seating.lock().place(self.serial));
        self.models.with_any(model, |model| action(&Seated { model, place }))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if self.sequences.upgrade().is_some_and(|it| it.seating.lock().remove(self.serial)) {
            let (models, model) = (self.models.clone(), std::mem::take(&mut self.model));
            // This thread may hold the table's lock.
            alarm::after(Duration::ZERO, move |done| models.admit_sequences(&model, done));
        }
    }
}

impl Endpoint for Seated<'_> {
    fn signature(&self) -> &Arc<Signature> {
        self.model.signature()
    }

    fn version(&self) -> u64 {
        self.model.version()
    }

    fn fingerprint(&self) -> u64 {
        self.model.fingerprint()
    }

    /// A `model.py` is told its slot, and a number by which it knows a request that is tried again.
    fn parameters(&self, callers: Option<Arc<str>>) -> Option<Arc<str>> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let Some(Place { slot, .. }) = self.place else { return callers };
        let (members, number) =
            (callers.as_deref()?.strip_prefix('{')?, NEXT.fetch_add(1, Relaxed));
        Some(format!(r#"{{"triton_slot":{slot},"triton_request":{number},{members}"#).into())
    }

    fn submit(&self, request: Shared, done: &mut Completions) -> Option<&Arc<PollGroup>> {
        self.model.run(request, self.place.map(|place| place.process), done)
    }
}
