//! Sends each call once the daemon has all that it needs, and holds it until then.

use std::sync::Arc;

use litemap::LiteMap;
use pillion_protocol::{Error, Result, body, error};
use rustix::net::Shutdown;

use super::Outgoing;
use super::inventory::{Inventory, Missing, ServedModel};
use super::notifier::Notifier;
use super::writer::Writer;
use crate::memory::SharedMemory;

/// How many connections a call waits through, lest a daemon that keeps hanging up hold it for ever.
const CONNECTIONS_PER_CALL: u8 = 3;

pub(crate) struct Outbox {
    pub(super) writer: Option<Writer>,
    pub(super) is_greeted: bool,
    pub inventory: Inventory,
    /// Each has a slot among the calls, which bounds them.
    held: LiteMap<u64, Held>,
    /// The calls of sequences that wait for a GPU's stream, each with its sequence. Later calls of
    /// that sequence are held meanwhile.
    reserved: LiteMap<u64, u64>,
    /// Sequences that are closed, and end once their calls have been sent.
    ending: Vec<u64>,
    /// Of calls that will never be sent.
    pub(super) outcomes: Vec<(u64, Result<()>)>,
    notifier: Arc<Notifier>,
}

struct Held {
    outgoing: Outgoing<'static>,
    connections_lost: u8,
}

impl Outbox {
    pub(super) fn new(notifier: Arc<Notifier>) -> Self {
        Self {
            writer: None,
            is_greeted: false,
            inventory: Inventory::default(),
            held: LiteMap::new(),
            reserved: LiteMap::new(),
            ending: Vec::new(),
            outcomes: Vec::new(),
            notifier,
        }
    }

    /// Gives whether it was sent. If not, it is held or among the outcomes.
    pub(super) fn post(&mut self, id: u64, outgoing: Outgoing<'_>) -> bool {
        let outcomes = self.outcomes.len();
        if self.try_to_send(id, &outgoing, id) {
            return self.outcomes.len() == outcomes;
        }
        if let Some(stream) = outgoing.stream() {
            let replaced = error!(Cancelled, "a later `latest_only` request took its place");
            self.fail_held(|_, _, held| {
                (held.outgoing.stream() == Some(stream)).then(|| replaced.clone())
            });
        }
        self.held.insert(id, Held { outgoing: outgoing.into_owned(), connections_lost: 0 });
        if self.writer.is_none() {
            self.notifier.wake();
        }
        false
    }

    /// Gives false if the call has to wait. What it lacks is asked for, for all up to `last_call`.
    fn try_to_send(&mut self, id: u64, outgoing: &Outgoing<'_>, last_call: u64) -> bool {
        if self.has_unsent(outgoing.sequence(), id) {
            return false;
        }
        let Self { writer: Some(writer), is_greeted: true, inventory, .. } = self else {
            return false;
        };
        let missing = outgoing.missing(inventory);
        let sent = match outgoing {
            _ if !missing.is_empty() => {
                match missing.iter().try_for_each(|&it| inventory.ask_for(it, writer, last_call)) {
                    Ok(()) => return false,
                    refused => refused,
                }
            }
            Outgoing::Infer(message, deadline) => {
                writer.infer(id, message, *deadline, || inventory.address(message.model))
            }
            Outgoing::Control(control) => {
                writer.send(id, control.descriptor(), |builder, _| control.encode(builder))
            }
            Outgoing::Ready(_) => {
                self.outcomes.push((id, Ok(())));
                Ok(())
            }
        };
        match sent {
            Err(_) if writer.failure.is_some() => return false,
            Err(error) => self.outcomes.push((id, Err(error))),
            Ok(()) => {}
        }
        true
    }

    fn send_held(&mut self) {
        let last_call = self.last_held().unwrap_or(0);
        for (id, held) in std::mem::take(&mut self.held) {
            if !self.try_to_send(id, &held.outgoing, last_call) {
                self.held.insert(id, held);
            }
        }
        std::mem::take(&mut self.ending).into_iter().for_each(|it| self.end_sequence(it));
    }

    /// Whether a call of this sequence that was opened before call `id` has yet to be sent.
    fn has_unsent(&self, sequence: u64, id: u64) -> bool {
        let held = self.held.iter().map(|(&call, held)| (call, held.outgoing.sequence()));
        let mut unsent = held.chain(self.reserved.iter().map(|(&call, &of)| (call, of)));
        sequence != 0 && unsent.any(|(call, of)| call < id && of == sequence)
    }

    /// Keeps the place in its sequence of a call that will be posted later.
    pub(super) fn reserve(&mut self, id: u64, sequence: u64) {
        if sequence != 0 {
            self.reserved.insert(id, sequence);
        }
    }

    /// Sends the calls that waited for this one. Gives whether any may have.
    pub(super) fn unreserve(&mut self, id: u64) -> bool {
        self.reserved.remove(&id).map(|_| self.send_held()).is_some()
    }

    pub fn end_sequence(&mut self, sequence: u64) {
        if self.has_unsent(sequence, u64::MAX) {
            self.ending.push(sequence);
        } else if let Some(writer) = self.greeted_writer() {
            writer.notify(|builder| body!(builder, EndSequence, EndSequenceArgs { sequence }));
        }
    }

    /// Fails each held call for which `reason` gives an error.
    fn fail_held(&mut self, mut reason: impl FnMut(&Inventory, u64, &mut Held) -> Option<Error>) {
        for (id, mut held) in std::mem::take(&mut self.held) {
            match reason(&self.inventory, id, &mut held) {
                Some(error) => self.outcomes.push((id, Err(error))),
                None => _ = self.held.insert(id, held),
            }
        }
    }

    pub(super) fn last_held(&self) -> Option<u64> {
        self.held.last().map(|(&id, _)| id)
    }

    pub(super) fn has_sent(&self, id: u64) -> bool {
        !self.held.contains_key(&id) && self.outcomes.iter().all(|&(unsent, _)| unsent != id)
    }

    /// Gives whether the call was still held.
    pub(super) fn withdraw(&mut self, request: u64, sequence: u64) -> bool {
        let was_held = self.held.remove(&request).is_some();
        if !was_held && self.reserved.remove(&request).is_none() {
            self.cancel(request, sequence);
        } else if sequence != 0 {
            self.send_held();
        }
        was_held
    }

    /// For a call that has been sent.
    pub fn cancel(&mut self, request: u64, sequence: u64) {
        if let Some(writer) = self.greeted_writer() {
            writer.notify(|builder| body!(builder, Cancel, CancelArgs { request, sequence }));
        }
    }

    pub(super) fn note_welcome(&mut self) {
        let last_call = self.last_held().unwrap_or(0);
        if let Some(writer) = &mut self.writer {
            self.is_greeted = true;
            self.inventory.restore(writer, last_call);
            self.send_held();
        }
    }

    /// Takes the daemon's answer about a region or a model of the inventory, with a model's name.
    pub(super) fn note_answer(&mut self, id: u64, answer: Result<Option<&str>>) {
        let Some(&Missing::Asked { last_call }) = self.inventory.missing.get(&id) else {
            if answer == Ok(None) {
                // The region was dropped while the daemon was opening it.
                self.release_region(id);
            }
            return;
        };
        match answer {
            Ok(name) => {
                self.inventory.missing.remove(&id);
                name.into_iter().for_each(|name| self.inventory.rename(id, name));
            }
            Err(refusal) => {
                // The answer may be older than a later call, so that one asks again.
                self.fail_held(|inventory, call, Held { outgoing, .. }| {
                    let needs_it = call <= last_call && outgoing.missing(inventory).contains(&id);
                    needs_it.then(|| match outgoing {
                        Outgoing::Ready(_) => refusal.clone(),
                        _ => inventory.explain(id, &refusal),
                    })
                });
                self.inventory.missing.insert(id, Missing::Unasked);
            }
        }
        self.send_held();
    }

    /// The connection is over. A call fails if the daemon was working on its behalf.
    pub(super) fn note_loss(&mut self, error: &Error) {
        self.writer = None;
        if std::mem::take(&mut self.is_greeted) {
            self.fail_held(|inventory, call, held| {
                let was_asked = |id| {
                    matches!(inventory.missing.get(id), Some(&Missing::Asked { last_call }) if call <= last_call)
                };
                held.connections_lost += 1;
                let is_over = held.connections_lost == CONNECTIONS_PER_CALL;
                (is_over || held.outgoing.missing(inventory).iter().any(was_asked))
                    .then(|| error.clone())
            });
            self.inventory.lose_all();
        }
    }

    /// No daemon could be reached for the calls up to `last_call`.
    pub(super) fn give_up(&mut self, last_call: u64, error: &Error) {
        self.fail_held(|_, call, _| (call <= last_call).then(|| error.clone()));
    }

    /// Gives the calls that were held.
    pub(super) fn close(&mut self) -> Vec<u64> {
        if let Some(writer) = self.writer.take() {
            let _ = rustix::net::shutdown(&writer.connection.socket, Shutdown::Both);
        }
        self.inventory = Inventory::default();
        std::mem::take(&mut self.held).keys().copied().collect()
    }

    /// `known_to` is the number of the connection that has it already.
    pub fn add_region(&mut self, id: u64, region: SharedMemory, known_to: Option<u64>) {
        self.inventory.regions.insert(id, region);
        self.note_whether_known(id, known_to);
    }

    /// Gives the id that it is counted under: `id`, unless it was here already.
    pub fn add_model(&mut self, id: u64, model: ServedModel, known_to: u64) -> u64 {
        let counted_under = self.inventory.add_model(id, model);
        if counted_under == id {
            self.note_whether_known(id, Some(known_to));
        }
        counted_under
    }

    pub(super) fn note_swap(&mut self, model: u64, seen: Vec<u64>) {
        self.inventory.note_swap(model, seen);
        // The daemon's copies of prepared calls still say what was seen before.
        self.writer.iter_mut().for_each(|writer| writer.kept.clear());
    }

    fn note_whether_known(&mut self, id: u64, known_to: Option<u64>) {
        if self.greeted_writer().is_none_or(|writer| known_to != Some(writer.connection.number)) {
            self.inventory.missing.insert(id, Missing::Unasked);
        }
    }

    /// For memory on the host, which the daemon maps before it reads the next message.
    pub(super) fn register_unanswered(&mut self, id: u64, region: SharedMemory) {
        let known_to = self.greeted_writer().and_then(|writer| {
            writer.send(0, region.descriptor(), |builder, _| region.encode(builder, id)).ok()?;
            Some(writer.connection.number)
        });
        self.add_region(id, region, known_to);
    }

    /// Ends one claim to a region or a model.
    pub(super) fn remove(&mut self, id: u64) {
        if self.inventory.regions.remove(&id).is_none() {
            if let Some(name) = self.inventory.drop_claim_to_model(id)
                && let Some(writer) = self.greeted_writer()
            {
                writer.notify(|it| {
                    body!(
                        it,
                        ReleaseModel,
                        ReleaseModelArgs { name: Some(it.create_string(&name)) }
                    )
                });
            }
            return;
        }
        let granted_as = self.writer.as_mut().and_then(|writer| writer.grants.0.remove(&id));
        if self.inventory.missing.remove(&id).is_none() && granted_as.is_none() {
            self.release_region(id);
        }
    }

    /// Lets a stream send one more part.
    pub fn credit(&mut self, request: u64) {
        if let Some(writer) = self.greeted_writer() {
            writer.notify(|builder| body!(builder, Credit, CreditArgs { request, parts: 1 }));
        }
    }

    pub fn forget_call(&mut self, call: u64) {
        if let Some(writer) = self.greeted_writer() {
            writer.kept.remove(&call);
            writer.notify(|builder| body!(builder, Forget, ForgetArgs { call }));
        }
    }

    fn release_region(&mut self, region: u64) {
        if let Some(writer) = self.greeted_writer() {
            writer.notify(|builder| body!(builder, ReleaseRegion, ReleaseRegionArgs { region }));
        }
    }

    fn greeted_writer(&mut self) -> Option<&mut Writer> {
        self.writer.as_mut().filter(|_| self.is_greeted)
    }
}
