//! A stream of requests whose state the daemon keeps.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use pillion_protocol::{ModelInfo, Result, fail};

use crate::link::Link;
use crate::{Model, Request};

/// One stream through a model that has [`state`](crate::LoadOptions::state), such as a voice or a
/// camera. The daemon keeps its state, and runs its requests in the order sent, one at a time.
///
/// A request that fails, times out or is cancelled leaves the state as it was. If the state is lost,
/// as after a restart of the daemon, every further request fails with `NotFound`.
///
/// It ends at [`Sequence::close`], or once its clones, requests and prepared calls are all dropped.
#[derive(Clone)]
pub struct Sequence(pub(crate) Model);

/// The daemon keeps a sequence for as long as this lives.
pub(crate) struct SequenceId {
    link: Weak<Link>,
    pub id: u64,
    is_closed: AtomicBool,
}

/// A request of a sequence.
#[derive(Clone, Debug)]
pub(crate) struct Undo(pub Weak<SequenceId>, pub u64);

impl Sequence {
    /// It has yet to be started.
    pub(crate) fn new(model: &Model) -> Result<Self> {
        let mut info = model.info().clone();
        if model.sequence.is_some() {
            fail!(
                InvalidRequest,
                "a sequence starts from a request of its model, not of a sequence"
            );
        }
        let ModelInfo { inputs, outputs, state, .. } = &mut info;
        inputs.retain(|spec| state.iter().all(|(input, _)| *input != spec.name));
        if outputs.len() > state.len() {
            outputs.retain(|spec| state.iter().all(|(_, output)| *output != spec.name));
        }
        let (link, id) = (Arc::downgrade(&model.link), model.link.new_id());
        let sequence = Some(Arc::new(SequenceId { link, id, is_closed: false.into() }));
        Ok(Self(Model { info: info.into(), sequence, ..model.clone() }))
    }

    /// Its model, less the inputs and outputs that are state.
    pub fn info(&self) -> &ModelInfo {
        self.0.info()
    }

    /// Starts its next request, which gives no state as an input. It asks for every output but the
    /// state; name one of those to get a copy.
    pub fn request(&self) -> Request<'_> {
        self.0.request()
    }

    /// Frees its state once the requests that have been sent are answered. Later ones fail.
    pub fn close(&self) {
        self.0.sequence.iter().for_each(|sequence| sequence.close());
    }
}

impl SequenceId {
    pub fn check_open(&self) -> Result<()> {
        if self.is_closed.load(Relaxed) {
            fail!(InvalidRequest, "this sequence has been closed");
        }
        Ok(())
    }

    fn close(&self) {
        if let Some(link) = Link::if_own(&self.link).filter(|_| !self.is_closed.swap(true, Relaxed))
        {
            link.outbox.lock().end_sequence(self.id);
        }
    }
}

impl Undo {
    /// For a request that was answered, but that its caller will see fail.
    pub fn apply(&self) -> Option<()> {
        let sequence = self.0.upgrade()?;
        Link::if_own(&sequence.link)?.outbox.lock().cancel(self.1, sequence.id);
        Some(())
    }
}

impl Drop for SequenceId {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sequence({:?})", self.info().name)
    }
}
