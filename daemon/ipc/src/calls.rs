//! One connection's calls to models: those sent whole, and those that it has had kept to repeat.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use pillion_models::Models;
use pillion_protocol::{Result, error, fail, limits, verify, wire};
use pillion_runtime::endpoint::{Endpoint, Noted};
use pillion_runtime::quota::{Claim, Resource};
use pillion_runtime::request::{RENEWED_BYTES, RequestPool};

use super::infer::{self, Terms};
use super::peer::Peer;
use super::regions::Regions;

pub struct Calls {
    peer: Arc<Peer>,
    regions: Arc<Mutex<Regions>>,
    berth: Arc<RequestPool>,
    kept: BTreeMap<u64, Kept>,
}

struct Kept {
    /// Read again whenever `berth` has nothing that is still good.
    frame: Box<[u8]>,
    model: String,
    fingerprint: u64,
    handle: u64,
    last_seen: Box<[u64]>,
    terms: Terms,
    berth: Arc<RequestPool>,
    _claim: Claim,
}

impl Calls {
    pub fn new(peer: &Arc<Peer>, regions: &Arc<Mutex<Regions>>) -> Self {
        let (peer, regions) = (peer.clone(), regions.clone());
        Self { peer, regions, berth: RequestPool::for_any(), kept: BTreeMap::new() }
    }

    /// `frame` is the one that holds `infer`. After an error, the caller replies.
    pub fn infer(
        &mut self,
        id: u64,
        infer: wire::Infer<'_>,
        frame: &[u8],
        models: &Models,
        noted: Noted<'_>,
    ) -> Result<()> {
        let (terms, arrived) = (Terms::of(infer)?, Instant::now());
        if infer.keep_as() != 0 {
            self.keep(infer, terms, frame)?;
            return self.repeat(id, infer.keep_as(), infer.timeout_us(), models, noted);
        }
        let Self { peer, regions, berth, .. } = self;
        let rights = peer.rights();
        models.with(infer.model(), infer.fingerprint(), &rights, |model| {
            if let Some(seen) = infer.last_seen()
                && let Some(successor) = model.successor_of(seen.iter())?
            {
                peer.report_swap(infer.handle(), successor);
            }
            let urgency = terms.urgency(&rights, arrived, infer.timeout_us());
            let signature = model.signature();
            let draft = infer::draft(infer, signature, berth.take(), &regions.lock(), peer)?;
            let (ticket, inline_limit) = (infer::ticket(id, infer, peer), infer.inline_limit());
            let request =
                draft.finish(peer, ticket, urgency, inline_limit as usize, Some(berth))?;
            model.submit(request, noted);
            Ok(())
        })
    }

    pub fn repeat(
        &mut self,
        id: u64,
        call: u64,
        timeout_us: u64,
        models: &Models,
        noted: Noted<'_>,
    ) -> Result<()> {
        let (Self { peer, regions, kept, .. }, arrived) = (&*self, Instant::now());
        let Some(Kept { frame, model, fingerprint, handle, last_seen, terms, berth, .. }) =
            kept.get(&call)
        else {
            fail!(InvalidRequest, "no call is kept as {call} on this connection");
        };
        let rights = peer.rights();
        models.with(model, *fingerprint, &rights, |model| {
            if let Some(successor) = model.successor_of(last_seen.iter().copied())? {
                peer.report_swap(*handle, successor);
            }
            let urgency = terms.urgency(&rights, arrived, timeout_us);
            let signature = model.signature();
            let request = match berth.take().filter(|spare| spare.is_for(signature)) {
                Some(spare) => spare.renew(id, urgency, berth)?,
                None => {
                    let infer = verify(frame).ok().and_then(|message| message.body_as_infer());
                    let infer = infer.ok_or_else(|| error!(Unavailable, "the call was lost"))?;
                    let draft = infer::draft(infer, signature, None, &regions.lock(), peer)?;
                    let ticket = infer::ticket(id, infer, peer);
                    draft.finish(
                        peer,
                        ticket,
                        urgency,
                        infer.inline_limit() as usize,
                        Some(berth),
                    )?
                }
            };
            model.submit(request, noted);
            Ok(())
        })
    }

    pub fn forget(&mut self, call: u64) {
        self.kept.remove(&call);
    }

    /// After a region is released, which no kept request may go on holding.
    pub fn check_again(&mut self) {
        self.kept.values_mut().for_each(|kept| kept.berth = RequestPool::for_repeats());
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
            terms,
            berth: RequestPool::for_repeats(),
        };
        self.kept.insert(infer.keep_as(), kept);
        Ok(())
    }
}
