//! One connection's calls to models: those sent whole, and those that it has had kept to repeat.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use pillion_access::Rights;
use pillion_models::Models;
use pillion_protocol::{Result, error, fail, limits, verify, wire};
use pillion_runtime::completions::Completions;
use pillion_runtime::execute::PollGroup;
use pillion_runtime::quota::{Claim, Resource};
use pillion_runtime::request::{RENEWED_BYTES, RequestPool};
use pillion_runtime::sequence::Sequence;

use super::infer::{self, Target, Terms};
use super::peer::Peer;
use super::regions::Regions;
use super::sequences::Sequences;

/// Moving a connection to another poll group costs as much as a few requests do.
const CALLS_TO_SWITCH: u32 = 8;

pub struct Calls {
    peer: Arc<Peer>,
    regions: Arc<Mutex<Regions>>,
    pool: Arc<RequestPool>,
    kept: BTreeMap<u64, Kept>,
    pub sequences: Sequences,
    affinity: Affinity,
    done: Completions,
}

/// The poll group of the model that a client calls most.
#[derive(Default)]
struct Affinity {
    poll_group: Weak<PollGroup>,
    /// Calls in a row that went elsewhere.
    misses: u32,
    is_new: bool,
}

struct Kept {
    /// Read again whenever `pool` has nothing that is still good.
    frame: Box<[u8]>,
    model: String,
    fingerprint: u64,
    handle: u64,
    last_seen: Box<[u64]>,
    sequence: u64,
    terms: Terms,
    pool: Arc<RequestPool>,
    _claim: Claim,
}

/// The model that an `Infer` names.
struct Wanted<'a, Seen> {
    name: &'a str,
    fingerprint: u64,
    handle: u64,
    last_seen: Seen,
}

impl<Seen: ExactSizeIterator<Item = u64> + Clone> Wanted<'_, Seen> {
    /// A sequence stays with its own model, whatever is named.
    #[inline]
    fn find(
        self,
        sequence: Option<&Arc<Sequence>>,
        models: &Models,
        (peer, rights): (&Peer, &Rights),
        action: impl FnOnce(Target<'_>) -> Result<()>,
    ) -> Result<()> {
        let (name, fingerprint) =
            sequence.map_or((self.name, self.fingerprint), |it| (it.model(), 0));
        let found = models.with(name, fingerprint, rights, |model| {
            if sequence.is_none()
                && let Some(successor) = model.successor_of(self.last_seen)?
            {
                peer.report_swap(self.handle, successor);
            }
            Ok(action(Target { model: &model, sequence }))
        });
        found.map_err(|error| match sequence {
            Some(sequence) => sequence.explain_absence(error),
            None => error,
        })?
    }
}

impl Affinity {
    fn note_call(&mut self, poll_group: &Arc<PollGroup>) {
        let is_same = self.poll_group.as_ptr() == Arc::as_ptr(poll_group);
        self.misses = if is_same { 0 } else { self.misses + 1 };
        if self.misses >= CALLS_TO_SWITCH {
            *self = Self { poll_group: Arc::downgrade(poll_group), misses: 0, is_new: true };
        }
    }
}

impl Calls {
    pub fn new(peer: &Arc<Peer>, regions: &Arc<Mutex<Regions>>) -> Self {
        let (peer, regions) = (peer.clone(), regions.clone());
        let (kept, sequences, affinity, done) = Default::default();
        Self { peer, regions, pool: RequestPool::for_any(), kept, sequences, affinity, done }
    }

    /// After each call, once the table of models is no longer locked.
    pub fn deliver(&mut self) {
        self.done.deliver();
    }

    /// The poll group that should now watch this connection, if that has changed.
    pub fn take_new_poll_group(&mut self) -> Option<Arc<PollGroup>> {
        std::mem::take(&mut self.affinity.is_new).then(|| self.affinity.poll_group.upgrade())?
    }

    /// `frame` is the one that holds `infer`. After an error, the caller replies.
    pub fn infer(
        &mut self,
        id: u64,
        infer: wire::Infer<'_>,
        frame: &[u8],
        models: &Models,
    ) -> Result<()> {
        let (terms, arrived) = (Terms::of(infer)?, Instant::now());
        if infer.keep_as() != 0 && !infer.starts_sequence() {
            self.keep(infer, terms, frame)?;
            return self.repeat(id, infer.keep_as(), infer.timeout_us(), models);
        }
        let Self { peer, regions, pool, sequences, affinity, done, .. } = self;
        let (rights, last_seen) = (peer.rights(), infer.last_seen().unwrap_or_default());
        let (name, fingerprint, handle) = (infer.model(), infer.fingerprint(), infer.handle());
        let wanted = Wanted { name, fingerprint, handle, last_seen: last_seen.iter() };
        if infer.starts_sequence() {
            wanted.find(None, models, (peer, &rights), |Target { model, .. }| {
                sequences.start(infer, (models, *model), &regions.lock(), peer)
            })?;
            peer.reply_done(id, Ok(()));
            return Ok(());
        }
        wanted.find(sequences.get(infer.sequence())?, models, (peer, &rights), |target| {
            let configured = infer.triton_parameters().map(|_| target.model.as_configured());
            let target = Target { model: configured.as_ref().unwrap_or(target.model), ..target };
            let urgency = terms.urgency(&rights, arrived, infer.timeout_us());
            let request = infer::request(id, infer, urgency, target, pool, &regions.lock(), peer)?;
            target.submit(request, done).inspect(|group| affinity.note_call(group));
            Ok(())
        })
    }

    pub fn repeat(&mut self, id: u64, call: u64, timeout_us: u64, models: &Models) -> Result<()> {
        let Self { peer, regions, kept, sequences, affinity, done, .. } = self;
        let Some(&Kept {
            ref frame,
            ref model,
            fingerprint,
            handle,
            ref last_seen,
            sequence,
            terms,
            ref pool,
            ..
        }) = kept.get(&call)
        else {
            fail!(InvalidRequest, "no call is kept as {call} on this connection");
        };
        let (rights, arrived) = (peer.rights(), Instant::now());
        let wanted =
            Wanted { name: model, fingerprint, handle, last_seen: last_seen.iter().copied() };
        wanted.find(sequences.get(sequence)?, models, (peer, &rights), |target| {
            let urgency = terms.urgency(&rights, arrived, timeout_us);
            let request = match pool.take().filter(|spare| spare.is_for(target.signature())) {
                Some(spare) => spare.renew(id, urgency, pool)?,
                None => {
                    let infer = verify(frame).ok().and_then(|message| message.body_as_infer());
                    let infer = infer.ok_or_else(|| error!(Unavailable, "the call was lost"))?;
                    infer::request(id, infer, urgency, target, pool, &regions.lock(), peer)?
                }
            };
            target.submit(request, done).inspect(|group| affinity.note_call(group));
            Ok(())
        })
    }

    pub fn forget(&mut self, call: u64) {
        self.kept.remove(&call);
    }

    /// After a region is released, which no kept request may go on holding.
    pub fn check_again(&mut self) {
        self.kept.values_mut().for_each(|kept| kept.pool = RequestPool::for_repeats());
    }

    fn keep(&mut self, infer: wire::Infer<'_>, terms: Terms, frame: &[u8]) -> Result<()> {
        self.forget(infer.keep_as());
        if self.kept.len() >= limits::PREPARED_CALLS {
            let limit = limits::PREPARED_CALLS;
            fail!(Overloaded, "a connection has at most {limit} prepared calls; drop one");
        }
        let kept = Kept {
            _claim: self
                .peer
                .account()
                .claim(Resource::HeldBytes, 2 * frame.len() + RENEWED_BYTES)?,
            frame: frame.into(),
            model: infer.model().to_owned(),
            fingerprint: infer.fingerprint(),
            handle: infer.handle(),
            last_seen: infer.last_seen().iter().flatten().collect(),
            sequence: infer.sequence(),
            terms,
            pool: RequestPool::for_repeats(),
        };
        self.kept.insert(infer.keep_as(), kept);
        Ok(())
    }
}
